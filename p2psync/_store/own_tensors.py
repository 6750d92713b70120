"""The caller's tensors, read as the chunks of a version."""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2psync._staging import Stager, Streams, Waited
from p2psync._store.selection import Selection
from p2psync._threads import Stop, for_each
from p2psync._torch import Tensor

# A device's tensors cross the bus this much at a time, which is all the host memory that it takes.
_BATCH_BYTES = 32 << 20


class Patch(NamedTuple):
    """New values for some of a chunk's words. Since they are values and not differences, writing twice is harmless."""

    places: NDArray[np.int32]
    """Ascending."""
    values: NDArray[Any]

    def apply(self, data: memoryview) -> None:
        words(data, self.values.itemsize)[self.places] = self.values


def words(data: memoryview, width: int) -> NDArray[Any]:
    return np.frombuffer(data, "u1" if width == 1 else f"i{width}")


def copied(data: memoryview) -> memoryview:
    return words(data, 1).copy().data


class OwnTensors:
    """It waits for the caller's streams before its first read only. Threads may `read` and `load` at once."""

    def __init__(
        self, selection: Selection, tensors: Sequence[tuple[Tensor, int]], stager: Stager, streams: Streams
    ) -> None:
        """Each tensor comes with its blob's number."""
        self._bounds, self._stager, self._streams = selection.bounds, stager, streams
        own = {selection.offsets[blob]: tensor for tensor, blob in tensors if blob in selection.offsets}
        self._starts = sorted(own)
        self._placed = [(own[start], start) for start in self._starts]
        self._devices = {tensor.device for tensor in own.values()}
        self._is_on_host = all(tensor.is_cpu for tensor in own.values())
        self._lock = threading.Lock()
        self._waited: Waited | None = None

    def has(self, chunk: int) -> bool:
        """Whether any of the tensors lies in this chunk."""
        return bool(self._within(chunk))

    def read(self, chunk: int, patch: Patch | None = None) -> memoryview:
        """What the tensors spell in this chunk, or would with the patch. It may be their own memory."""
        start, end = self._bounds[chunk : chunk + 2]
        if (patch is None or not len(patch.places)) and len(placed := self._within(chunk)) == 1:
            ((tensor, at),) = placed
            if at <= start and end <= at + tensor.nbytes and (memory := self._stager.host_memory(tensor)):
                return memory[start - at : end - at]
        self.load(chunk, patch, data := np.empty(end - start, np.uint8).data)
        return data

    def load(self, chunk: int, patch: Patch | None, out: memoryview) -> None:
        self._gather(range(chunk, chunk + 1), out)
        if patch is not None:
            patch.apply(out)

    def read_each(
        self, patches: Mapping[int, Patch | None], visit: Callable[[int, memoryview], None], stop: Stop
    ) -> None:
        """Call `visit`, on several threads, with each chunk and what `read` gives. The bytes are only lent."""
        if self._is_on_host:
            return for_each(list(patches), lambda chunk: visit(chunk, self.read(chunk, patches[chunk])), stop)
        for run in self._runs(sorted(patches)):
            self._load_run(run, patches, visit, stop)

    def free_batch(self) -> None:
        """Give back the host memory that `read_each` took for a device's tensors."""
        vars(self).pop("_batch", None)

    @functools.cached_property
    def _batch(self) -> memoryview:
        gpu = next((device for device in self._devices if device.type == "cuda"), None)
        return self._stager.allocate(min(_BATCH_BYTES, self._bounds[-1]), pin_for=gpu)

    def _runs(self, chunks: Sequence[int]) -> Iterator[range]:
        """Ascending chunks, as runs without gaps that each fit a batch."""
        run = range(0)
        for chunk in chunks:
            if run and (chunk > run.stop or self._bounds[chunk + 1] - self._bounds[run.start] > len(self._batch)):
                yield run
                run = range(0)
            run = range(run.start if run else chunk, chunk + 1)
        if run:
            yield run

    def _load_run(
        self, run: range, patches: Mapping[int, Patch | None], visit: Callable[[int, memoryview], None], stop: Stop
    ) -> memoryview:
        bounds, start = self._bounds, self._bounds[run.start]
        self._gather(run, data := self._batch[: bounds[run.stop] - start])

        def finish(chunk: int) -> None:
            part = data[bounds[chunk] - start : bounds[chunk + 1] - start]
            if (patch := patches[chunk]) is not None:
                patch.apply(part)
            visit(chunk, part)

        for_each(run, finish, stop)
        return data

    def _gather(self, run: range, out: memoryview) -> None:
        self._stager.gather(self._within(run.start, run.stop), out, self._wait(), start=self._bounds[run.start])

    def _wait(self) -> Waited:
        with self._lock:
            self._waited = self._waited or self._stager.wait_once(self._devices, self._streams)
            return self._waited

    def _within(self, chunk: int, stop: int | None = None) -> list[tuple[Tensor, int]]:
        start, end = self._bounds[chunk], self._bounds[stop or chunk + 1]
        first, last = max(0, bisect.bisect_right(self._starts, start) - 1), bisect.bisect_left(self._starts, end)
        if first < last and self._starts[first] + self._placed[first][0].nbytes <= start:
            first += 1
        return self._placed[first:last]
