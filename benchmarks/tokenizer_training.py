"""`mlmkit tokenizer train` beside a script that calls the tokenizers library with the same pipeline.

python benchmarks/tokenizer_training.py books/

Both are timed as whole processes, from start to saved tokenizer, and the best of the repeats counts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlmkit.vocab.pipeline import standard_pipeline

DIRECT = """
import json, sys
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

kind, size, pipeline, output, *files = sys.argv[1:]
model, trainer, options = {
    "wordpiece": (models.WordPiece, trainers.WordPieceTrainer, {}),
    "byte-bpe": (models.BPE, trainers.BpeTrainer, {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}),
    "unigram": (models.Unigram, trainers.UnigramTrainer, {"unk_token": "<unk>"}),
}[kind]
tokenizer = Tokenizer.from_str(json.dumps(json.loads(Tokenizer(model()).to_str()) | json.loads(pipeline)))
options |= {"vocab_size": int(size), "special_tokens": ["<unk>"], "show_progress": False}
tokenizer.train(files, trainer(**options))
tokenizer.save(output)
"""


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .txt files")
    parser.add_argument("--vocab-size", type=int, default=16000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--copies", type=int, default=1, help="take each file this many times")
    arguments = parser.parse_args()
    files, size = sorted(arguments.folder.glob("*.txt")) * arguments.copies, arguments.vocab_size

    print(f"{sum(file.stat().st_size for file in files) / 1e6:.1f} MB of text, {size} entries.\n")
    print("| kind | mlmkit (s) | tokenizers (s) | ratio |\n| --- | --- | --- | --- |")
    for kind in ("wordpiece", "byte-bpe", "unigram"):
        command = ["-m", "mlmkit", "tokenizer", "train", *files, "--kind", kind, "--vocab-size", size]
        script = ["-c", DIRECT, kind, size, json.dumps(standard_pipeline(kind))]
        ours, theirs = [], []
        for _ in range(arguments.repeats):
            with tempfile.TemporaryDirectory() as scratch:
                ours.append(seconds(*command, "--output", Path(scratch, "ours")))
                theirs.append(seconds(*script, Path(scratch, "theirs.json"), *files))
        print(f"| {kind} | {min(ours):.2f} | {min(theirs):.2f} | {min(ours) / min(theirs):.2f} |", flush=True)


if __name__ == "__main__":
    main()
