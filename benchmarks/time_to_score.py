"""Task scores of the `fast` recipe, beside those of transformers' Trainer with eight times as long.

    python benchmarks/time_to_score.py FOLDER [--text books] [--minutes M ...] [--plot FILE]

MLMKIT_DATA names the folder of the benchmark corpora. FOLDER gets the models, and the same command goes on where it
was stopped, which helps as the defaults take over eight hours. Of each size, the Trainer's run with the lowest held-out
loss is scored. Tokenising and evaluating are on nobody's clock, but mlmkit's counting of contexts is on its own.
"""

import argparse
from pathlib import Path

import numpy as np
from contenders import in_new_process
from matplotlib.figure import Figure
from scoring import DATA, kept, spread, task_scores, train_with_mlmkit, train_with_trainer

from mlmkit import load_recipe

TASKS = ("banking77", "ewt-pos", "ncbi-disease", "emotions", "snli")
SPEED_UP = 8
# Left for the counting, which a duration does not include.
COUNTING_SECONDS = 8
LAYERS = 4


def trainer_recipe(root, text, minutes, width, rate):
    config = {"hidden_size": width, "intermediate_size": width * 3 // 2, "num_attention_heads": width // 64}
    return load_recipe(
        {
            "output_dir": root / f"trainer-{minutes:g}m-{width}x{LAYERS}-{rate:g}",
            "model": {"type": "modernbert", "config": config | {"num_hidden_layers": LAYERS}},
            "tokenizer": {"train": {"vocab_size": 8192}},
            "data": {"train": text, "join": True, "max_length": 128, "holdout_tokens": 30_000},
            "masking": {"rate": 0.3},
            "optimizer": {"lr": rate},
            "training": {"duration": 60 * minutes, "batch_size": 16},
        }
    )


def pretrained(train, recipe):
    return kept(recipe.output_dir / "pretraining.json", in_new_process, train, recipe) | {"recipe": recipe}


def scored(name, run):
    """Print a row, and return the run's minutes and its mean score."""
    folder = run["recipe"].output_dir
    scores = [kept(folder / f"{task}.json", task_scores, folder, task) for task in TASKS]
    minutes = (run["seconds"] + run.get("counting_seconds", 0)) / 60
    cells = name, f"{minutes:.1f}", f"{run['tokens'] / 1e6:.1f}M", *map(spread, [*scores, np.mean(scores, 0)])
    print("|", " | ".join(cells), "|", flush=True)
    return minutes, np.mean(scores)


def plot(curves, file):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes of pretraining", ylabel="mean score on five tasks")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), "o-", label=name)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", default="wikipedia")
    parser.add_argument("--minutes", type=float, nargs="+", default=[12, 48], help="the Trainer's")
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 256], help="the Trainer's")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3], help="at a width of 128")
    parser.add_argument("--plot")
    options = parser.parse_args()
    root, text = options.folder / options.text, str(DATA / options.text)

    print(f"| contender | minutes | tokens | {' | '.join(TASKS)} | mean |\n| --- |{' ---: |' * (len(TASKS) + 3)}")
    curves = {"mlmkit, fast": [], "Trainer": []}
    for minutes in options.minutes:
        values = {"output_dir": root / f"fast-{minutes / SPEED_UP:g}m", "data.train": text}
        recipe = load_recipe("fast", values, {"training.duration": 60 * minutes / SPEED_UP - COUNTING_SECONDS})
        curves["mlmkit, fast"].append(scored("`fast`", pretrained(train_with_mlmkit, recipe)))
        sizes = []
        for width in options.widths:
            recipes = (trainer_recipe(root, text, minutes, width, rate * 128 / width) for rate in options.rates)
            best = min((pretrained(train_with_trainer, recipe) for recipe in recipes), key=lambda run: run["eval_loss"])
            sizes.append(scored(f"`Trainer`, width {width}, rate {best['recipe'].optimizer.lr:g}", best))
        curves["Trainer"].append(max(sizes, key=lambda point: point[1]))
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
