"""`metrics.jsonl`, and the trackers that get the same numbers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from mlmkit import atomic
from mlmkit.errors import MlmkitError


def read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue  # Cut short by a kill, or still being written.
    return lines


def require_trackers(names: Iterable[str]) -> None:
    """accelerate would drop a missing tracker without a word."""
    for name in set(names) - {tracker.value for tracker in get_available_trackers()}:
        raise MlmkitError(f"report.trackers: {name} is not installed; run `pip install {name}`")


class Metrics:
    """Used by the main rank only."""

    def __init__(self, path: Path, resumed_at: int, accelerator: Accelerator, name: str) -> None:
        self._path, self._accelerator = path, accelerator
        # Steps after the checkpoint are about to be taken again.
        kept = [line for line in read_metrics(path) if resumed_at and line["step"] <= resumed_at]
        atomic.write_text(path, "".join(f"{json.dumps(line)}\n" for line in kept))
        accelerator.init_trackers(name)

    def write(self, step: int, values: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps({'step': step} | values)}\n")
        self._accelerator.log({key: value for key, value in values.items() if not isinstance(value, str)}, step)

    def flush(self) -> None:
        atomic.flush(self._path)
