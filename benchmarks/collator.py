"""The collator's speed on one core, beside transformers' `whole_word_mask=True`.

    MLMKIT_DATA=folder python benchmarks/collator.py

The folder needs `abstracts.jsonl` and `zh-wiki.jsonl` (field `text`) and `comments.tsv` (first column).
Both collators get lists, as a `datasets` data set gives them. transformers' needs offsets and rows of one
length, so its rows are padded beforehand, outside the timing. Only real tokens are counted.
"""

import json
import os
import sys
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from mlmkit import WholeWordMaskCollator, WordBoundaryDetector

BERT = "google-bert/bert-base-uncased"
CHINESE_BERT = "google-bert/bert-base-chinese"
ROBERTA = "FacebookAI/roberta-base"
XLM_R = "FacebookAI/xlm-roberta-base"
BATCHES = 4
ROUNDS = 5


def seconds(work, at_least=0.15):
    """CPU time for one call, as the mean of as many as fit."""
    start, calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < at_least:
        work()
        calls += 1
    return elapsed / calls


def collate_all(collator, batches):
    for batch in batches:
        # transformers' collator changes the dicts that it is given.
        collator([dict(row) for row in batch])


def examples(tokenizer, texts, **options):
    columns = tokenizer(texts, truncation=True, **options)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def compare(tokenizer, texts, rows):
    """Tokens a second for transformers' collator and for ours, timed in turns."""
    chunks = [texts[start : start + rows] for start in range(0, rows * BATCHES, rows)]
    extras = {"padding": True, "return_offsets_mapping": True, "return_special_tokens_mask": True}
    padded = [examples(tokenizer, chunk, max_length=512, **extras) for chunk in chunks]
    plain = [examples(tokenizer, chunk, max_length=512) for chunk in chunks]
    with warnings.catch_warnings(action="ignore"):
        theirs = DataCollatorForLanguageModeling(tokenizer, whole_word_mask=True, seed=1)
    ours = WholeWordMaskCollator(tokenizer, seed=1)
    runs = partial(collate_all, theirs, padded), partial(collate_all, ours, plain)
    timings = [[seconds(run) for run in runs] for _ in range(ROUNDS)]
    tokens = sum(len(row["input_ids"]) for batch in plain for row in batch)
    return [tokens / min(column) for column in zip(*timings, strict=True)]


def print_comparison(tokenizers, english, chinese, short):
    print("| batch | tokenizer | transformers, M tokens/s | mlmkit, M tokens/s | ratio |")
    print("| --- | --- | ---: | ---: | ---: |")
    for label, texts, rows, names in (
        ("64 English abstracts", english, 64, (BERT, ROBERTA, XLM_R)),
        ("64 Chinese passages", chinese, 64, (CHINESE_BERT, ROBERTA, XLM_R)),
        ("8 short comments", short, 8, (BERT, ROBERTA, XLM_R)),
    ):
        for name in names:
            theirs, ours = compare(tokenizers[name], texts, rows)
            figures = f"{theirs / 1e6:.2f} | {ours / 1e6:.2f} | {ours / theirs:.1f}×"
            print(f"| {label} | {Path(name).name} | {figures} |", flush=True)


def print_scaling(tokenizer, corpora):
    print("| text (XLM-R) | batch | ns a token | peak bytes a token |")
    print("| --- | --- | ---: | ---: |")
    collator = WholeWordMaskCollator(tokenizer, seed=1)
    for label, texts in corpora.items():
        ids = tokenizer(" ".join(texts[:500]), verbose=False)["input_ids"]
        for width in (512, 2048, 8192):
            batch = [ids[row * width : (row + 1) * width] for row in range(8)]
            elapsed = min(seconds(partial(collator, batch)) for _ in range(ROUNDS))
            tracemalloc.start()
            collator(batch)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            tokens = sum(map(len, batch))
            print(
                f"| {label} | 8 × {width:,} | {elapsed / tokens * 1e9:.0f} | {peak / tokens:.0f} |",
                flush=True,
            )


def main():
    if "MLMKIT_DATA" not in os.environ:
        sys.exit(__doc__)
    torch.set_num_threads(1)

    def lines(name):
        return Path(os.environ["MLMKIT_DATA"], name).read_text(encoding="utf-8").strip().split("\n")

    english = [json.loads(line)["text"] for line in lines("abstracts.jsonl")]
    chinese = [json.loads(line)["text"] for line in lines("zh-wiki.jsonl")]
    short = [line.split("\t")[0] for line in lines("comments.tsv")]
    tokenizers = {name: AutoTokenizer.from_pretrained(name) for name in (BERT, CHINESE_BERT, ROBERTA, XLM_R)}

    building = seconds(partial(WordBoundaryDetector, tokenizers[XLM_R]))
    print(f"Building the first detector of a process, for XLM-R: {building:.2f} s\n")
    print_comparison(tokenizers, english, chinese, short)
    print()
    print_scaling(tokenizers[XLM_R], {"English": english, "Chinese": chinese})


if __name__ == "__main__":
    main()
