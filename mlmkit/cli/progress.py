"""A run's progress: a bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress

from mlmkit.cli.console import errors, is_main_process
from mlmkit.training.observer import Observer
from mlmkit.training.state import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def shown_progress() -> Iterator[Observer]:
    if not (errors.is_terminal and is_main_process()):
        yield _Lines()
        return
    columns = rich.progress.BarColumn(None), "{task.description}"
    with rich.progress.Progress(*columns, console=errors, transient=True, refresh_per_second=4) as bar:
        yield _Bar(bar)


class _Lines(Observer):
    def __init__(self) -> None:
        self._tokens, self._said_at = 0, time.monotonic()

    def preparing(self, tokens: int) -> None:
        self._tokens += tokens
        if time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            log.info("%s", _prepared(self._tokens))

    def stepped(self, progress: Progress, steps: int) -> None:
        if not progress.unlogged_targets:
            log.info("step %s/%s  %s", f"{progress.step:,}", f"{steps:,}", _pace(progress, steps))


class _Bar(Observer):
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Starting", total=None)
        self._tokens, self._pace = 0, ""

    def preparing(self, tokens: int) -> None:
        self._tokens += tokens
        self._bar.update(self._task, description=_prepared(self._tokens))

    def stepped(self, progress: Progress, steps: int) -> None:
        if not progress.unlogged_targets:
            self._pace = _pace(progress, steps)
        description = f"{progress.step:,}/{steps:,}  {self._pace}"
        self._bar.update(self._task, total=steps, completed=progress.step, description=description)


def _prepared(tokens: int) -> str:
    return f"Preparing the corpus: {tokens:,} tokens"


def _pace(progress: Progress, steps: int) -> str:
    left = timedelta(seconds=round(progress.seconds / progress.step * (steps - progress.step)))
    return f"loss {progress.loss:.3f}  {progress.tokens / progress.seconds:,.0f} tokens/s  {left} left"
