"""The verified bytes of a version, and the ways to get values out of them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from p2psync._errors import ProtocolError
from p2psync._format.manifest import chunks_under
from p2psync._format.slots import BlobSpec, Slot
from p2psync._staging import Stager, Streams
from p2psync._store.selection import Selection
from p2psync._text import printable
from p2psync._torch import Tensor


class Received:
    """A blob is taken from the first of the selections that has it."""

    def __init__(self, parts: Sequence[tuple[Selection, memoryview]], stager: Stager, streams: Streams) -> None:
        self._parts = parts
        self.stager = stager
        self.streams = streams
        self._built: dict[Slot, Any] = {}

    def spec_of(self, blob: int) -> BlobSpec:
        return self._parts[0][0].manifest.blobs[blob]

    def place_of(self, blob: int) -> tuple[memoryview, int]:
        """The bytes in which it lies, and where in them it begins."""
        places = ((data, selection.offsets[blob]) for selection, data in self._parts if blob in selection.offsets)
        return next(places, (memoryview(b""), 0))

    def bytes_of(self, blob: int) -> memoryview:
        return self._read(blob)[1]

    def _read(self, blob: int) -> tuple[BlobSpec, memoryview]:
        data, start = self.place_of(blob)
        return (spec := self.spec_of(blob)), data[start : start + spec.nbytes]

    def value(self, slot: Slot, *, copy: bool = False) -> Any:
        """Build a slot's value, once, on the CPU. It shares these bytes, unless `copy` is set."""
        if slot not in self._built:
            try:
                self._built[slot] = slot.build(self._read, copy=copy)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                raise ProtocolError(f"the peer sent an invalid {slot.kind} ({printable(error)}).") from None
        return self._built[slot]

    def write(
        self,
        targets: Iterable[tuple[Tensor, int]],
        streams: Streams | None = None,
        unchanged: Collection[int] = (),
    ) -> None:
        """Copy blobs into dense tensors, but for the `unchanged` chunks, which go by the manifest's numbers."""
        left = list(targets)
        for selection, data in self._parts:
            offsets = selection.offsets
            placements = [(tensor, offsets[blob]) for tensor, blob in left if blob in offsets]
            if unchanged:
                placements = [piece for whole in placements for piece in _changed(*whole, selection, unchanged)]
            self.stager.scatter(data, placements, streams or self.streams)
            left = [(tensor, blob) for tensor, blob in left if blob not in offsets]


def _changed(
    tensor: Tensor, start: int, selection: Selection, unchanged: Collection[int]
) -> Iterator[tuple[Tensor, int]]:
    """The parts of a tensor that lie in other chunks. One that is not contiguous has no parts."""
    bounds, end = selection.bounds, start + tensor.nbytes
    chunks = chunks_under(bounds, start, end)
    for skipped, group in itertools.groupby(chunks, lambda chunk: selection.remote[chunk] in unchanged):
        if skipped:
            continue
        if not tensor.is_contiguous():
            yield tensor, start
            return
        run = list(group)
        first, last = max(bounds[run[0]], start), min(bounds[run[-1] + 1], end)
        yield tensor.detach().view(-1)[(first - start) // tensor.itemsize : (last - start) // tensor.itemsize], first
