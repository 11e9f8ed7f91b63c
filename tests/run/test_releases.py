"""Runs that an earlier release began. The files under stored/ were written by that release, and never change."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from mlmkit import MlmkitError, load_recipe, train
from mlmkit.cli.arguments import read_recipe
from mlmkit.recipe import bundled_recipes
from mlmkit.run.folder import RunFolder
from mlmkit.vocab import save_tokenizer
from tests.models import tiny_model
from tests.runs import ROOT, TINY, contents, curve, same_weights, stopped


@pytest.fixture
def old_command(tmp_path, monkeypatch):
    """The command line of a run of `fast` that 0.2.0 stopped at step 3 of 8, in a copy of its working directory."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/0.2.0-fast", tmp_path / "stored"))
    return lambda *more: read_recipe([*Path("arguments.txt").read_text().split(), *more])[0]


@pytest.fixture
def change_fast(tmp_path, monkeypatch):
    """Gives the bundled `fast` other values, as a later release might."""

    def change():
        folder = shutil.copytree(bundled_recipes()["fast"].parent, tmp_path / "bundled")
        (folder / "fast.yaml").write_text(
            "model: {type: modernbert, config: {hidden_size: 640, local_attention: 64}}\n"
            "tokenizer: {train: {kind: unigram}}\n"
            "masking: {rate: 0.4, spans: {geometric: 0.5}}\n"
            "optimizer: {lr: 1e-3, schedule: cosine}\n"
            "training: {tokens: 1e9, batch_size: 7}\n"
            "phases: [{}, {data: {max_length: 64}}]\n"
        )
        monkeypatch.setattr("mlmkit.recipe.load.BUNDLED", folder)

    return change


def test_a_run_of_fast_goes_on_with_the_same_command_after_fast_has_changed(old_command, change_fast, said):
    shutil.copytree("run", "unchanged")
    train(old_command("output_dir=unchanged"))
    change_fast()
    said.clear()
    assert train(stopped(old_command(), 5))["step"] == 8
    assert said.text.count("keeps the values") == 1 and "masking.rate 0.3 (now 0.4)" in said.text
    assert same_weights(Path("run"), Path("unchanged"))
    # As 0.2.0 went on, when it was not stopped.
    assert curve(Path("run"), "lr") == pytest.approx([2e-3] * 5 + [1e-3, 5.858e-4, 2.679e-4], rel=1e-3)
    assert curve(Path("run"))[:3] == pytest.approx([3.6780, 3.8548, 3.9897], abs=1e-4)
    assert train(old_command())["precision"] == "fp32" and "already finished" in said.text
    with pytest.raises(MlmkitError, match=r"masking\.rate was 0\.3, and is now 0\.4"):
        train(old_command("masking.rate=0.4"))


def test_an_inherited_value_is_kept_but_a_dropped_override_is_a_difference(prose, tmp_path, change_fast):
    values = {"data": {"train": str(prose), "max_length": 32}, "model.config": TINY, "output_dir": tmp_path / "run"}
    values |= {"tokenizer.train.vocab_size": 500, "training": {"steps": 4, "batch_tokens": 256}}
    stopped(load_recipe("fast", values, ["seed=5"]), 2)
    change_fast()
    with pytest.raises(MlmkitError, match=r"a different run: seed was 5, and is now 0\. "):
        train(load_recipe("fast", values))
    with pytest.raises(MlmkitError, match=r"model\.type was modernbert, and is now roberta"):
        train(load_recipe("roberta-base", values, ["seed=5"]))
    assert train(load_recipe("fast", values, ["seed=5"]))["step"] == 4
    assert load_recipe(tmp_path / "run/recipe.yaml").optimizer.name == "muon"


def test_a_run_keeps_a_length_and_a_batch_that_its_bundled_recipe_no_longer_names(
    prose, small_tokenizer, tmp_path, monkeypatch, said
):
    tiny_model("roberta", small_tokenizer).save_pretrained(tmp_path / "start")
    save_tokenizer(small_tokenizer, tmp_path / "start")
    values = {"model.pretrained": str(tmp_path / "start"), "output_dir": tmp_path / "run"}
    values["data"] = {"train": str(prose), "max_length": 32}
    (tmp_path / "domain-adaptation.yaml").write_text("optimizer: {lr: 5e-4}\ntraining: {steps: 4, batch_size: 50}\n")
    with monkeypatch.context() as patch:
        patch.setattr("mlmkit.recipe.load.BUNDLED", tmp_path)
        stopped(load_recipe("domain-adaptation", values), 2)
    assert train(load_recipe("domain-adaptation", values))["step"] == 4
    stored = load_recipe(tmp_path / "run/recipe.yaml")
    assert (stored.optimizer.lr, stored.training.batch_size, stored.data.join) == (5e-4, 50, False)
    assert said.text.count("keeps the values") == 1


@pytest.mark.parametrize("reads_less", [False, True])
def test_text_that_this_release_reads_differently_goes_on_and_says_so_once(reads_less, old_command, said):
    for path in Path("run").rglob("*.json"):
        if path.name in ("run.json", "state.json"):
            text = path.read_text().replace('"corpus_digest": "', '"corpus_digest": "0')
            path.write_text(text.replace('"documents": ', '"documents": 1') if reads_less else text)
    if not reads_less:  # As after a copy: the times say nothing, and the counts agree.
        os.utime("run/run.json", (0, 0))
    assert train(stopped(old_command(), 5))["step"] == 8
    assert said.text.count("reads the run's text differently from mlmkit 0.2.0") == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_text_that_really_changed_still_stops_it(overwrite, old_command):
    before = contents(Path("run"))
    with Path("text.txt").open("a") as file:
        file.write("\nOne more paragraph.\n")
    with pytest.raises(MlmkitError, match="on other text"):
        train(old_command(), overwrite=overwrite)
    with pytest.raises(MlmkitError, match="on other text"):
        train(old_command("data.train.0.max_tokens=100"))
    assert contents(Path("run")) == before


def test_an_old_checkpoint_can_be_branched_from(old_command):
    train(old_command("training.branch_from=run/checkpoints/step-00000003", "output_dir=branch", "training.steps=5"))
    assert RunFolder(Path("branch")).checkpoints.steps() == [3, 5]


def test_a_run_stored_in_format_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored"))
    results = train("run/recipe.yaml")
    assert results["step"] == 4 and curve(tmp_path / "stored/run") == pytest.approx(
        [3.9266, 4.2034, 4.1058, 4.0063], abs=1e-3
    )


def test_a_key_that_is_newer_than_a_stored_run_must_have_its_default(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored"))
    with pytest.raises(MlmkitError, match=r"model\.init was None, and is now primed"):
        train(load_recipe("run/recipe.yaml", ["model.type=modernbert", "model.init=primed"]))


def test_a_run_goes_on_from_its_own_recipe_after_it_has_moved(prose, tmp_path):
    values = {"data": {"train": str(prose), "max_length": 32}, "model.config": TINY}
    values |= {"tokenizer.train.vocab_size": 500, "training": {"steps": 4, "batch_tokens": 256}}
    earlier = load_recipe("fast", values, [f"output_dir={tmp_path / 'run'}", "model.init=stock"])
    moved = stopped(earlier, 2).output_dir.rename(tmp_path / "moved run")
    with pytest.raises(MlmkitError, match=r"model\.init was stock") as refusal:
        train(load_recipe("fast", values, {"output_dir": str(moved)}))
    _, _, name, *overrides = shlex.split(str(refusal.value).partition("go on with that run: ")[2])
    assert train(load_recipe(name, overrides))["finished"]
    assert curve(moved) and not earlier.output_dir.exists()


def test_a_run_keeps_its_best_step_and_its_text_under_new_word_and_reading_rules(tmp_path, monkeypatch, said):
    """Its lone column is not prose, and its `don't` was three words."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/0.2.0-best", tmp_path / "stored"))
    arguments, best = Path("arguments.txt").read_text().split(), min(Path("run/checkpoints").iterdir())
    results = train(read_recipe(arguments)[0])
    assert (results["step"], results["exported_step"]) == (8, int(best.name.removeprefix("step-")))
    assert same_weights(Path("run"), best) and said.text.count("reads the run's text differently") == 1
    with pytest.raises(MlmkitError, match=r"set data\.column"):
        train(read_recipe([*arguments, "output_dir=new"])[0])


def test_a_stored_recipe_holds_nothing_out_beside_its_validation_set():
    assert load_recipe(ROOT / "tests/stored/0.2.0-best/run/recipe.yaml").data.holdout == 0
