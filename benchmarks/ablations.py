"""What the parts of the `fast` recipe are worth, and the runs that its sizing rule was fitted to.

    python benchmarks/ablations.py FOLDER parts | sizes | repeats

MLMKIT_DATA names the folder of the benchmark corpora. FOLDER gets the models, and the same command goes on where it
was stopped. Only two tasks are scored, so that the others stay fit to confirm the result.
"""

import re
import sys
from pathlib import Path

import numpy as np
from scoring import DATA, kept, spread, task_scores, train_with_mlmkit

from mlmkit import load_recipe

# The learning rates that `mlmkit eval` finds for models of this size.
TASKS = {"banking77": 3e-3, "ewt-pos": 1e-3}
TEXT = {
    "data": {"train": str(DATA / "wikipedia"), "max_length": 128, "holdout_tokens": 32768},
    "tokenizer.train.vocab_size": 8192,
}


def shape(width, layers):
    return {"model.config": {"hidden_size": width, "num_hidden_layers": layers}}


def parts():
    short_first = [{"training.tokens": 3.5e5, "data.max_length": 32}, {"training.tokens": 1.5e5}]
    changes = {
        "none": {},
        "another seed": {"seed": 1},
        "stock start": {"model.init": "stock"},
        "AdamW": {"optimizer.name": "adamw"},
        "a batch ramp": {"training.batch_ramp": 0.3},
        "tokens masked": {"masking.unit": "token"},
        "spans masked": {"masking.spans": {"geometric": 0.4}},
        "phrases masked": {"masking.phrases": 20000},
        "15% masked": {"masking.rate": 0.15},
        "40% falling to 15%": {"masking": {"rate": 0.4, "final_rate": 0.15}},
        "short sequences first": {"phases": short_first},
    }
    return {name: [shape(128, 2), {"training.tokens": 5e5}, change] for name, change in changes.items()}


def sizes():
    shapes = {
        15: [(64, 2), (128, 2), (128, 4), (256, 2)],
        60: [(64, 2), (128, 2), (128, 4), (256, 2)],
        240: [(128, 4), (256, 2), (256, 4)],
    }
    return {
        f"{seconds} s, {layers} layers of {width}": [shape(width, layers), {"training.duration": seconds}]
        for seconds, tried in shapes.items()
        for width, layers in tried
    }


def repeats():
    """About 50 passes over a corpus of 20,000 tokens."""
    data = {"train": {"path": str(DATA / "comments.tsv"), "column": 0, "max_tokens": 30_000}, "holdout": 0.3}
    common = [shape(128, 2), {"data": data, "training.tokens": 1e6}]
    no_dropout = {f"model.config.{place}_dropout": 0.0 for place in ("embedding", "attention", "mlp")}
    return {
        "as chosen": common,
        "no dropout": [*common, no_dropout],
        "no dropout, last step": [*common, no_dropout, {"training.keep_best": False}],
    }


def row(root, name, overrides):
    folder = root / re.sub(r"\W+", "-", name)
    recipe = load_recipe("fast", TEXT, {"output_dir": folder}, *overrides)
    run = kept(folder / "pretraining.json", train_with_mlmkit, recipe)
    scores = [kept(folder / f"{task}.json", task_scores, folder, task, rate) for task, rate in TASKS.items()]
    cells = name, f"{run['seconds']:.0f}", f"{run['tokens']:,}", f"{run['eval_loss']:.2f}"
    print("|", " | ".join([*cells, *map(spread, [*scores, np.mean(scores, 0)])]), "|", flush=True)


if __name__ == "__main__":
    _, root, study = sys.argv
    print(f"| run | seconds | tokens | held-out loss | {' | '.join(TASKS)} | mean |\n| --- |{' ---: |' * 6}")
    for name, overrides in {"parts": parts, "sizes": sizes, "repeats": repeats}[study]().items():
        row(Path(root, study), name, overrides)
