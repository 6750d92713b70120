"""Fetching one state straight into the files that it makes."""

from __future__ import annotations

import bisect
import collections
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.formats import sniff
from p2psync._checkpoints.layout import invalid
from p2psync._checkpoints.sink.choice import Wanted
from p2psync._checkpoints.sink.output import Output
from p2psync._checkpoints.sink.targets import Target
from p2psync._format.manifest import Manifest, digest
from p2psync._format.slots import BlobSpec, Slot
from p2psync._staging.pool import check_memory
from p2psync._store.disk_cache import DiskCache
from p2psync._store.files.extents import Readable
from p2psync._store.files.held import HeldFile
from p2psync._store.files.store import FileStore, StagedFile, extents_of
from p2psync._store.selection import Selection
from p2psync._store.store import Cache, Store
from p2psync._threads import Stop

Places = dict[int, list[tuple[Readable, int]]]


class Assembler:
    """A fetch's `Cache`. It plans the files from the skeleton, holds their chunks, and finishes them."""

    def __init__(self, output: Output, wanted: Mapping[str, Wanted], cache: Cache | None) -> None:
        """`cache` gets a copy of every chunk, and lends those that it has."""
        self._output = output
        self._wanted = wanted
        self._cache = cache
        self._targets: dict[str, Target] = {}
        self._files: dict[str, StagedFile] = {}
        self._skeleton: object = None
        self._loose: Callable[[Slot], Any]

    def plan(self, skeleton: Any) -> list[int]:
        """The blobs to fetch."""
        self._skeleton, self._files = skeleton, {}
        self._targets = {path: Target(path, wanted, skeleton) for path, wanted in self._wanted.items()}
        targets = self._targets.values()
        return [blob for target in targets for blob in (*(place.blob for place in target.places), *target.loose)]

    def open(self, name: str, selection: Selection, gpu: torch.device | None, stop: Stop) -> tuple[Store, list[Store]]:
        manifest = selection.manifest
        if manifest.skeleton is not self._skeleton:  # one rank's share of it, which waits until `fill`
            self._cache = self._cache or DiskCache(self._output.cache, None)
            return self._cache.open(name, selection, None, stop)
        self._stage()
        places: Places = collections.defaultdict(list)
        for path, target in self._targets.items():
            for place in target.places:
                places[place.blob].append((self._files[path], place.offset))
        self._place_the_rest(name, selection, places)
        self._loose = lambda slot: slot.build(lambda blob: _read_blob(manifest, blob, places))
        store, lenders = FileStore(selection, extents_of(manifest, places)), []
        if earlier := self._places_in_output():
            (old := FileStore(selection, extents_of(manifest, earlier))).survey(stop)
            lenders.append(old)
        if self._cache is None:
            return store, list(lenders)
        store.mirror, cached = self._cache.open(name, selection, None, stop)
        return store, [_Lent(store.mirror), *cached, *lenders]

    def fill(self, bytes_of: Callable[[int], memoryview], value: Callable[[Slot], Any]) -> None:
        """Write the files from a state that was put together from several ranks. Any other is in them already."""
        if not self._files:
            self._stage()
            self._loose = value
            for path, target in self._targets.items():
                for place in target.places:
                    if len(data := bytes_of(place.blob)) != place.size:
                        raise invalid("its ranks lack part of a tensor")
                    self._files[path].write(place.offset, data)

    def _stage(self) -> None:
        self._files = {path: StagedFile(self._output.staged(path), one.size) for path, one in self._targets.items()}
        if len({file.inode for file in self._files.values()}) < len(self._files):
            raise CheckpointError("the peer has names that this disk cannot tell apart. Give an output on another.")

    def _place_the_rest(self, name: str, selection: Selection, places: Places) -> None:
        """A chunk can be checked again only if all of it is kept, so blobs that no file takes go to a spare one."""
        bounds, rest, size = selection.manifest.bounds, {}, 0
        for blob, (_, _, start, nbytes) in enumerate(selection.manifest.blobs):
            if nbytes and blob not in places:
                nearest = bisect.bisect_left(selection.remote, bisect.bisect_right(bounds, start) - 1)
                if nearest < len(selection) and bounds[selection.remote[nearest]] < start + nbytes:
                    rest[blob], size = size, size + nbytes
        if rest:
            spare = StagedFile(self._output.spare / digest(name.encode(errors="replace"))[:8].hex(), size, sparse=True)
            places.update({blob: [(spare, offset)] for blob, offset in rest.items()})

    def _places_in_output(self) -> Places:
        places: Places = {}
        for path, target in self._targets.items():
            with contextlib.suppress(OSError):
                if (earlier := self._output.earlier(path)) is not None:
                    old = HeldFile.open(earlier)
                    places.update({blob: [(old, offset)] for blob, offset in target.places_in(old)})
        return places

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
        pass

    def clear(self) -> None:
        pass

    def finish(self, *, trust: bool) -> list[str]:
        """Make the files whole and put them on the disk. Returns those that were not the data they claimed to be."""
        refused = []
        for path, target in self._targets.items():
            target.finish(file := self._files[path], self._loose)
            with file.explaining():
                if target.is_verbatim and not trust and _needs_trust(file.path):
                    file.path.unlink()
                    refused.append(path)
                else:
                    os.fsync(file.fd)  # so that a power cut cannot leave it hollow
        return refused


class _Lent:
    """The cache's own file of this version, which stays open as the mirror."""

    def __init__(self, store: Store) -> None:
        self.bounds, self.hashes, self.stale, self.durable = store.bounds, store.hashes, store.stale, store.durable
        self.held = store.held.copy()
        self.window, self.keep, self.read, self.contents = store.window, store.keep, store.read, store.contents


def _needs_trust(path: Path) -> bool:
    with path.open("rb") as file:
        return sniff.kind_of(path.name, file).needs_trust


def _read_blob(manifest: Manifest, blob: int, places: Places) -> tuple[BlobSpec, memoryview]:
    if not (nbytes := (spec := manifest.blobs[blob]).nbytes):
        return spec, memoryview(bytearray())
    check_memory(2 * nbytes)  # and once more in the pickle
    file, offset = places[blob][0]
    file.read_into(offset, data := memoryview(bytearray(nbytes)))
    return spec, data
