"""Kill runs at random moments, restart them, and compare their weights with an uninterrupted run's.

    python -m benchmarks.kills [KILLS]

Every other kill waits for a save to begin. A run is killed until it finishes, then the next one starts.
"""

import random
import sys
import tempfile
from pathlib import Path

from mlmkit import load_recipe
from tests.kills import start_and_kill
from tests.runs import MLMKIT, finish, metrics, recipe_file, same_weights, start, tiny_values, write_prose


def main(wanted, folder):
    text = write_prose(folder / "prose.txt")

    def recipe(name):
        changes = ["tokenizer.train.vocab_size=600", "training={steps: 120, save_every: 5, eval_every: 40}"]
        return load_recipe(None, tiny_values(text, "", folder / name), changes)

    whole = recipe("whole")
    finish(start(*MLMKIT, "train", recipe_file(whole)))
    rng, kills, runs = random.Random(0), [], 0
    while len(kills) < wanted:
        runs += 1
        killed = recipe(f"run-{runs}")
        while len(kills) < wanted:
            half_written = start_and_kill(killed, rng.uniform(0, 0.5), during_save=len(kills) % 2)
            if half_written is None:
                break
            kills.append(half_written)
        finish(start(*MLMKIT, "train", recipe_file(killed)))
        assert same_weights(whole.output_dir, killed.output_dir), f"run {runs} ended with other weights"
        assert metrics(whole.output_dir) == metrics(killed.output_dir), f"run {runs} logged other metrics"
        print(f"run {runs}: identical weights and metrics; {len(kills)} kills so far", flush=True)
    print(f"{len(kills)} kills over {runs} runs; {sum(kills)} left a half-written file behind")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 50, Path(scratch))
