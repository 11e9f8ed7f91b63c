"""Pretraining and task scores for the benchmarks that compare recipes. Each result is kept in its model's folder."""

import json
import os
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from contenders import DEVICE, ingredients, make_trainer
from transformers import DataCollatorForLanguageModeling, TrainerCallback

from mlmkit import WholeWordMaskCollator, train
from mlmkit.evaluation.candidate import Candidate
from mlmkit.evaluation.fine_tuning import FineTuner
from mlmkit.evaluation.held_out import evaluate
from mlmkit.evaluation.scoring import SEEDS, score_tasks
from mlmkit.evaluation.tasks import read_tasks
from mlmkit.masking import Masker
from mlmkit.model.fast import ForwardPath, MaskedLM, Tuning
from mlmkit.run.first_model import start_from_corpus
from mlmkit.training.feed import Feed
from mlmkit.training.ranks import Ranks

DATA = Path(os.environ["MLMKIT_DATA"])
EXAMPLES, MAX_LENGTH = 200, 128


def train_with_mlmkit(recipe):
    counting = []

    def timed(setup):
        start = time.perf_counter()
        start_from_corpus(setup)
        counting.append(time.perf_counter() - start)

    with patch("mlmkit.run.setup.start_from_corpus", timed):
        results = train(recipe)
    return {key: results[key] for key in ("seconds", "tokens", "eval_loss")} | {"counting_seconds": sum(counting)}


def train_with_trainer(recipe):
    """Its learning rate decays fully in the recipe's steps, or by the clock in its duration.

    Whole words are masked by mlmkit's collator, and tokens by transformers' own.
    """
    tokenizer, corpus, model = ingredients(recipe)
    model.sparse_prediction = True
    training, warmup = recipe.training, recipe.optimizer.warmup

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start, self.done = time.perf_counter(), 0

        def on_step_begin(self, *_, optimizer, **__):
            share = self.done / warmup if self.done < warmup else (1 - self.done) / (1 - warmup)
            for group in optimizer.param_groups:
                group["lr"] = recipe.optimizer.lr * share

        def on_step_end(self, args, state, control, **_):
            self.seconds = time.perf_counter() - self.start
            self.done = self.seconds / training.duration if training.duration else state.global_step / training.steps
            control.should_training_stop = self.done >= 1

    data, clock = corpus.train, Clock()
    text = data.read(np.arange(len(data)))
    rows = np.split(text.ids.astype(np.int64), text.bounds[1:-1])
    if recipe.masking.unit == "token":
        collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=recipe.masking.rate)
    else:
        collator = WholeWordMaskCollator(tokenizer, mlm_probability=recipe.masking.rate, seed=recipe.seed)
    trainer = make_trainer(recipe, model, rows, collator, clock, max_steps=10**8, lr_scheduler_type="constant")
    steps = trainer.train().global_step
    model.sparse_prediction = False
    model.save_pretrained(recipe.output_dir)
    tokenizer.save_pretrained(recipe.output_dir)
    loss = held_out_loss(model, tokenizer, recipe.masking, corpus.validation)
    tokens = steps * training.batch_size * data.tokens // len(data)
    return {"seconds": clock.seconds, "tokens": tokens, "eval_loss": loss}


def held_out_loss(model, tokenizer, masking, data):
    lm = MaskedLM(model.to(DEVICE), tokenizer.pad_token_id)
    lm.tune(Tuning(ForwardPath.SPARSE))
    loss = evaluate(lm, Feed(Masker(tokenizer, masking), lm.layout, 4096), data, masking.eval_rate).metrics()[
        "eval_loss"
    ]
    lm.tune(Tuning())
    return loss


def task_scores(folder, task, rate=None, examples=EXAMPLES):
    """Each seed's score out of 100: as `mlmkit eval` gives it, or without its search, at that learning rate."""
    candidate, (task,) = Candidate.named(folder), read_tasks([DATA / "tasks" / task])
    with Ranks() as ranks:
        if rate:
            tuner = FineTuner(candidate, task.limited(examples), ranks, MAX_LENGTH, lambda *_: None)
            scores = [tuner.test(tuner.fine_tune(rate, seed)).main() for seed in range(SEEDS)]
        else:
            found = score_tasks(candidate, [task], ranks, examples=examples, max_length=MAX_LENGTH)
            scores = found[task.name]["scores"]
    return [100 * score for score in scores]


def spread(scores):
    return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"


def kept(file, make, *arguments):
    """`make`'s result, which is made only if an earlier run of the benchmark has not left it in `file`."""
    if not file.exists():
        result = make(*arguments)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
    return json.loads(file.read_text())
