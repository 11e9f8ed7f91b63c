import json
import re
import shutil
import subprocess
import sys

import pytest
from transformers import pipeline
from typer.testing import CliRunner

from mlmkit import load_recipe, train
from mlmkit.cli import app
from tests.runs import MLMKIT, TINY, finish, metrics, recipe_file, start

OLD_LINE = """--model_type roberta --config_name tok/config.json --tokenizer_name tok --train_file train.txt
    --validation_file valid.txt --output_dir out --overwrite_output_dir --do_train --do_eval --evaluation_strategy steps
    --per_device_train_batch_size 1 --per_device_eval_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 6e-4
    --save_steps 10 --logging_steps 10 --overwrite_cache --max_seq_length 128 --eval_accumulation_steps 10
    --load_best_model_at_end --run_name trial --save_total_limit 10 --warmup_steps 1750 --adam_beta2 0.98
    --adam_epsilon 1e-6 --weight_decay 0.01 --num_train_epochs 1"""


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_the_quickstart_learns_from_context(tmp_path):
    output = finish(start("accelerate", "launch", "mlmkit", "train", f"output_dir={tmp_path}", "training.steps=250"))
    assert "this is the bundled quickstart" in output and f"The model is in {tmp_path}" in output
    assert re.search(r"step 20/250  loss \d.\d+  [\d,]+ tokens/s  [\d:]+ left", output) and "\x1b" not in output
    before, after, unigram = map(
        float, re.search(r"loss: (\S+) before, (\S+) after\n.* about (\S+)\.", output).groups()
    )
    assert after < unigram - 0.5 and after < before
    assert len(re.findall("[✓✗]", output)) == 5


def test_the_old_command_line_trains_a_roberta(tmp_path, monkeypatch, prose, small_tokenizer_folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_tokenizer_folder, "tok")
    (tmp_path / "tok/config.json").write_text(
        json.dumps(TINY | {"model_type": "roberta", "max_position_embeddings": 128})
    )
    (tmp_path / "train.txt").write_text(prose.read_text()[:9000])
    (tmp_path / "valid.txt").write_text(prose.read_text()[-2000:])
    assert "--per_device_eval_batch_size --overwrite_cache" in run("train", *OLD_LINE.split()).stderr
    recipe = load_recipe("out/recipe.yaml")
    assert (recipe.training.batch_size, recipe.optimizer.betas, recipe.optimizer.warmup) == (2, (0.9, 0.98), 1750)
    assert recipe.training.keep_best and recipe.masking.unit == "word"
    assert metrics(tmp_path / "out")[1]["lr"] == pytest.approx(6e-4 * 10 / 1750)
    assert pipeline("fill-mask", "out").model.config.model_type == "roberta"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quickstart", "training.stepz=3"], "did you mean training.steps?"),
        (["missing.yaml"], "missing.yaml: no such recipe file"),
        (["quickstart", "data.train=missing.txt"], "missing.txt"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_exit(arguments, message, tmp_path):
    output = finish(start(*MLMKIT, "train", *arguments, cwd=tmp_path), code=2)
    assert message in output and output.count("\n") == 1 and not list(tmp_path.iterdir())


def test_help_imports_no_heavy_library():
    script = "import sys, mlmkit.cli; assert not {'torch', 'transformers', 'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_dry_run_prints_the_plan_and_writes_nothing(tiny):
    recipe = tiny()
    output = run("train", recipe_file(recipe), "--dry-run").stdout
    assert re.search(r"roberta, [\d,]+ parameters", output) and "12 steps" in output and "A masked sample" in output
    assert not recipe.output_dir.exists()


def test_prepare_leaves_nothing_for_train_to_prepare(tiny, tmp_path):
    recipe = tiny("run", f"data.cache_dir={tmp_path / 'cache'}", "tokenizer.train.vocab_size=400")
    assert "documents" in run("prepare", recipe_file(recipe)).stdout
    prepared = set((tmp_path / "cache").rglob("*"))
    train(recipe)
    assert set((tmp_path / "cache").rglob("*")) == prepared


def test_eval_agrees_with_training_and_says_when_models_do_not_compare(tiny, prose, tmp_path):
    held_out = tmp_path / "held-out.txt"
    held_out.write_text(prose.read_text()[:5000])
    first, other = tiny("first", f"data.validation={held_out}"), tiny("other", "tokenizer.train.vocab_size=400")
    results = train(first)
    train(other)
    options = "--data", held_out
    report = json.loads(
        run("eval", first.output_dir, first.output_dir / "checkpoints/step-00000008", *options, "--json").stdout
    )
    last, earlier = report["models"]
    assert report["comparable"] and earlier["loss"] != last["loss"] == pytest.approx(results["eval_loss"], abs=1e-5)
    assert last["word_accuracy"] == results["eval_word_accuracy"]
    mixed = run("eval", first.output_dir, other.output_dir, *options)
    assert "cannot be compared" in mixed.stderr and f"{last['loss']:.4f}" in mixed.stdout


def test_the_report_overlays_runs_and_escapes_their_text(tiny, tmp_path):
    (tmp_path / "markup.txt").write_text("\n\n".join(f"<b>bold</b> <script>alert({n})</script> <i>" for n in range(99)))
    recipes = tiny("<img src=x>", f"data.train={tmp_path / 'markup.txt'}", "report.samples=3"), tiny("plain")
    for recipe in recipes:
        train(recipe)
    run("report", *(recipe.output_dir for recipe in recipes), "--output", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "&lt;img src=x&gt;" in page and "plain" in page and "alert" in page and page.count("<svg") == 6
    assert not re.search(r"<img|<script|<link|<b>|href=\"[^#]", page)


def test_recipes_are_listed_shown_and_copied(tmp_path):
    assert "span-masking" in run("recipes").stdout
    run("recipes", "copy", "quickstart", tmp_path)
    assert (tmp_path / "quickstart.yaml").read_text() == run("recipes", "show", "quickstart").stdout
    assert "masking" in json.loads(run("recipes", "schema").stdout)["properties"]
