"""How soon the `fast` recipe reaches the held-out loss that transformers' Trainer has after ten minutes.

    python benchmarks/time_to_loss.py TEXT [--seed N] [--rates LR ...] [--minutes M] [--plot FILE]

Every contender has 4 layers of width 256 and 5.4M parameters, one tokenizer, correct whole-word masks, and one
fixed set of evaluation masks. The Trainer's rate follows the clock, so it decays fully in its time. Setting up and
evaluating are not on anyone's clock. With the defaults it takes 50 minutes.
"""

import argparse
import tempfile
import time

from contenders import DEVICE, examples, in_new_process, ingredients, make_trainer
from matplotlib.figure import Figure
from transformers import TrainerCallback

from mlmkit import WholeWordMaskCollator, load_recipe, train
from mlmkit.evaluation.held_out import evaluate
from mlmkit.masking import Masker
from mlmkit.model.fast import MaskedLM
from mlmkit.training.feed import Feed
from mlmkit.training.metrics import read_metrics

SHARED = {"tokenizer.train.vocab_size": 8192, "data": {"join": True, "max_length": 128, "holdout_tokens": 60_000}}
SIZE = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
# A gated feed-forward has three matrices where BERT's has two.
MODERNBERT = {"type": "modernbert", "config": SIZE | {"intermediate_size": 704}}
BERT = {"type": "bert", "config": SIZE | {"intermediate_size": 1024}}
SCALED_DOWN = {"model": MODERNBERT, "model.config.initializer_range": 0.05, "training.batch_tokens": 3072}
# Only a logged step records its time, which each evaluation needs for the plot.
CADENCE = {"training.log_every": 20, "training.eval_every": 20}
WARMUP = 0.06
EVALUATIONS = 8


def run_mlmkit(recipe):
    train(recipe)
    lines = read_metrics(recipe.output_dir / "metrics.jsonl")
    seconds = {0: 0.0} | {line["step"]: line["seconds"] for line in lines if "seconds" in line}
    curve = [(seconds[line["step"]], line["eval_loss"]) for line in lines if "eval_loss" in line]
    return curve, sum(weight.numel() for weight in ingredients(recipe)[2].parameters())


def run_trainer(recipe):
    tokenizer, corpus, model = ingredients(recipe)
    model.sparse_prediction = True
    lm = MaskedLM(model.to(DEVICE), tokenizer.pad_token_id)
    feed = Feed(Masker(tokenizer, recipe.masking), lm.layout, 4096)
    duration, curve = recipe.training.duration, []

    class Clock(TrainerCallback):
        seconds = 0.0

        def note_loss(self):
            totals = evaluate(lm, feed, corpus.validation, recipe.masking.eval_rate)
            curve.append((self.seconds, totals.metrics()["eval_loss"]))

        def on_train_begin(self, *_, **__):
            self.note_loss()
            self.since = time.perf_counter()

        def on_pre_optimizer_step(self, *_, optimizer, **__):
            done = self.seconds / duration
            for group in optimizer.param_groups:
                group["lr"] = recipe.optimizer.lr * min(done / WARMUP, (1 - done) / (1 - WARMUP))

        def on_step_end(self, args, state, control, **_):
            self.seconds += time.perf_counter() - self.since
            if self.seconds >= duration * len(curve) / EVALUATIONS:
                self.note_loss()
            control.should_training_stop = self.seconds >= duration
            self.since = time.perf_counter()

    rows = [row["input_ids"] for row in examples(corpus.train, corpus.train.draw(0, len(corpus.train), 0))]
    collator = WholeWordMaskCollator(tokenizer, seed=recipe.seed)
    make_trainer(recipe, model, rows, collator, Clock(), max_steps=10**8, lr_scheduler_type="constant").train()
    return curve, model.num_parameters()


def plot(curves, target):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes of training", ylabel="held-out loss")
    for name, curve in curves.items():
        style = "-" if name.startswith("mlmkit") else "--"
        axes.plot([seconds / 60 for seconds, _ in curve], [loss for _, loss in curve], style, label=name)
    # The first steps of a random model would squeeze the rest.
    axes.set_ylim(top=max(curve[1][1] for curve in curves.values()) + 0.3)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    figure.savefig(target, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-3, 2e-3, 4e-3], help="for ModernBERT's Trainer")
    parser.add_argument("--bert-rates", type=float, nargs="*", default=[1e-3])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--plot")
    options = parser.parse_args()

    def peer(model, rate):
        values = {"model": model, "optimizer.lr": rate, "training.batch_size": 32}
        return f"Trainer, {model['type']}, rate {rate:g}", run_trainer, None, values, 1

    # A duration is met by an estimate, so mlmkit asks for a little less than its share.
    contenders = [
        ("mlmkit, half the time", run_mlmkit, "fast", SCALED_DOWN | CADENCE, 0.47),
        ("mlmkit, a quarter", run_mlmkit, "fast", SCALED_DOWN | CADENCE, 0.235),
        *(peer(MODERNBERT, rate) for rate in options.rates),
        *(peer(BERT, rate) for rate in options.bert_rates),
    ]
    print("| contender | parameters | seconds | held-out loss |\n| --- | ---: | ---: | ---: |")
    curves = {}
    for name, run, base, values, share in contenders:
        with tempfile.TemporaryDirectory() as folder:
            this = {"data.train": options.text, "seed": options.seed, "output_dir": folder}
            recipe = load_recipe(base, SHARED, values, this, {"training.duration": 60 * options.minutes * share})
            curves[name], parameters = in_new_process(run, recipe)
        seconds, loss = curves[name][-1]
        print(f"| {name} | {parameters:,} | {seconds:.0f} | {loss:.3f} |", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
