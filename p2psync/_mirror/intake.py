"""Fetching a state straight into staged files."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from p2psync._checkpoints.contents import invalid
from p2psync._checkpoints.formats import pieces
from p2psync._checkpoints.formats.tensors import pieces_of
from p2psync._delivery.plan import WritePlan
from p2psync._errors import Gone
from p2psync._format.manifest import digest
from p2psync._mirror.layout import Layout
from p2psync._mirror.stream import SMALL_BYTES
from p2psync._mirror.work import Work
from p2psync._store.files.extents import Extent, Extents
from p2psync._store.files.hash_cache import HashCache
from p2psync._store.files.held import HeldFile
from p2psync._store.files.root import Root
from p2psync._store.files.store import FileStore, StagedFile
from p2psync._store.selection import Selection
from p2psync._store.store import Cache, Store
from p2psync._threads import Stop
from p2psync._torch import Device


class Intake(abc.ABC):
    """A fetch's `Destination` and its `Cache`. The chunks land in the files, so there is nothing left to commit."""

    def __init__(self, work: Work, hashes: HashCache, cache: Cache | None) -> None:
        """`cache` gets a copy of every chunk, and lends those that it has."""
        self._work, self._hashes, self._cache = work, hashes, cache

    @abc.abstractmethod
    def plan(self, skeleton: Any) -> WritePlan: ...

    @abc.abstractmethod
    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]: ...

    def _lender(self, selection: Selection, earlier: Extents[Any], stop: Stop) -> FileStore:
        (old := FileStore(selection, earlier)).survey(self._hashes, stop)
        return old

    def _stores(
        self, name: str, selection: Selection, extents: Extents[Any], old: FileStore, stop: Stop
    ) -> tuple[Store, list[Store]]:
        store, lenders = FileStore(selection, extents), list[Store]([old] * any(old.held))
        if self._cache is None:
            return store, lenders
        store.mirror, cached = self._cache.open(name, selection, None, stop)
        return store, [_Lent(store.mirror), *cached, *lenders]

    def _spare(self, name: str, spans: Sequence[range]) -> list[Extent[StagedFile]]:
        """A chunk can be checked again or passed on only if all of it is kept. So what no file takes goes here."""
        if not spans:
            return []
        *offsets, size = itertools.accumulate(map(len, spans), initial=0)
        self._work.spare.mkdir(exist_ok=True)
        path = digest(name.encode(errors="replace"))[:8].hex()
        spare = StagedFile(Root(self._work.spare), path, size, is_new=not (self._work.spare / path).exists())
        spare.reserve(hold=True, sparse=True)
        return [Extent(span.start, len(span), spare, offset) for span, offset in zip(spans, offsets, strict=True)]

    def done_reading(self, stores: list[Store]) -> None:
        cached = [store for store in stores if not isinstance(store, FileStore | _Lent)]
        stores.clear()
        if self._cache is not None:
            self._cache.done_reading(cached)

    def close(self, name: str, store: Store, *, delivered: bool) -> None:
        mirror: Store | None = store
        if isinstance(store, FileStore):
            mirror, store.mirror = store.mirror, None
        if self._cache is not None and mirror is not None:
            self._cache.close(name, mirror, delivered=delivered)

    def discard(self, store: Store, *, keeping: Sequence[Store]) -> None:
        return

    def clear(self) -> None:
        return


class _Lent:
    """The cache's own file of this version, which stays open as the mirror."""

    def __init__(self, store: Store) -> None:
        self.bounds, self.hashes, self.stale, self.durable = store.bounds, store.hashes, store.stale, store.durable
        self.held = store.held.copy()
        self.window, self.keep, self.read, self.contents = store.window, store.keep, store.read, store.contents


class BytesIntake(Intake):
    """For files that are written as they are. Both mappings go by the sender's paths."""

    def __init__(
        self,
        layout: Layout,
        files: Mapping[str, StagedFile],
        earlier: Mapping[str, HeldFile],
        work: Work,
        hashes: HashCache,
        cache: Cache | None,
    ) -> None:
        super().__init__(work, hashes, cache)
        self._layout, self._files, self._earlier = layout, files, earlier
        self.units = [unit for unit in layout.stream.units if any(path in files for path in unit.paths)]
        self.hashes: Sequence[bytes] = ()
        """Of all the stream's chunks, once it is fetched."""

    def plan(self, skeleton: Any) -> WritePlan:
        blobs = range(len(self._layout.stream.blobs))
        if not (
            type(skeleton) is list and [getattr(slot, "blobs", None) for slot in skeleton] == [(n,) for n in blobs]
        ):
            raise invalid("its files are not those of its layout")
        return WritePlan([blob for unit in self.units for blob in unit.blobs], lambda _: lambda **_: None)

    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]:
        stream, manifest = self._layout.stream, selection.manifest
        blobs = [(blob.dtype.name, blob.shape, blob.offset) for blob in manifest.blobs]
        if manifest.bounds != stream.bounds or blobs != stream.blobs:
            raise invalid("its files are not those of its layout")
        self.hashes = manifest.hashes
        paths = [path for unit in self.units for path in unit.paths]
        unwanted = (place for path in paths if path not in self._files for place in stream.places[path])
        spare = self._spare(name, [range(start, start + size) for start, size, _ in unwanted])
        earlier = Extents(extent for path in paths if path in self._earlier for extent in self._places_in_earlier(path))
        extents = Extents([*stream.extents(self._files), *spare])
        return self._stores(name, selection, extents, self._lender(selection, earlier, stop), stop)

    def _places_in_earlier(self, path: str) -> Iterable[Extent[HeldFile]]:
        """A tensor is looked for by its name, and anything else where it is now. A wrong guess costs only the look."""
        old, places, cut = self._earlier[path], self._layout.stream.places[path], self._layout.pieces.get(path, ())
        found: Iterable[int | None] = itertools.repeat(None)
        if len(cut) > 1 and old.size >= SMALL_BYTES:
            try:
                found = pieces.find(((it.name, it.size) for it in cut), pieces.spans_of(pieces_of(path, old)))
            except Gone:
                return
        for (start, size, offset), guess in zip(places, found, strict=False):
            at = offset if guess is None else guess
            yield Extent(start, max(0, min(size, old.size - at)), old, at)
