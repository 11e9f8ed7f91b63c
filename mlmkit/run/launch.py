"""A launch from start to end: decide, plan, train, and put the result in place."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlmkit.corpus.readings import reading_once
from mlmkit.errors import MlmkitError
from mlmkit.evaluation.tasks import Task, read_tasks
from mlmkit.recipe import Recipe
from mlmkit.recipe.phases import phase_recipes
from mlmkit.run.decision import Action, Decision, decide, require_same_text
from mlmkit.run.differences import as_resolved
from mlmkit.run.export import damaged_files, restore
from mlmkit.run.folder import RunFolder
from mlmkit.run.inputs import text_of
from mlmkit.run.origin import Origin
from mlmkit.run.phases import Phases
from mlmkit.run.planning import Planner, Ready
from mlmkit.run.replacing import finished_replacement, put_in_place
from mlmkit.run.scores import add_scores, needs_scores
from mlmkit.run.setup import prepare_corpus
from mlmkit.sources import fingerprint
from mlmkit.sources.leniency import leniently
from mlmkit.training.observer import Observer
from mlmkit.training.ranks import Ranks
from mlmkit.training.stopping import StopRequests
from mlmkit.training.trackers import require_trackers
from mlmkit.vocab import load_tokenizer

log = logging.getLogger(__name__)


def launch(recipe: Recipe, overwrite: bool, cpu: bool, observer: Observer) -> dict[str, Any]:
    """Do what `decide` says, on every rank, and return the results."""
    recipe, home = _placed(recipe)
    stop = StopRequests(home.path)
    with Ranks(cpu) as ranks, reading_once(), _naming_paths(), ExitStack() as claim:
        ranks.from_main(lambda: _complete_replacement(home))
        seen = ranks.from_main(home.listing)
        decision = claim.enter_context(_decided(recipe, home, overwrite, ranks))
        tasks, planner = _tasks(recipe, decision, ranks), Planner(recipe, decision, ranks, observer)
        # A finished run that needs nothing may lie in a folder that cannot be written.
        take_folder = cache(lambda: claim.enter_context(home.claimed(seen)))
        if decision.action is Action.NOTHING:
            results = _finished_run(planner, take_folder)
        else:
            ranks.from_main(take_folder)
            results = Phases(planner).run(stop)
        if results["finished"]:
            results = ranks.from_main(lambda: _wrap_up(planner, home, tasks, take_folder))
    stop.obey()
    return results | {"output_dir": str(home.path)}


def dry_run(recipe: Recipe, overwrite: bool, cpu: bool, on_phase: Callable[[Ready], None]) -> tuple[Decision, Origin]:
    """Make every check that `launch` makes, and its plan, without touching `output_dir`.

    `on_phase` sees the set-up of each phase that is still to be trained.
    """
    recipe, home = _placed(recipe)
    with Ranks(cpu) as ranks, reading_once(), _decided(recipe, home, overwrite, ranks) as decision:
        _tasks(recipe, decision, ranks)
        planner = Planner(recipe, decision, ranks, Observer())
        if decision.action is Action.NOTHING:
            return decision, _checked_text(planner)
        ranks.from_main(home.require_writable)
        return decision, planner.plan(on_phase)[0]


def _placed(recipe: Recipe) -> tuple[Recipe, RunFolder]:
    """The recipe with an `output_dir`, and that folder."""
    source = recipe.data.train[0]
    data = source.path or (source.dataset if isinstance(source.dataset, str) else "dataset")
    model = recipe.model.pretrained or recipe.model.type or "model"
    name = re.sub(r"\W+", "-", f"{Path(model).name}-{Path(data).stem}").strip("-")
    path = (recipe.output_dir or Path("runs", name)).expanduser()
    return recipe.model_copy(update={"output_dir": path}), RunFolder(path)


@contextmanager
def _decided(recipe: Recipe, home: RunFolder, overwrite: bool, ranks: Ranks) -> Iterator[Decision]:
    """Make the checks that take no time, and decide. Inside the block, a format 1 run can read what it read then."""
    require_trackers(recipe.report.trackers)
    record = ranks.from_main(home.record)
    with leniently(bool(record and record.origin.given is None)):
        for phase in phase_recipes(recipe):
            fingerprint([*phase.data.train, *phase.data.validation])
        decision = ranks.from_main(lambda: decide(recipe, home, overwrite))
    goes_on = decision.action not in (Action.START, Action.BRANCH)
    with leniently(bool(goes_on and decision.origin and decision.origin.given is None)):
        yield decision


def _complete_replacement(home: RunFolder) -> None:
    """Move into place a replacement whose launch was killed after it had finished."""
    if finished_replacement(home):
        with home.claimed(home.listing()):
            put_in_place(home)


def _tasks(recipe: Recipe, decision: Decision, ranks: Ranks) -> list[Task]:
    """The tasks that this launch will score, read now so that a fault in one is named before the first step."""
    is_due = needs_scores(recipe, decision.record if decision.action is Action.NOTHING else None)
    return ranks.from_main(lambda: read_tasks(recipe.evaluation.tasks)) if is_due else []


def _finished_run(planner: Planner, take_folder: Callable[[], None]) -> dict[str, Any]:
    """The results of a run that has finished, if it is this recipe's in its text too. A damaged model is restored."""
    folder, record = planner.decision.folder, planner.decision.record
    assert record and record.results

    def mend() -> None:
        if names := damaged_files(folder, record):
            take_folder()
            restore(folder, record, names)

    planner.ranks.from_main(mend)
    _checked_text(planner)
    log.info("The run in %s has already finished. To go on with it, raise its length.", folder.path)
    return record.results


def _wrap_up(planner: Planner, home: RunFolder, tasks: list[Task], take_folder: Callable[[], None]) -> dict[str, Any]:
    """What follows the export: a replacement moves into place, and the tasks are scored. Returns the results."""
    put_in_place(home)
    record = home.record()
    assert record
    if tasks or record.wrapping_up:
        take_folder()
        if tasks:
            add_scores(home, planner.recipe, tasks, planner.ranks, planner.observer)
        record = home.update(wrapping_up=False)
    assert record.results
    return record.results


def _checked_text(planner: Planner) -> Origin:
    origin, ranks = planner.decision.origin, planner.ranks
    assert origin
    tokenizer = ranks.from_main(lambda: load_tokenizer(planner.decision.folder.path))
    for index, (recipe, phase) in enumerate(zip(phase_recipes(planner.recipe), origin.phases, strict=True)):
        corpus = prepare_corpus(as_resolved(recipe, phase), tokenizer, ranks, planner.observer)
        ranks.from_main(partial(require_same_text, planner.decision, index, recipe, text_of(corpus), tokenizer))
    return origin


@contextmanager
def _naming_paths() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        raise MlmkitError(f"{error.filename}: {error.strerror}. Put that right, and run the same command") from error
