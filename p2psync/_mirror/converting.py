"""Making files from a state's values: a torch file saved anew, another format, or a part."""

from __future__ import annotations

import bisect
import collections
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from p2psync._checkpoints.contents import invalid
from p2psync._checkpoints.formats.targets import Target, Wanted
from p2psync._delivery.plan import WritePlan
from p2psync._delivery.received import Received
from p2psync._errors import Gone, NoStateError
from p2psync._format.manifest import CHUNK_BYTES, Manifest
from p2psync._format.slots import BlobSpec, Slot
from p2psync._mirror.intake import Intake
from p2psync._mirror.staging import Staging
from p2psync._mirror.work import Work
from p2psync._staging.pool import check_memory
from p2psync._store.disk_cache import DiskCache
from p2psync._store.files.extents import Readable
from p2psync._store.files.hash_cache import HashCache
from p2psync._store.files.held import HeldFile
from p2psync._store.files.store import StagedFile, check_space, extents_of
from p2psync._store.selection import Selection
from p2psync._store.store import Cache, Store
from p2psync._threads import Stop
from p2psync._torch import Device

Places = dict[int, list[tuple[Readable, int]]]


class ValuesIntake(Intake):
    def __init__(
        self, wanted: Mapping[str, Wanted], of: bytes | None, work: Work, hashes: HashCache, cache: Cache | None
    ) -> None:
        """`of` is the version of the files that the values must belong with. Call `begin` before each fetch."""
        super().__init__(work, hashes, cache)
        self._wanted, self._of = wanted, of
        self._targets: dict[str, Target] = {}
        self._files: dict[str, StagedFile] = {}
        self._skeleton: object = None
        self._loose: Callable[[Slot], Any]

    def begin(
        self, staging: Staging, earlier: Mapping[str, HeldFile], hashes: HashCache, on_difference: Callable[[], object]
    ) -> None:
        """`on_difference` is called before data moves, if the `earlier` files clearly hold other values."""
        self._staging, self._earlier, self._hashes, self._on_difference = staging, earlier, hashes, on_difference

    def plan(self, skeleton: Any) -> WritePlan:
        if self._of is not None and not (isinstance(skeleton, dict) and skeleton.get("of") == self._of):
            raise NoStateError("the peer serves another checkpoint than the one that this fetch began with.")
        self._skeleton, self._files = skeleton, {}
        self._targets = {path: Target(wanted, skeleton) for path, wanted in self._wanted.items()}
        targets = self._targets.values()
        blobs = [blob for target in targets for blob in (*(place.blob for place in target.places), *target.loose)]
        return WritePlan(blobs, self._fill)

    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]:
        manifest = selection.manifest
        if manifest.skeleton is not self._skeleton:  # one rank's share of it, which waits until `_fill`
            self._cache = self._cache or DiskCache(self._work.cache, None)
            return self._cache.open(name, selection, None, stop)
        old = self._lender(selection, extents_of(manifest, self._places_in_earlier()), stop)
        chunks = zip(selection.payload, old.held, old.hashes, selection.hashes, strict=True)
        unlike = sum(size for size, held, one, other in chunks if not held or one != other)
        pickled = sum(manifest.blobs[blob].nbytes for target in self._targets.values() for blob in target.loose)
        if unlike > 2 * (pickled + CHUNK_BYTES):  # what is pickled has no place, and shares chunks with what has
            self._on_difference()
        self._stage()
        places: Places = collections.defaultdict(list)
        for path, target in self._targets.items():
            for place in target.places:
                places[place.blob].append((self._files[path], place.offset))
        rest = _the_rest(selection, places)
        spans = [range(spec.offset, spec.offset + spec.nbytes) for spec in map(manifest.blobs.__getitem__, rest)]
        places.update({blob: [(it.file, it.offset)] for blob, it in zip(rest, self._spare(name, spans), strict=True)})
        self._loose = lambda slot: slot.build(lambda blob: _read_blob(manifest, blob, places))
        return self._stores(name, selection, extents_of(manifest, places), old, stop)

    def _fill(self, received: Received) -> Callable[..., None]:
        """Write the files from a state that was put together from several ranks. Any other is in them already."""
        if not self._files:
            self._stage()
            self._loose = received.value
            for path, target in self._targets.items():
                for place in target.places:
                    if len(data := received.bytes_of(place.blob)) != place.size:
                        raise invalid("its ranks lack part of a tensor")
                    self._files[path].write(place.offset, data)
        return lambda **_: None

    def _stage(self) -> None:
        staging = self._staging
        taken = sum(staging.left[path].size for path in self._targets if path in staging.left)
        check_space(staging.root.path, sum(target.size for target in self._targets.values()) - taken)
        self._files = {path: staging.file(path, target.size) for path, target in self._targets.items()}

    def _places_in_earlier(self) -> Places:
        places: Places = {}
        for path, target in self._targets.items():
            with contextlib.suppress(Gone):
                if (old := self._earlier.get(path)) is not None:
                    places.update({blob: [(old, offset)] for blob, offset in target.places_in(old)})
        return places

    def finish(self) -> None:
        """Make the files whole, and note their sizes."""
        listing = self._staging.listing
        for path, target in self._targets.items():
            target.finish(file := self._files[path], self._loose)
            with file.opened() as fd:
                listing[path] = listing[path]._replace(size=os.fstat(fd).st_size)


def _the_rest(selection: Selection, places: Places) -> list[int]:
    """The blobs that have no place, and share a chunk with one that is fetched."""
    bounds, rest = selection.manifest.bounds, []
    for blob, (_, _, start, nbytes) in enumerate(selection.manifest.blobs):
        if nbytes and blob not in places:
            nearest = bisect.bisect_left(selection.remote, bisect.bisect_right(bounds, start) - 1)
            if nearest < len(selection) and bounds[selection.remote[nearest]] < start + nbytes:
                rest.append(blob)
    return rest


def _read_blob(manifest: Manifest, blob: int, places: Places) -> tuple[BlobSpec, memoryview]:
    if not (nbytes := (spec := manifest.blobs[blob]).nbytes):
        return spec, memoryview(bytearray())
    check_memory(2 * nbytes)  # and once more in the pickle
    file, offset = places[blob][0]
    file.read_into(offset, data := memoryview(bytearray(nbytes)))
    return spec, data
