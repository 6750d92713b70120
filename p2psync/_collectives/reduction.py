"""The weighted means of one member's span, built up as shares arrive in any order. No I/O and no clock."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Collection, Sequence

import torch

from p2psync._collectives.chunks import Chunk, blend
from p2psync._format.manifest import padded
from p2psync._store.served import Gone


class _Mean:
    def __init__(self, chunk: Chunk, values: torch.Tensor, awaited: Collection[bytes]) -> None:
        self.chunk = chunk
        self.values = values
        self.awaited = set(awaited)
        self.weight: float | None = None
        """Of the shares so far. None until this member's own has been added."""
        self.lock = threading.Lock()
        self.final = threading.Event()

    def add(self, values: torch.Tensor, weight: float) -> None:
        self.weight = (self.weight or 0.0) + weight
        if weight:
            blend(self.values, values, weight / self.weight)


class Reduction:
    """Any thread may use it. It writes each mean to this member's own tensors as soon as that is final."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        senders: Collection[bytes],
        weight: float,
        alpha: float,
        allocate: Callable[[int], memoryview],
        on_complete: Callable[[], object],
    ) -> None:
        """`senders` are the other members, of which there must be one. `weight` and `alpha` are this member's."""
        dtypes = [torch.promote_types(chunk.dtype, torch.float32) for chunk in chunks]
        sizes = [padded(chunk.numel * dtype.itemsize) for chunk, dtype in zip(chunks, dtypes, strict=True)]
        memory, starts = allocate(sum(sizes)), itertools.accumulate(sizes, initial=0)
        self._means = [
            _Mean(chunk, torch.frombuffer(memory, dtype=dtype, count=chunk.numel, offset=start), senders)
            for chunk, dtype, start in zip(chunks, dtypes, starts, strict=False)
        ]
        self._weight, self._alpha = weight, alpha
        self._on_complete = on_complete
        self._finished = itertools.count(1)
        self._excluded: set[bytes] = set()
        self._abandoned = False

    def add(self, sender: bytes, index: int, values: torch.Tensor, weight: float) -> None:
        """A share counts once, however often it comes. Raises `Gone` if it can no longer count."""
        mean = self._means[index]
        with mean.lock:
            if self._abandoned or sender in self._excluded:
                raise Gone
            if sender in mean.awaited:
                self._add_own(mean)
                mean.add(values, weight)
                self._strike(mean, sender)

    def exclude(self, sender: bytes) -> int:
        """Go on without the shares that it has yet to send. Returns how many chunks that leaves it out of."""
        self._excluded.add(sender)
        count = 0
        for mean in self._means:
            with mean.lock:
                if sender in mean.awaited and not self._abandoned:
                    self._add_own(mean)
                    self._strike(mean, sender)
                    count += 1
        return count

    def abandon(self) -> None:
        """Once this returns, the member's tensors are neither read nor written."""
        self._abandoned = True
        for mean in self._means:
            with mean.lock:
                pass

    def wait(self, index: int, seconds: float) -> bool:
        """Whether the chunk's mean is final by then. Raises `Gone` if it never will be."""
        final = self._means[index].final.wait(seconds)
        if self._abandoned and not final:
            raise Gone
        return final

    def mean(self, index: int) -> torch.Tensor | None:
        """Once it is final. None if no share had any weight."""
        mean = self._means[index]
        return mean.values if mean.weight else None

    def _add_own(self, mean: _Mean) -> None:
        if mean.weight is None:
            mean.add(mean.chunk.values(), self._weight)

    def _strike(self, mean: _Mean, sender: bytes) -> None:
        mean.awaited.remove(sender)
        if mean.awaited:
            return
        mean.final.set()
        if mean.weight:
            mean.chunk.move_towards(mean.values, self._alpha)
        if next(self._finished) == len(self._means):
            self._on_complete()
