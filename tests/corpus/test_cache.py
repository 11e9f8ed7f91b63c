import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mlmkit.corpus import cache_folder, tokenizing
from mlmkit.errors import MlmkitError
from mlmkit.recipe.schema import Data
from mlmkit.sources import reader

# Reports each batch, and stops inside the third, holding that shard's lock, until it gets a line.
WORKER = """
import sys
from transformers import AutoTokenizer
from mlmkit.corpus import prepare, tokenizing
from mlmkit.recipe.schema import Data

tokenizing.BATCH, batches = 3000, []

def on_progress(tokens):
    batches.append(tokens)
    if len(batches) == 3:
        print("holding", flush=True)
        input()

data = Data(train=sys.argv[1], cache_dir=sys.argv[2])
corpus = prepare(data, AutoTokenizer.from_pretrained(sys.argv[3]), "word", on_progress)
print(sum(batches), corpus.digest)
"""


@pytest.fixture
def text(save, prose):
    return save("a.txt", prose(400))


@pytest.fixture
def reference(build, text, tmp_path, small_shards):
    """The batches and the digest of an undisturbed run."""
    batches = []
    return batches, build(text, cache_dir=tmp_path / "other", on_progress=batches.append).digest


@pytest.fixture
def worker(text, bert, tmp_path):
    bert.save_pretrained(tmp_path / "tokenizer")
    command = [sys.executable, "-c", WORKER, text, tmp_path / "cache", tmp_path / "tokenizer"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "holding\n"
            yield process
        finally:
            process.kill()


def test_two_processes_share_the_work(build, text, reference, worker):
    batches, digest = reference
    mine = []

    def on_progress(tokens):
        mine.append(tokens)
        if len(mine) == 2:
            print(file=worker.stdin, flush=True)

    assert build(text, on_progress=on_progress).digest == digest
    tokens, theirs = worker.stdout.readline().split()
    assert theirs == digest
    assert mine[:2] == batches[3:5]
    assert int(tokens) + sum(mine) == sum(batches)


def test_a_killed_process_loses_only_its_shard(build, text, reference, worker, tmp_path):
    batches, digest = reference
    mine = []

    def on_progress(tokens):
        mine.append(tokens)
        worker.kill()

    assert build(text, on_progress=on_progress).digest == digest
    assert worker.wait() == -signal.SIGKILL
    assert mine == [*batches[3:], batches[2]]
    assert not list((tmp_path / "cache").rglob(".partial-*"))


def test_finished_work_is_not_repeated_and_stale_work_is_not_used(build, text, hub_tokenizer):
    def tokenises(**settings):
        batches = []
        build(text, on_progress=batches.append, **settings)
        return bool(batches)

    assert tokenises()
    assert not tokenises()
    assert not tokenises(max_length=32, holdout=0.2)
    assert tokenises(unit="token")
    assert tokenises(document="file")
    assert tokenises(tokenizer=hub_tokenizer("bert-base-chinese"))
    Path(text).write_text("Something else")
    assert tokenises()


def test_the_digest_is_of_content_and_mixing(build, save, text, tmp_path, monkeypatch):
    def mixture(*weights):
        return build([{"path": path, "weight": w} for path, w in zip((text, moved), weights, strict=True)]).digest

    digest, moved = build(text).digest, shutil.copy(text, tmp_path / "moved.txt")
    monkeypatch.setattr(tokenizing, "BATCH", 3000)
    assert build(moved, cache_dir=tmp_path / "other").digest == digest
    changed = save("b.txt", [Path(text).read_text("utf-8").replace("cat", "dog", 1)])
    others = [build(changed), build(text, unit="token"), build(text, max_length=32), build(text, holdout=0)]
    assert digest not in {corpus.digest for corpus in others}
    assert mixture(1, 3) == mixture(0.1, 0.3) != mixture(3, 1)


def test_a_finished_part_is_not_read_again(build, save, prose, tmp_path, monkeypatch):
    for number in range(3):
        save(f"{number}.txt", prose(30, seed=number))
    files = str(tmp_path / "*.txt")
    digest = build(files, cache_dir=tmp_path / "other").digest
    monkeypatch.setattr(reader, "PART_BYTES", 1)
    build(files)
    shutil.rmtree(next((tmp_path / "cache").glob("corpora/shards/*/00001")))
    read, original = [], reader.Part.read
    monkeypatch.setattr(reader.Part, "read", lambda part: read.extend(part.files) or original(part))
    assert build(files).digest == digest
    assert read == [tmp_path / "1.txt"]


def test_a_file_that_changes_meanwhile_is_refused(build, text):
    with pytest.raises(MlmkitError, match="changed while it was read"):
        build(text, on_progress=lambda tokens: Path(text).write_text("Something else"))


def test_a_failed_write_is_named_and_the_work_goes_on(build, text, reference):
    batches, digest = reference
    limits, done = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill_the_disk(tokens):
        done.append(tokens)
        if len(done) == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    try:
        with pytest.raises(MlmkitError, match=f"{os.strerror(errno.EFBIG)}; make room there or set data"):
            build(text, on_progress=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert build(text, on_progress=done.append).digest == digest
    assert done[3:] == batches[2:]


def test_a_damaged_shard_is_named_and_can_be_rebuilt(build, text, contents, tmp_path):
    expected = contents(build(text).train)
    [ids] = (tmp_path / "cache").rglob("ids.bin")
    os.truncate(ids, 100)
    with pytest.raises(MlmkitError, match=f"cut short.*delete {ids.parent.parent} "):
        contents(build(text).train)
    shutil.rmtree(ids.parent.parent)
    assert contents(build(text).train) == expected


def test_reading_holds_no_file_open(build, text, contents, small_shards):
    train = build(text).train
    before = len(list(Path("/dev/fd").iterdir()))
    contents(train)
    assert len(list(Path("/dev/fd").iterdir())) == before


def test_a_token_takes_little_over_two_bytes(build, save, prose, tmp_path):
    corpus = build(save("a.txt", prose(100, longest=300)), holdout=0)
    size = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.bin") if path.name != "counts.bin")
    assert 2.125 < size / corpus.summary.tokens < 2.2


def test_the_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("MLMKIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = cache_folder(Data(train="unused"))
    assert folder == tmp_path / "mlmkit"
    assert folder.stat().st_mode & 0o777 == 0o700
