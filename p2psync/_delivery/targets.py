"""Writing patches into the caller's tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from p2psync._delivery.plan import WritePlan
from p2psync._format.manifest import padded
from p2psync._format.slots import first_ties
from p2psync._staging import Stager, Streams
from p2psync._store.own_tensors import OwnTensors, Patch, words
from p2psync._store.selection import Selection
from p2psync._threads import Stop, for_each
from p2psync._torch import Tensor


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class Targets(OwnTensors):
    """It waits for the caller's streams once more before it writes."""

    def __init__(self, selection: Selection, plan: WritePlan, stager: Stager, streams: Streams) -> None:
        # Detached, so that their memory stays valid if the model is moved or converted meanwhile.
        own = [(tensor.detach(), blob) for tensor, blob in plan.own if blob in selection.offsets]
        super().__init__(selection, own, stager, streams)
        self._patchable = {selection.offsets[blob] for blob in _patchable_blobs(plan) if blob in selection.offsets}

    def width(self, chunk: int) -> int | None:
        """The size of the words in which the chunk can be patched. None if it holds anything but such tensors."""
        (start, end), placed = self._bounds[chunk : chunk + 2], self._within(chunk)
        covered = sum(min(end, at + padded(t.nbytes)) - max(start, at) for t, at in placed if at in self._patchable)
        return min(8, *(tensor.itemsize for tensor, _ in placed)) if covered == end - start else None

    def write(self, patches: Mapping[int, Patch]) -> None:
        """Every device has finished when this returns. After `read_each` it needs no more memory of any kind.

        A device's chunks are patched on the host and copied back, since torch's indexing would allocate on the device.
        """
        self._waited = None
        if self._is_on_host:
            return for_each(list(patches), lambda chunk: self._patch_host(chunk, patches[chunk]), Stop())
        for run in self._runs(sorted(patches)):
            data = self._load_run(run, patches, lambda *_: None, Stop())
            start, end, parts = self._bounds[run.start], self._bounds[run.stop], []
            for tensor, at in self._within(run.start, run.stop):
                first, last = max(start, at), min(end, at + tensor.nbytes)
                part = tensor.view(-1)[(first - at) // tensor.itemsize : (last - at) // tensor.itemsize]
                parts.append((part, first - start))
            self._stager.scatter(data, parts, self._wait())

    def _patch_host(self, chunk: int, patch: Patch) -> None:
        width = patch.values.itemsize
        for tensor, at in self._within(chunk):
            shift = (at - self._bounds[chunk]) // width
            first, last = np.searchsorted(patch.places, (shift, shift + tensor.nbytes // width))
            if first < last:
                memory = self._stager.host_memory(tensor)
                assert memory is not None
                words(memory, width)[patch.places[first:last].astype(np.int64) - shift] = patch.values[first:last]
                self._stager.note_written(tensor)


def _patchable_blobs(plan: WritePlan) -> set[int]:
    """Those that go to one contiguous tensor and nowhere else, and share that tensor with no other blob."""
    blobs, memories = [blob for _, blob in plan.own], first_ties([tensor for tensor, _ in plan.own])
    memory_of, unfit = dict(zip(blobs, memories, strict=True)), set(Counter(plan.blobs) - Counter(blobs))
    for (tensor, blob), memory in zip(plan.own, memories, strict=True):
        if memory != memory_of[blob] or not _is_flat(tensor):
            unfit.add(blob)
        if blob != blobs[memory]:
            unfit |= {blob, blobs[memory]}
    return memory_of.keys() - unfit
