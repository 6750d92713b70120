"""Gather and scatter: sends each tensor down the fastest path that can move it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from p2psync._staging import _native, torch_copy
from p2psync._staging.pool import Pool
from p2psync._staging.streams import Streams

Placement = tuple[torch.Tensor, int]


class Stager:
    """Moves tensors to and from host buffers, which it also provides. Thread-safe."""

    def __init__(self, *, pinned_limit: int | None = None) -> None:
        self._pool = Pool()
        self.pinned_bytes = 0

    def allocate(self, size: int, *, pin_for: torch.device | None = None) -> memoryview:
        return self._pool.lend(size)

    def gather(
        self, placements: Sequence[Placement], buffer: Any, streams: Streams, *, start: int = 0
    ) -> None:
        window = memoryview(buffer).cast("B")
        table, others = _describe(placements)
        _native.copy(True, window, start, table, os.cpu_count() or 1)
        for tensor, offset in others:
            with streams.activate(tensor.device):
                torch_copy.gather(tensor, offset - start, window)

    def scatter(self, buffer: Any, placements: Sequence[Placement], streams: Streams) -> None:
        window = memoryview(buffer).cast("B")
        table, others = _describe(placements)
        torch.autograd.graph.increment_version([tensor for tensor, _ in placements])
        _native.copy(False, window, 0, table, os.cpu_count() or 1)
        for tensor, offset in others:
            with streams.activate(tensor.device):
                torch_copy.scatter(tensor, offset, window)

    def trim(self, idle_s: float = 0) -> None:
        self._pool.trim(idle_s)

    def close(self) -> None:
        self._pool.close()


def _describe(placements: Sequence[Placement]) -> tuple[list[int], list[Placement]]:
    table: list[int] = []
    others = []
    for tensor, offset in placements:
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            others.append((tensor, offset))
        elif tensor.is_contiguous():
            table += (tensor.data_ptr(), offset, tensor.nbytes, 0)
        else:
            table += (
                tensor.data_ptr(),
                offset,
                tensor.itemsize,
                tensor.dim(),
                *tensor.shape,
                *tensor.stride(),
            )
    return table, others
