"""Real (non-padding) tokens a second of whole updates, their feed included, beside transformers' Trainer.

    MLMKIT_DATA=folder python benchmarks/train_speed.py [CASE ...]     on the CPU; needs the folder's books
    python benchmarks/train_speed.py [CASE ...]                        on a GPU; needs no data and no network

Both contenders take batches of the same size from the same sequences, with the same model, in bf16 where the hardware
has it, each in a process of its own. The first steps are left out of the timing. "grouped" is the peer at its best:
batches taken evenly from a large pool of sequences that is sorted by length.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from contenders import DEVICE, GPU, PaddedPerBatch, examples, in_new_process, ingredients, make_trainer, topped_up
from transformers import TrainerCallback

from mlmkit import load_recipe
from mlmkit.recipe.dump import to_yaml
from mlmkit.training.utilisation import device_name, peak_bytes

SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
POOL = 100
GROUPED = ("grouped",)


class Case(NamedTuple):
    settings: dict
    batch_size: int
    warm_up: int
    steps: int
    peers: tuple = ("Trainer",)
    accumulation: int = 1
    """The Trainer's micro-batches in a step, where a whole padded batch would not fit."""
    seconds: int = 20
    """mlmkit's time on a CPU, which has to hold a full step to warm up and a few more."""


def cpu_cases():
    data = Path(os.environ["MLMKIT_DATA"])
    base = {
        "model.type": "bert",
        "tokenizer.pretrained": "google-bert/bert-base-uncased",
        "data.train": str(data / "books"),
    }
    small, full = base | {"model.config": SMALL}, {"data.join": True}
    comments = {"data.train": str(data / "comments.tsv"), "data.column": 0}
    xlm_r = {"model.type": "xlm-roberta", "tokenizer.pretrained": "FacebookAI/xlm-roberta-base"}
    modern = {"model.type": "modernbert", "model.config": SMALL | {"intermediate_size": 704}, "masking.rate": 0.3}
    return {
        "small-full": Case(small | full, 8, 2, 8),
        "small-natural": Case(small, 32, 1, 7, GROUPED),
        "small-short": Case(small | comments, 128, 1, 7, GROUPED),
        "small-xlm-r": Case(small | full | xlm_r, 4, 2, 3),
        "small-modernbert": Case(base | full | modern | {"data.max_length": 128}, 24, 1, 5),
        "base-full": Case(base | full, 4, 1, 3, seconds=50),
        "base-natural": Case(base, 8, 1, 5, GROUPED, seconds=30),
    }


def gpu_cases():
    text = {"tokenizer.train.vocab_size": 4096, "data.train": "builtin:python-docs", "training.compile": True}
    bert = text | {"model": {"type": "bert", "config": {"vocab_size": 30522}}}
    roberta = text | {"model": {"type": "roberta", "config": {"vocab_size": 50265}}}
    modern = text | {"model": {"type": "modernbert", "config": {"vocab_size": 50368}}, "masking.rate": 0.3}
    full = {"data.join": True}
    return {
        "bert-full": Case(bert | full, 64, 10, 40, ("Trainer", "compiled")),
        "bert-natural": Case(bert, 256, 5, 20, GROUPED, accumulation=4),
        "roberta-full": Case(roberta | full, 64, 10, 40, ("Trainer", "compiled")),
        "roberta-natural": Case(roberta, 256, 5, 20, GROUPED, accumulation=4),
        "modernbert-1024": Case(modern | full | {"data.max_length": 1024}, 64, 5, 20, accumulation=2),
    }


def time_mlmkit(recipe, case):
    """Through the command that users time their own recipes with."""
    file = recipe.output_dir / "recipe.yaml"
    file.write_text(to_yaml(recipe), encoding="utf-8")
    command = sys.executable, "-m", "mlmkit", "benchmark", file, "--json", "--seconds", str(8 if GPU else case.seconds)
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert figures["path"] == "packed", "the probe refused the packed path"
    return figures


def time_trainer(recipe, case, variant):
    tokenizer, corpus, model = ingredients(recipe)
    model.sparse_prediction = True  # Only ModernBERT has this saving.
    data = corpus.train
    indices = data.draw(0, recipe.training.steps * case.batch_size, recipe.seed)
    timed = indices[case.warm_up * case.batch_size :]
    micro_batch = case.batch_size // case.accumulation
    if variant == "grouped":
        pool = data.draw(0, len(timed) * POOL, recipe.seed)
        batches = pool[np.argsort(data.lengths(pool))].reshape(-1, micro_batch)
        timed[:] = batches[POOL // 2 :: POOL].ravel()
    clock = {}

    class Timer(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (case.warm_up, state.max_steps):
                if GPU:
                    torch.cuda.synchronize()
                clock[state.global_step] = time.perf_counter()

    options = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "torch_compile": variant == "compiled"}
    collator = PaddedPerBatch(tokenizer, recipe.masking.rate)
    rows = examples(data, indices)
    if GPU and recipe.data.join:  # One padding token in a batch would cost the Trainer its fastest kernels.
        rows = [topped_up(row, recipe.data.max_length) for row in rows]
    make_trainer(recipe, model, rows, collator, Timer(), case.accumulation, **options).train()
    lengths = np.reshape([len(row["input_ids"]) for row in rows[-len(timed) :]], (-1, micro_batch))
    filled = lengths.sum() / (lengths.max(1).sum() * micro_batch)
    return lengths.sum() / np.ptp(list(clock.values())), peak_bytes(DEVICE), filled


def main():
    cases = gpu_cases() if GPU else cpu_cases()
    print(f"{device_name(DEVICE)}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| case | contender | tokens/s | mlmkit is | peak GB | notes |\n| --- | --- | ---: | ---: | ---: | --- |")
    for name in sys.argv[1:] or cases:
        case = cases[name]
        with tempfile.TemporaryDirectory() as folder:
            length = {"steps": case.warm_up + case.steps, "batch_size": case.batch_size}
            recipe = load_recipe(None, case.settings, {"output_dir": folder, "training": length | {"eval_every": 0}})
            figures = time_mlmkit(recipe, case)
            ours, peak = figures["tokens_per_second"], figures["peak_memory_bytes"]
            notes = "{precision}; utilisation {flops_utilisation:.0%}; waits {data_wait_share:.2%}".format_map(figures)
            print(f"| {name} | mlmkit | {ours:,.0f} | | {peak / 1e9:.2f} | {notes} |", flush=True)
            for peer in case.peers:
                theirs, peak, filled = in_new_process(time_trainer, recipe, case, peer)
                print(
                    f"| | {peer} | {theirs:,.0f} | {ours / theirs:.2f}× | {peak / 1e9:.2f} | {filled:.0%} full |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
