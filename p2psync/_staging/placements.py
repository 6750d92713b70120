"""What a stager is given, and what it hands out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from p2psync import _limits, _native
from p2psync._errors import SyncError
from p2psync._staging.streams import Streams
from p2psync._torch import Device, Tensor

# More threads than this only compete for memory bandwidth.
MAX_THREADS = 16

Placement = tuple[Tensor, int]


class Placements(Sequence[Placement]):
    """Kept as two lists. A pair for each tensor would set off garbage collections, which stall training."""

    def __init__(self, tensors: list[Tensor], offsets: list[int]) -> None:
        self.tensors = tensors
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[Placement]:
        return zip(self.tensors, self.offsets, strict=True)

    def __getitem__(self, index: Any) -> Any:
        pair = self.tensors[index], self.offsets[index]
        return Placements(*pair) if isinstance(index, slice) else pair


class Gpu(NamedTuple):
    runtime: _native._Runtime
    handle: _native._Device
    has_kernel: bool


class Pin:
    """Keeps memory pinned, and mapped."""

    def __init__(self, handle: _native._Pin, memory: memoryview) -> None:
        self._held: list[object] = [memory[:], handle]  # a list lets go of its last item first

    def release(self) -> None:
        """Call it before the pages are dropped or unmapped, and not during a copy."""
        self._held.clear()


@dataclass(frozen=True)
class Waited:
    """Streams that have been waited for. Copies that are given this wait for nothing that was queued since.

    Only torch's copies still do, since they run on those streams.
    """

    streams: Streams
    gpus: Mapping[Device, Gpu | None]


def half_written(error: BaseException) -> SyncError:
    return SyncError(
        f"a device failed while the state was being written ({error}). The target's contents are "
        "undefined: load it again before using it, in a new process if the device stays unusable."
    )


@functools.cache
def thread_count() -> int:
    # Not torch's thread count, which torchrun sets to 1: training is waiting for this copy.
    return min(_limits.cpu_count(), MAX_THREADS)
