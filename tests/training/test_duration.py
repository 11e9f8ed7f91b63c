"""On a simulated clock, which only updates move."""

import time

import pytest

from mlmkit import load_recipe, train
from mlmkit.training.update import Updater
from tests.runs import At, curve, stop_at


class Clock:
    step_seconds, token_seconds = 0.5, 0.01


@pytest.fixture
def clock(monkeypatch):
    clock, update = Clock(), Updater.__call__
    clock.now = clock.start = time.monotonic()

    def timed(self, step, *arguments):
        clock.now += clock.step_seconds + clock.token_seconds * step.tokens
        return update(self, step, *arguments)

    monkeypatch.setattr(Updater, "__call__", timed)
    for module in ("pace", "duration", "loop"):
        fake = type("time", (), dict.fromkeys(("perf_counter", "monotonic"), staticmethod(lambda: clock.now)))
        monkeypatch.setattr(f"mlmkit.training.{module}.time", fake)
    return clock


def timed_recipe(tiny, *changes):
    return tiny("run", "training={duration: 2m, eval_every: 0, save_every: 0, log_every: 1000}", *changes)


@pytest.mark.parametrize("change", ["seed=0", "training.batch_ramp=0.5"])
@pytest.mark.parametrize("slowdown", [0.6, 1, 1.7])
def test_a_duration_is_met_though_the_machine_changes_pace(slowdown, change, tiny, clock):
    recipe = timed_recipe(tiny, change)
    results = train(recipe, observer=At(8, lambda: setattr(clock, "token_seconds", 0.01 * slowdown)))
    assert results["seconds"] == pytest.approx(120, rel=0.05)
    assert load_recipe(recipe.output_dir / "recipe.yaml").training.steps == results["step"]
    assert curve(recipe.output_dir, "lr")[-1] < 0.1 * recipe.optimizer.lr
    assert train(recipe) == results


def test_a_duration_is_met_across_a_resume_on_faster_hardware(tiny, clock):
    recipe = timed_recipe(tiny)
    train(recipe, observer=stop_at(10, recipe))
    clock.token_seconds /= 2
    assert train(recipe)["seconds"] == pytest.approx(120, rel=0.05)


def test_a_batch_that_would_take_minutes_is_planned_in_under_one(tiny, clock, caplog):
    recipe, planned_by = timed_recipe(tiny, "training.batch_size=1000"), []
    with caplog.at_level("INFO"):
        results = train(recipe, observer=At(1, lambda: planned_by.append(clock.now)))
    assert (
        planned_by[0] - clock.start < 60 and "Timing a few updates" in caplog.text and "so updates have" in caplog.text
    )
    assert results["seconds"] == pytest.approx(120, rel=0.05) and results["step"] >= 15


def test_a_default_batch_leaves_room_for_a_hundred_updates_with_no_warning(tiny, clock, caplog):
    recipe = timed_recipe(tiny, "training.batch_size=null", "training.duration=5m")
    results = train(recipe)
    assert 95 <= results["step"] <= 125 and "so updates have" not in caplog.text
    assert results["seconds"] == pytest.approx(300, rel=0.05)
