"""How fast a corpus is prepared, beside `datasets.map` with offsets and `group_texts`.

    MLMKIT_DATA=folder python benchmarks/prepare.py

mlmkit is timed from the files to a finished cache, word boundaries and hold-out included. The other two
are handed the same documents already in memory, and write nothing.
"""

import os
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

import datasets
from transformers import AutoTokenizer

from mlmkit.corpus import prepare
from mlmkit.recipe.schema import Data
from mlmkit.sources import read_documents

LENGTH = 512
REPEATS = 3
# The Chinese file is small, so it is taken several times over.
CASES = [
    ("books", 1, "FacebookAI/roberta-base"),
    ("books", 1, "google-bert/bert-base-uncased"),
    ("zh-wiki.jsonl", 4, "bert-base-chinese"),
]


def with_mlmkit(path, tokenizer):
    with tempfile.TemporaryDirectory() as cache:
        prepare(Data(train=path, join=True, max_length=LENGTH, cache_dir=cache), tokenizer, "word")


def with_datasets(texts, tokenizer):
    def tokenize(batch):
        return tokenizer(batch["text"], return_offsets_mapping=True, return_special_tokens_mask=True)

    def group_texts(batch):
        joined = {name: list(chain(*rows)) for name, rows in batch.items()}
        starts = range(0, len(joined["input_ids"]) // LENGTH * LENGTH, LENGTH)
        return {name: [row[at : at + LENGTH] for at in starts] for name, row in joined.items()}

    rows = datasets.Dataset.from_dict({"text": texts})
    rows.map(tokenize, batched=True, remove_columns="text").map(group_texts, batched=True)


def ids_alone(texts, tokenizer):
    for start in range(0, len(texts), 4096):
        tokenizer.backend_tokenizer.encode_batch_fast(texts[start : start + 4096], add_special_tokens=False)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    datasets.disable_progress_bars()
    print("| corpus | tokenizer | `datasets.map` | `encode_batch_fast` alone | mlmkit | against `map` |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, copies, model in CASES:
        tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=10**9)
        with tempfile.TemporaryDirectory() as folder:
            for copy in range(copies):
                Path(folder, f"{copy}-{name}").symlink_to(Path(os.environ["MLMKIT_DATA"], name).resolve())
            texts = [document.text for document in read_documents(Data(train=folder).train[0])]
            size = sum(len(text.encode()) for text in texts) / 1e6
            peer = size / seconds(partial(with_datasets, texts, tokenizer))
            bare = size / seconds(partial(ids_alone, texts, tokenizer))
            ours = size / sorted(seconds(partial(with_mlmkit, folder, tokenizer)) for _ in range(REPEATS))[REPEATS // 2]
        speeds = " | ".join(f"{speed:.2f} MB/s" for speed in (peer, bare, ours))
        print(f"| {name}, {size:.1f} MB | {model} | {speeds} | {ours / peer:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
