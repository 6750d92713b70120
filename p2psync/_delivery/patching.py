"""Versions kept as patches to the caller's tensors, so that a follower needs no second copy of its model.

A chunk is verified whole, as ever. Then only the words in which it differs from the target are kept, with a fingerprint
of the verified bytes. Before anything is written, the target with its patches must give those fingerprints again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_128_digest as fingerprint

from p2psync._delivery.plan import WritePlan
from p2psync._delivery.targets import Targets
from p2psync._errors import Blame, StateMismatchError, SyncError
from p2psync._format.manifest import digest
from p2psync._staging import Stager, Streams, half_written
from p2psync._store.assembly import Assembly, Base
from p2psync._store.own_tensors import Patch, copied, words
from p2psync._store.selection import Selection
from p2psync._store.store import Store, Windows
from p2psync._threads import Stop, for_each
from p2psync._torch import Tensor

# A prime, so that the sample follows no tensor's rows.
_SAMPLE_STRIDE = 509
# A patch that would take more than this share of its chunk is not worth the slower write.
_LARGEST_PATCH = 0.5
_PLACE_BYTES = 4


class Altered(StateMismatchError):
    """The target no longer holds what the patches were made for. Nothing has been written."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "the target was changed after this version was downloaded as a patch to it, so nothing was written. "
            "The version is being fetched again, whole: wait for it, and apply again.",
            blame=Blame.LOCAL,
        )


class Pending:
    """What one download of a series leaves for the next."""

    def __init__(self) -> None:
        self.layout: object = None
        self.hashes: dict[bytes, bytes] = {}
        """By fingerprint, which takes a fraction of the time to compute."""
        self.chunks: dict[int, Patch | memoryview] = {}
        """Those that have been downloaded, and not yet written. Writing them empties it."""


class PatchAssembly(Assembly):
    """Its store holds only the chunks that are not patches."""

    def __init__(self, selection: Selection, store: Store, targets: Targets, pending: Pending) -> None:
        super().__init__(selection, store)
        self._targets = targets
        self._windows = Windows(selection.bounds)
        self._contents = store.contents()
        self._patches: dict[int, tuple[Patch, bytes]] = {}
        layout = (selection.bounds, selection.offsets, selection.manifest.blobs)
        self._is_first = pending.layout != layout
        # An earlier version may be written at any moment. So a patch here covers all that is to be written for it.
        self._below = {} if self._is_first else pending.chunks
        self._known = pending.hashes
        self._chunks, self._hashes = self._below.copy(), dict[bytes, bytes]()
        pending.layout, pending.chunks, pending.hashes = layout, self._chunks, self._hashes

    def adopt_tensors(
        self, tensors: Sequence[tuple[Tensor, int]], stager: Stager, streams: Streams, stop: Stop
    ) -> None:
        hashes, targets = self.selection.hashes, self._targets
        # Applying the earlier version empties `_below`, at any moment.
        chunks = {c: self._below.get(c) for c in range(len(hashes)) if hashes[c] in self._wanted and targets.has(c)}

        def compare(chunk: int, data: memoryview) -> None:
            below = chunks[chunk]
            if isinstance(below, Patch) or below is None:
                load = functools.partial(targets.load, chunk, below)
            else:
                load = functools.partial(_copy, below)
            if (own_hash := self._known.get(mark := fingerprint(data))) is None:
                data = copied(data)  # the caller may be writing to it, and both hashes must be of the same bytes
                mark, own_hash = fingerprint(data), digest(data)
            self._hashes[mark] = own_hash
            if own_hash != hashes[chunk]:
                self.bases[chunk] = Base(own_hash, load)
            elif (width := targets.width(chunk)) and not isinstance(below, memoryview):
                self._chunks[chunk] = patch = below or Patch(np.empty(0, np.int32), words(memoryview(b""), width))
                self._patches[chunk] = patch, mark
                self._settle(own_hash, data, kept=chunk)
            elif fingerprint(data := copied(data)) == mark:
                self._settle(own_hash, data)

        whole = [(chunk, below) for chunk, below in chunks.items() if isinstance(below, memoryview)]
        for_each(whole, lambda item: compare(*item), stop)
        targets.read_each({c: below for c, below in chunks.items() if not isinstance(below, memoryview)}, compare, stop)

    @property
    def has_places(self) -> bool:
        return self._is_first and super().has_places

    def window(self, chunks: range) -> memoryview:
        if self._is_first:  # little of it is likely to be like the target, so it goes straight to its place
            return super().window(chunks)
        return self._windows.lend(chunks)

    def _keep(self, chunk: int, data: memoryview, *, in_window: bool) -> None:
        if chunk in self._patches:  # the target has it, and so has a twin
            return
        self._hashes[mark := fingerprint(data)] = self.selection.hashes[chunk]
        if not (self._is_first and in_window) and (patch := self._difference(chunk, data)):
            self._chunks[chunk], self._patches[chunk] = patch, (patch, mark)
        else:
            super()._keep(chunk, data, in_window=in_window and self._is_first)

    def _stored(self, chunk: int) -> None:
        super()._stored(chunk)
        self._chunks[chunk] = self._contents[self.selection.bounds[chunk] : self.selection.bounds[chunk + 1]]

    def _difference(self, chunk: int, data: memoryview) -> Patch | None:
        below = self._below.get(chunk)
        if isinstance(below, memoryview) or not (width := self._targets.width(chunk)):
            return None
        new, old = words(data, width), words(self._targets.read(chunk), width)
        most = _LARGEST_PATCH * width / (width + _PLACE_BYTES)
        if np.mean(new[::_SAMPLE_STRIDE] != old[::_SAMPLE_STRIDE]) > 2 * most:
            return None
        changed = new != old
        if below is not None:
            changed[below.places] = True
        places = np.flatnonzero(changed)
        return Patch(places.astype(np.int32), new[places]) if len(places) <= most * len(new) else None

    def finish(self) -> None:
        super().finish()
        self._below, self._known = {}, {}

    @property
    def patched(self) -> set[int]:
        """The chunks that are not in the store, by the manifest's numbers."""
        return {self.selection.remote[chunk] for chunk in self._patches}

    def check(self, plan: WritePlan, stager: Stager, streams: Streams) -> Callable[[], None]:
        """Raises `Altered`, or returns what writes the patches. It reads the targets once, and changes nothing."""
        targets = Targets(self.selection, plan, stager, streams)
        patches = {chunk: patch for chunk, (patch, _) in self._patches.items()}

        def check(chunk: int, data: memoryview) -> None:
            if fingerprint(data) != self._patches[chunk][1]:
                raise Altered

        def write() -> None:
            try:
                targets.write({chunk: patch for chunk, patch in patches.items() if len(patch.places)})
            except SyncError as error:
                raise half_written(error.__cause__ or error) from error
            self._chunks.clear()

        if any(targets.width(chunk) != patch.values.itemsize for chunk, patch in patches.items()):
            raise Altered
        targets.read_each(patches, check, Stop())
        return write


def _copy(data: memoryview, out: memoryview) -> None:
    out[:] = data
