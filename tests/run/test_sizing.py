import json

import pytest

from mlmkit import MlmkitError, load_recipe, train
from mlmkit.recipe.dump import flatten
from mlmkit.run.benchmark import benchmark
from mlmkit.run.sizing import sized_for_this_machine
from mlmkit.training.utilisation import Peak
from tests.runs import MLMKIT, finish, same_weights, start, stopped


@pytest.fixture
def fast(prose, tmp_path):
    def make(name="run", *overrides):
        return load_recipe("fast", {"data.train": str(prose), "output_dir": tmp_path / name}, overrides)

    return make


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_resumed_run_keeps_its_choice_on_another_device_and_says_no_more(fast, monkeypatch, said):
    recipe = stopped(fast("run", "training.duration=3s"), 2)
    assert "model.config.hidden_size=256" in said.text
    said.clear()
    monkeypatch.setattr("mlmkit.run.sizing.peak_flops", lambda *_: Peak(1e15, "measured"))
    assert train(recipe)["finished"] and config_of(recipe.output_dir)["mlp_dropout"] == 0
    assert "Chosen" not in said.text and "keeps the values" not in said.text
    assert sized_for_this_machine(recipe).model.config["mlp_dropout"] > 0
    with pytest.raises(MlmkitError, match="hidden_size was 256, and is now 64"):
        train(fast("run", "training.duration=3s", "model.config.hidden_size=64"))


def test_the_choice_holds_for_a_longer_run_a_branch_and_the_stored_recipe(fast, tmp_path, said):
    first = fast("run", "training.steps=3")
    train(first)
    stored = load_recipe(first.output_dir / "recipe.yaml", {"output_dir": tmp_path / "again"})
    assert flatten(sized_for_this_machine(stored)) == flatten(stored)
    train(stored)
    assert same_weights(first.output_dir, stored.output_dir)
    branch = fast("branch", "training.steps=5", f"training.branch_from={first.output_dir}/checkpoints/step-00000003")
    for recipe in (branch, branch, fast("run", "training.steps=5")):
        assert train(recipe)["step"] == 5 and config_of(recipe.output_dir) == config_of(stored.output_dir)
    assert "keeps the values" not in said.text


def test_the_prepared_corpus_counts_and_not_the_size_of_its_files(fast, prose, tmp_path):
    rows = [json.dumps({"text": text, "other": "x" * 50_000}) for text in prose.read_text().split("\n\n")]
    (tmp_path / "wide.jsonl").write_text("\n".join(rows))
    recipe = fast("run", f"data.train={tmp_path / 'wide.jsonl'}", "training.tokens=8e7")
    guessed, counted = (sized_for_this_machine(recipe, may_prepare=may) for may in (False, True))
    assert counted.model.config["hidden_size"] < guessed.model.config["hidden_size"]
    assert counted.training.keep_best and not guessed.training.keep_best


def test_prepare_and_benchmark_choose_as_the_run_does(fast, prose, tmp_path, said):
    overrides = "training.steps=2", f"data.cache_dir={tmp_path / 'cache'}"
    finish(start(*MLMKIT, "prepare", "fast", f"data.train={prose}", *overrides))
    recipe = fast("run", *overrides)
    train(recipe)
    assert "Training a tokenizer" not in said.text
    record = json.loads((recipe.output_dir / "run.json").read_text())
    assert benchmark(recipe, seconds=0.1)["parameters"] == record["parameters"]


def test_two_ranks_make_one_choice(prose, tmp_path):
    launch = "torchrun", "--standalone", "--nproc-per-node=2", "-m", "mlmkit", "train", "--cpu"
    arguments = "fast", f"data.train={prose}", "training.duration=3s", f"output_dir={tmp_path / 'run'}"
    assert finish(start(*launch, *arguments)).count("Chosen for this length") == 1
    assert config_of(tmp_path / "run")["hidden_size"] == 256
