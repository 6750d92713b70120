"""The weighted means of one member's span, built up as shares arrive."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from p2psync._collectives.averaging.chunks import Chunk, blend
from p2psync._format.manifest import padded

Weighted = tuple[torch.Tensor, float]


class WeightedMean:
    """An `Accumulator`. It moves this member's own chunk to the mean as soon as that is final."""

    def __init__(self, chunk: Chunk, values: torch.Tensor, own_weight: float, alpha: float) -> None:
        self._chunk, self._values = chunk, values
        self._own_weight: float | None = own_weight  # None once this member's share has been added
        self._weight, self._alpha = 0.0, alpha
        self._has_others = self.is_averaged = False
        """Whether it is final, and another member's values count in it."""

    @property
    def result(self) -> torch.Tensor | None:
        """Once it is final. None if no share had any weight."""
        return self._values if self._weight else None

    def add(self, sender: object, share: Weighted) -> None:
        self._add_own()
        self._add(*share)
        self._has_others |= share[1] > 0

    def finish(self) -> None:
        self._add_own()
        if self._weight:
            self._chunk.move_towards(self._values, self._alpha)
        self.is_averaged = self._has_others

    def _add_own(self) -> None:
        if self._own_weight is not None:
            self._add(self._chunk.values(), self._own_weight)
            self._own_weight = None

    def _add(self, values: torch.Tensor, weight: float) -> None:
        self._weight += weight
        if weight:
            blend(self._values, values, weight / self._weight)


def means_of(
    chunks: Sequence[Chunk], weight: float, alpha: float, allocate: Callable[[int], memoryview]
) -> list[WeightedMean]:
    """In one buffer, and in at least float32. `weight` and `alpha` are this member's."""
    dtypes = [torch.promote_types(chunk.dtype, torch.float32) for chunk in chunks]
    sizes = [padded(chunk.numel * dtype.itemsize) for chunk, dtype in zip(chunks, dtypes, strict=True)]
    memory, starts = allocate(sum(sizes)), itertools.accumulate(sizes, initial=0)
    return [
        WeightedMean(chunk, torch.frombuffer(memory, dtype=dtype, count=chunk.numel, offset=start), weight, alpha)
        for chunk, dtype, start in zip(chunks, dtypes, starts, strict=False)
    ]
