"""Masked sequences, and their two layouts for the device: end to end, or padded to a rectangle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORED = -100


class Example(NamedTuple):
    """One masked sequence."""

    input_ids: NDArray[np.integer]
    targets: NDArray[np.int64]
    """The positions to predict, ascending."""
    labels: NDArray[np.int64]
    word_starts: NDArray[np.bool_]
    """For each target, whether it starts a word."""

    @classmethod
    def without_targets(cls, input_ids: NDArray[np.integer]) -> "Example":
        return cls(input_ids, np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, bool))


class Spans(NamedTuple):
    """Where each sequence lies in a packed row."""

    bounds: Tensor
    """int32 offsets, one more than there are sequences."""
    longest: int


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]
    """Keyword arguments for the transformers model."""
    targets: Tensor
    """Positions in the flattened `input_ids`."""
    labels: Tensor
    """One for each target. Those after the real ones are `IGNORED`."""
    token_spans: Spans | None = None
    target_spans: Spans | None = None

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        def move_spans(spans: Spans | None) -> Spans | None:
            return spans and Spans(move(spans.bounds), spans.longest)

        inputs = {name: move(tensor) for name, tensor in self.inputs.items()}
        spans = move_spans(self.token_spans), move_spans(self.target_spans)
        return Batch(inputs, move(self.targets), move(self.labels), *spans)


@dataclass(frozen=True)
class Layout:
    packed: bool
    pad_id: int
    first_position: int = 0
    multiple: int = 1
    """Packed sizes are rounded up to this, which suits matrix kernels and lets the allocator reuse blocks."""
    pinned: bool = False
    always_mask: bool = True
    """Give an attention mask even to a batch that has no padding."""

    def __call__(self, examples: Sequence[Example]) -> Batch:
        return self._pack(examples) if self.packed else self._pad(examples)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """Divide examples into micro-batches of at most `budget` positions, or of one example."""
        # Neighbours of one shape need little padding, and share one call in CPU attention.
        ordered = sorted(examples, key=lambda e: (len(e.input_ids), len(e.targets)), reverse=True)
        groups: list[list[Example]] = []
        used = width = 0
        for example in ordered:
            length = len(example.input_ids)
            cost = length if self.packed else width
            wasteful = not self.packed and 4 * length < 3 * width and 8 * used >= budget
            if not groups or used + cost > budget or wasteful:
                groups.append([])
                used, width, cost = 0, length, length
            groups[-1].append(example)
            used += cost
        return groups

    def _pack(self, examples: Sequence[Example]) -> Batch:
        lengths = np.array([len(example.input_ids) for example in examples])
        counts = np.array([len(example.targets) for example in examples])
        offsets = np.cumsum(lengths) - lengths
        input_ids = np.concatenate([example.input_ids for example in examples])
        positions = np.arange(len(input_ids)) - np.repeat(offsets, lengths)
        if spare := -len(input_ids) % self.multiple:
            # The filler is a sequence of its own, so that nothing real attends to it.
            input_ids = np.pad(input_ids, (0, spare), constant_values=self.pad_id)
            positions, lengths, counts = (
                np.pad(positions, (0, spare)),
                np.r_[lengths, spare],
                np.r_[counts, 0],
            )
        targets, labels = self._targets(examples, offsets, len(input_ids))
        counts[-1] += len(targets) - counts.sum()
        inputs = {"input_ids": input_ids[None], "position_ids": positions[None] + self.first_position}
        tensors = {name: self._tensor(array) for name, array in inputs.items()}
        return Batch(tensors, targets, labels, self._spans(lengths), self._spans(counts))

    def _pad(self, examples: Sequence[Example]) -> Batch:
        lengths = np.array([len(example.input_ids) for example in examples])
        real = np.arange(lengths.max()) < lengths[:, None]
        input_ids = np.full(real.shape, self.pad_id)
        input_ids[real] = np.concatenate([example.input_ids for example in examples])
        inputs = {"input_ids": self._tensor(input_ids)}
        if self.always_mask or not real.all():
            inputs["attention_mask"] = self._tensor(real.astype(np.int64))
        return Batch(inputs, *self._targets(examples, np.arange(len(examples)) * lengths.max(), real.size))

    def _targets(self, examples: Sequence[Example], offsets: NDArray, size: int) -> tuple[Tensor, Tensor]:
        targets = np.concatenate([e.targets + offset for e, offset in zip(examples, offsets, strict=True)])
        labels = np.concatenate([example.labels for example in examples])
        # Never empty: every weight must get a gradient, or the other ranks wait for it for ever.
        spare = -len(targets) % self.multiple if len(targets) else self.multiple
        return (
            self._tensor(np.pad(targets, (0, spare), constant_values=size - 1)),
            self._tensor(np.pad(labels, (0, spare), constant_values=IGNORED)),
        )

    def _spans(self, lengths: NDArray) -> Spans:
        # torch.compile specialises on a size of 1, and the kernel only needs an upper bound.
        return Spans(self._tensor(np.r_[0, np.cumsum(lengths)].astype(np.int32)), max(2, int(lengths.max())))

    def _tensor(self, array: NDArray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.pinned else tensor
