"""State that a collator keeps in step with its copies in a DataLoader's workers."""

import os
from typing import Any

import numpy as np
import torch

_MAX_WORKERS = 1024


class SharedNumbers:
    """Numbers that a process and its workers, forked or spawned, all see."""

    def __init__(self, count: int) -> None:
        self.values = torch.zeros(count, dtype=torch.float64).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned worker gets the same memory; an ordinary copy is private until it is shared again.
        self.values = state["values"].share_memory_()


class RandomStreams:
    """A generator for each rank, each worker, and each time that worker is started.

    A DataLoader gives its workers fresh copies of the collator every epoch, so a generator kept in the
    collator would replay the first epoch's masks. Workers therefore count their starts in shared memory.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._rank = _rank()  # A spawned worker has no process group to ask.
        self._starts = None if seed is None else SharedNumbers(1 + _MAX_WORKERS)
        self._owner: int | None = None
        self._generator = np.random.default_rng(seed)

    def current(self) -> np.random.Generator:
        if self._seed is None or self._starts is None:
            # Follow torch's seed, which differs by worker and epoch but often not by rank.
            return np.random.default_rng([int(torch.randint(1 << 62, ())), _rank() or self._rank])
        if self._owner != os.getpid():
            worker = torch.utils.data.get_worker_info()
            slot = 0 if worker is None else 1 + worker.id
            self._starts.values[slot] += 1
            stream = (_rank() or self._rank, slot, int(self._starts.values[slot]))
            self._generator = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=stream))
            self._owner = os.getpid()
        return self._generator


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", 0))
