"""Pretraining and task scores for the benchmarks that compare recipes. Each result is kept in its model's folder."""

import json
import os
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from contenders import DEVICE, ingredients, make_trainer
from transformers import TrainerCallback

from mlmkit import WholeWordMaskCollator, train
from mlmkit.evaluation.candidate import Candidate
from mlmkit.evaluation.fine_tuning import FineTuner
from mlmkit.evaluation.held_out import evaluate
from mlmkit.evaluation.scoring import SEEDS, score_tasks
from mlmkit.evaluation.tasks import read_tasks
from mlmkit.masking import Masker
from mlmkit.model.fast import MaskedLM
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
    """Its learning rate follows the clock, so that it decays fully in the recipe's duration."""
    tokenizer, corpus, model = ingredients(recipe)
    model.sparse_prediction = True
    duration, warmup = recipe.training.duration, recipe.optimizer.warmup

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_pre_optimizer_step(self, *_, optimizer, **__):
            done = min(1, (time.perf_counter() - self.start) / duration)
            for group in optimizer.param_groups:
                group["lr"] = recipe.optimizer.lr * min(done / warmup, (1 - done) / (1 - warmup))

        def on_step_end(self, args, state, control, **_):
            self.seconds = time.perf_counter() - self.start
            control.should_training_stop = self.seconds >= duration

    data, clock = corpus.train, Clock()
    text = data.read(np.arange(len(data)))
    rows = np.split(text.ids, text.bounds[1:-1])
    collator = WholeWordMaskCollator(tokenizer, mlm_probability=recipe.masking.rate, seed=recipe.seed)
    trainer = make_trainer(recipe, model, rows, collator, clock, max_steps=10**8, lr_scheduler_type="constant")
    steps = trainer.train().global_step
    model.sparse_prediction = False
    model.save_pretrained(recipe.output_dir)
    tokenizer.save_pretrained(recipe.output_dir)
    lm = MaskedLM(model.to(DEVICE), tokenizer.pad_token_id)
    feed = Feed(Masker(tokenizer, recipe.masking), lm.layout, 4096)
    loss = evaluate(lm, feed, corpus.validation, recipe.masking.eval_rate).metrics()["eval_loss"]
    tokens = steps * recipe.training.batch_size * data.tokens // len(data)
    return {"seconds": clock.seconds, "tokens": tokens, "eval_loss": loss}


def task_scores(folder, task, rate=None):
    """Each seed's score out of 100: as `mlmkit eval` gives it, or without its search, at that learning rate."""
    candidate, (task,) = Candidate.named(folder), read_tasks([DATA / "tasks" / task])
    with Ranks() as ranks:
        if rate:
            tuner = FineTuner(candidate, task.limited(EXAMPLES), ranks, MAX_LENGTH, lambda *_: None)
            scores = [tuner.test(tuner.fine_tune(rate, seed)).main() for seed in range(SEEDS)]
        else:
            found = score_tasks(candidate, [task], ranks, examples=EXAMPLES, max_length=MAX_LENGTH)
            scores = found[task.name]["scores"]
    return [100 * score for score in scores]


def spread(scores):
    return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"


def kept(file, make, *arguments):
    """`make`'s result, which is made only if an earlier run of the benchmark has not left it in `file`."""
    if not file.exists():
        file.write_text(json.dumps(make(*arguments)))
    return json.loads(file.read_text())
