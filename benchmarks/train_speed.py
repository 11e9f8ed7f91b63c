"""Real (non-padding) tokens a second through the whole training loop, beside transformers' Trainer.

    MLMKIT_DATA=folder python benchmarks/train_speed.py [CASE ...]     on the CPU; needs the folder's books
    python benchmarks/train_speed.py [CASE ...]                        on a GPU; needs no data and no network

Both contenders take the same sequences in the same batches, with the same model and precision, each in a process
of its own. The first steps are left out of the timing. "grouped" is the peer at its best: batches
taken evenly from a large pool of sequences that is sorted by length.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from contenders import GPU, PaddedPerBatch, examples, in_new_process, ingredients, make_trainer, peak_bytes, topped_up
from transformers import TrainerCallback

from mlmkit import load_recipe, train
from mlmkit.training import loop
from mlmkit.training.metrics import read_metrics

SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
POOL = 100
BOTH = ("Trainer", "grouped")
# Dense bf16 rates from NVIDIA's data sheets.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


class Case(NamedTuple):
    settings: dict
    batch_size: int
    warm_up: int
    steps: int
    peers: tuple = ("Trainer",)
    accumulation: int = 1
    """The Trainer's micro-batches in a step, where a whole padded batch would not fit."""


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
    return {
        "small-full": Case(small | full, 8, 2, 8),
        "small-natural": Case(small, 32, 1, 7, BOTH),
        "small-short": Case(small | comments, 128, 1, 7, BOTH),
        "small-xlm-r": Case(small | full | xlm_r, 4, 2, 3),
        "base-full": Case(base | full, 4, 1, 3),
        "base-natural": Case(base, 8, 1, 5, BOTH),
    }


def gpu_cases():
    text = {"tokenizer.train.vocab_size": 4096, "data.train": "builtin:python-docs", "training.compile": True}
    bert = text | {"model": {"type": "bert", "config": {"vocab_size": 30522}}}
    roberta = text | {"model": {"type": "roberta", "config": {"vocab_size": 50265}}}
    modern = text | {"model": {"type": "modernbert", "config": {"vocab_size": 50368}}, "masking.rate": 0.3}
    full = {"data.join": True}
    return {
        "bert-full": Case(bert | full, 64, 10, 40, ("Trainer", "compiled")),
        "bert-natural": Case(bert, 256, 5, 20, BOTH, accumulation=4),
        "roberta-full": Case(roberta | full, 64, 10, 40, ("Trainer", "compiled")),
        "roberta-natural": Case(roberta, 256, 5, 20, BOTH, accumulation=4),
        "modernbert-1024": Case(modern | full | {"data.max_length": 1024}, 32, 10, 40),
    }


def time_mlmkit(recipe, case):
    made_ahead, waits = loop.made_ahead, []

    def timed(*arguments):
        asked = time.perf_counter()
        for step in made_ahead(*arguments):
            waits.append(time.perf_counter() - asked)
            yield step
            asked = time.perf_counter()

    loop.made_ahead = timed
    assert train(recipe)["path"] == "packed"
    first, *_, last = read_metrics(recipe.output_dir / "metrics.jsonl")
    seconds = last["seconds"] - first["seconds"]
    return (last["tokens"] - first["tokens"]) / seconds, peak_bytes(), sum(waits[case.warm_up :]) / seconds


def time_trainer(recipe, case, variant):
    tokenizer, corpus, model = ingredients(recipe)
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
    if GPU and recipe.data.join:  # One padding token in a batch would cost the Trainer its flash kernel.
        rows = [topped_up(row, recipe.data.max_length) for row in rows]
    make_trainer(recipe, model, rows, collator, Timer(), case.accumulation, **options).train()
    lengths = np.reshape([len(row["input_ids"]) for row in rows[-len(timed) :]], (-1, micro_batch))
    filled = lengths.sum() / (lengths.max(1).sum() * micro_batch)
    return lengths.sum() / np.ptp(list(clock.values())), peak_bytes(), filled


def flops_a_token(recipe):
    """Forward and backward: every layer at every token, and the head at the masked ones."""
    _, corpus, model = ingredients(recipe)
    config = model.config
    lengths = corpus.train.lengths(np.arange(len(corpus.train)))
    context = (lengths**2).sum() / lengths.sum()
    windows = [
        min(context, config.local_attention) if "sliding" in kind else context
        for kind in getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    ]
    encoder = sum(module.weight.numel() for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
    head = recipe.masking.rate * config.hidden_size * (config.hidden_size + config.vocab_size)
    return 6 * (encoder + head) + 12 * config.hidden_size * sum(windows)


def main():
    cases = gpu_cases() if GPU else cpu_cases()
    card = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    peak_flops = next((flops for name, flops in PEAK_FLOPS.items() if name in card), None)
    print(f"{card}, torch {torch.__version__}\n")
    print("| case | contender | tokens/s | mlmkit is | peak GB | notes |\n| --- | --- | ---: | ---: | ---: | --- |")
    for name in sys.argv[1:] or cases:
        case = cases[name]
        with tempfile.TemporaryDirectory() as folder:
            length = {"steps": case.warm_up + case.steps, "batch_size": case.batch_size, "log_every": case.warm_up}
            recipe = load_recipe(None, case.settings, {"output_dir": folder, "training": length | {"eval_every": 0}})
            ours, peak, waiting = in_new_process(time_mlmkit, recipe, case)
            notes = f"waits {waiting:.2%} for data"
            if peak_flops:
                notes += f"; MFU {ours * flops_a_token(recipe) / peak_flops:.0%}"
            print(f"| {name} | mlmkit | {ours:,.0f} | | {peak / 1e9:.2f} | {notes} |", flush=True)
            for peer in case.peers:
                theirs, peak, filled = in_new_process(time_trainer, recipe, case, peer)
                print(
                    f"| | {peer} | {theirs:,.0f} | {ours / theirs:.2f}× | {peak / 1e9:.2f} | {filled:.0%} full |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
