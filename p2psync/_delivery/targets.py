"""The caller's tensors, seen as the chunks of a version."""

from __future__ import annotations

import bisect
import ctypes
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2psync._delivery.plan import WritePlan
from p2psync._format.manifest import padded
from p2psync._format.slots import memory_key
from p2psync._staging import Stager, Streams
from p2psync._store.selection import Selection

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Patch(NamedTuple):
    """New values for some of a chunk's words. Since they are values and not differences, writing twice is harmless."""

    places: NDArray[np.int32]
    """Ascending."""
    values: NDArray[Any]


def words(data: memoryview, width: int) -> NDArray[Any]:
    return np.frombuffer(data, "u1" if width == 1 else f"i{width}")


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _host_memory(tensor: Tensor) -> memoryview | None:
    """Not through `Tensor.numpy`, which would forbid resizing the storage for good."""
    if not (tensor.is_cpu and _is_flat(tensor) and tensor.data_ptr()):
        return None
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


class Targets:
    """Any thread may use it."""

    def __init__(self, selection: Selection, plan: WritePlan, stager: Stager, streams: Streams) -> None:
        self._bounds, self._stager, self._streams = selection.bounds, stager, streams
        # Detached, so that their memory stays valid if the model is moved or converted meanwhile.
        own = {blob: tensor.detach() for tensor, blob in plan.own if blob in selection.offsets}
        self._placed = sorted(((tensor, selection.offsets[blob]) for blob, tensor in own.items()), key=lambda p: p[1])
        self._starts = [start for _, start in self._placed]
        self._patchable = {selection.offsets[blob] for blob in _patchable_blobs(plan) if blob in own}

    def has(self, chunk: int) -> bool:
        """Whether any of the tensors lies in this chunk."""
        return bool(self._within(chunk))

    def width(self, chunk: int) -> int | None:
        """The size of the words in which the chunk can be patched. None if it holds anything but such tensors."""
        (start, end), placed = self._bounds[chunk : chunk + 2], self._within(chunk)
        covered = sum(min(end, at + padded(t.nbytes)) - max(start, at) for t, at in placed if at in self._patchable)
        return min(8, *(tensor.itemsize for tensor, _ in placed)) if covered == end - start else None

    def read(self, chunk: int, patch: Patch | None = None) -> memoryview:
        """What the tensors spell in this chunk, or would with the patch. It may be their own memory."""
        start, end = self._bounds[chunk : chunk + 2]
        if (patch is None or not len(patch.places)) and len(placed := self._within(chunk)) == 1:
            ((tensor, at),) = placed
            if at <= start and end <= at + tensor.nbytes and (memory := _host_memory(tensor)):
                return memory[start - at : end - at]
        self.load(chunk, patch, data := np.empty(end - start, np.uint8).data)
        return data

    def load(self, chunk: int, patch: Patch | None, out: memoryview) -> None:
        self._stager.gather(self._within(chunk), out, self._streams, start=self._bounds[chunk])
        if patch is not None:
            words(out, patch.values.itemsize)[patch.places] = patch.values

    def write(self, chunk: int, patch: Patch) -> None:
        """Every device has finished when this returns."""
        width = patch.values.itemsize
        for tensor, at in self._within(chunk):
            shift = (at - self._bounds[chunk]) // width
            first, last = np.searchsorted(patch.places, (shift, shift + tensor.nbytes // width))
            if first == last:
                continue
            places, values = patch.places[first:last].astype(np.int64) - shift, patch.values[first:last]
            if (memory := _host_memory(tensor)) is not None:
                words(memory, width)[places] = values
            else:
                with self._streams.activate(tensor.device), torch.inference_mode(tensor.is_inference()):
                    flat = tensor.view(-1).view(_WORDS[width])
                    flat[torch.from_numpy(places).to(flat.device)] = torch.from_numpy(values).to(flat.device)
                    flat[0].item()  # which waits for the stream
            torch.autograd.graph.increment_version(tensor)

    def _within(self, chunk: int) -> list[tuple[Tensor, int]]:
        start, end = self._bounds[chunk : chunk + 2]
        first, last = max(0, bisect.bisect_right(self._starts, start) - 1), bisect.bisect_left(self._starts, end)
        return [(tensor, at) for tensor, at in self._placed[first:last] if at + tensor.nbytes > start]


def _patchable_blobs(plan: WritePlan) -> set[int]:
    """Those that go to one contiguous tensor and nowhere else, and share that tensor with no other blob."""
    other_uses = Counter(plan.blobs) - Counter(blob for _, blob in plan.own)
    memories: dict[int, set[object]] = defaultdict(set)
    blobs: dict[object, set[int]] = defaultdict(set)
    for tensor, blob in plan.own:
        memories[blob].add(key := memory_key(tensor))
        blobs[key].add(blob)
    return {
        blob
        for tensor, blob in plan.own
        if _is_flat(tensor) and not other_uses[blob] and len(memories[blob]) == len(blobs[memory_key(tensor)]) == 1
    }
