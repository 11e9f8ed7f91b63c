"""What distilroberta-base learns from biomedical text, and forgets, under other settings and under run_mlm.py's.

    python benchmarks/adaptation.py FOLDER [ROW ...] [--tokens N] [--fine-tune]

MLMKIT_DATA names the folder of the benchmark corpora. FOLDER gets the models, and the same command goes on where it
was stopped. Settings are compared by a linear probe on ncbi-disease's training rows, which takes a minute and has no
seed. Only --fine-tune reads the test rows.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from contenders import DEVICE, in_new_process
from scoring import DATA, MAX_LENGTH, held_out_loss, kept, spread, task_scores, train_with_mlmkit, train_with_trainer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForMaskedLM

from mlmkit import load_recipe
from mlmkit.corpus import prepare
from mlmkit.evaluation.candidate import Candidate
from mlmkit.evaluation.encoding import TaskEncoder
from mlmkit.evaluation.metrics import judge
from mlmkit.evaluation.tasks import read_tasks
from mlmkit.model.fast import Encoder
from mlmkit.recipe.schema import Data, Masking, Source
from mlmkit.sources import read_documents

MODEL, TASK = "distilbert/distilroberta-base", "ncbi-disease"
BIOMED = {"path": str(DATA / "biomed")}
GENERAL = {"path": str(DATA / "wikipedia/part-0.jsonl.xz"), "max_tokens": 500_000}
PROBED_ROWS, TUNED_ROWS, TUNING_RATE = 1600, 100, 1e-4
# None of them is trained on.
HELD_OUT = {"abstracts": ["abstracts.jsonl"], "general": ["wikipedia/part-2.jsonl.xz", "books"]}
PASSAGES, CHARACTERS = 64, 900

CHANGES = {
    "defaults": {},
    "lr-2e-5": {"optimizer.lr": 2e-5},
    "lr-1.5e-4": {"optimizer.lr": 1.5e-4},
    "batch-8": {"training.batch_size": 8},
    "30%-masked": {"masking.rate": 0.3},
    "tokens-masked": {"masking.unit": "token"},
    "500-words-added": {"tokenizer.extend.count": 500},
    "a-fifth-general": {"data.train": [BIOMED | {"weight": 4}, GENERAL | {"weight": 1}]},
}
RUN_MLM = {
    "masking.unit": "token",
    "optimizer": {"lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "warmup": 0},
    "training.batch_size": 8,
}


def pretrained(root, name, tokens):
    """The run's seconds and tokens. run_mlm.py gets as many tokens, and so more time."""
    data = {"train": [BIOMED], "join": True, "holdout_tokens": 1000}
    common = {"output_dir": root / name, "model.pretrained": MODEL, "data": data}
    if name == "run_mlm.py":
        train, own = train_with_trainer, RUN_MLM | {"training.steps": tokens // (8 * 512)}
    else:
        train, own = train_with_mlmkit, CHANGES[name] | {"training.tokens": tokens}
    return kept(root / name / "pretraining.json", in_new_process, train, load_recipe(None, common, own))


def passages(path, count):
    """The openings of `count` long documents, from all over the start of a corpus."""
    texts = (document.text for document in read_documents(Source(path=str(DATA / path))))
    long = list(islice((text[:CHARACTERS] for text in texts if len(text) > CHARACTERS), 1000))
    return long[:: len(long) // count][:count]


def losses(root, location):
    """On each held-out text, with whole words masked and with tokens, as in the model's own pretraining."""
    candidate, found = Candidate.named(location), []
    model, tokenizer = candidate.load(AutoModelForMaskedLM)[0], candidate.tokenizer
    for name, paths in HELD_OUT.items():
        file = root / f"{name}.jsonl"
        texts = [text for path in paths for text in passages(path, PASSAGES // len(paths))]
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for masking in (Masking(), Masking(unit="token")):
            data = prepare(Data(train=[file], holdout=0), tokenizer, masking).train
            found.append(held_out_loss(model, tokenizer, masking, data))
    return found


@torch.no_grad()
def probe(location):
    """Span F1 of a logistic regression on each word's last hidden state, cross-validated in four folds."""
    candidate, (task,) = Candidate.named(location), read_tasks([DATA / "tasks" / TASK])
    items, tokenizer = task.train[:PROBED_ROWS], candidate.tokenizer
    encoder = Encoder(candidate.load(AutoModelForMaskedLM)[0].to(DEVICE), tokenizer.pad_token_id).eval()
    examples = TaskEncoder(tokenizer, candidate.config(), MAX_LENGTH).words([item.texts for item in items])
    batches = [encoder.layout(group) for group in encoder.layout.split(examples, 1024)]
    states = torch.cat([encoder(batch.to(DEVICE)).cpu() for batch in batches])
    numbers = torch.cat([batch.labels for batch in batches])
    states = states[numbers >= 0][numbers[numbers >= 0].argsort()].numpy()
    tags = [tag for item in items for tag in item.labels]
    classifier = make_pipeline(StandardScaler(), LogisticRegression(alpha=33, max_iter=500))
    logits = cross_val_predict(classifier, states, np.array(tags), cv=4, method="decision_function")
    return 100 * judge(task, items, logits).main()


def main():
    rows = ["published", *CHANGES, "run_mlm.py"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", choices=rows, metavar="ROW", help=", ".join(rows).replace("%", "%%"))
    parser.add_argument("--tokens", type=int, default=65_536)
    parser.add_argument("--fine-tune", action="store_true", help=f"three seeds on {TUNED_ROWS} rows")
    options = parser.parse_args()
    root = options.folder / str(options.tokens)
    root.mkdir(parents=True, exist_ok=True)

    columns = ["seconds", "tokens", *(f"{text}, {unit}" for text in HELD_OUT for unit in ("words", "tokens")), "probe"]
    columns += ["fine-tuned"] * options.fine_tune
    print(f"| run | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name in options.rows or rows:
        folder = root / name
        location = MODEL if name == "published" else folder
        run = {"seconds": 0, "tokens": 0} if name == "published" else pretrained(root, name, options.tokens)
        cells = [name, f"{run['seconds']:.0f}", f"{run['tokens']:,}"]
        cells += [f"{loss:.3f}" for loss in kept(folder / "losses.json", losses, root, location)]
        cells.append(f"{kept(folder / 'probe.json', probe, location):.1f}")
        if options.fine_tune:
            cells.append(spread(kept(folder / f"{TASK}.json", task_scores, location, TASK, TUNING_RATE, TUNED_ROWS)))
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
