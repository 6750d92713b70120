"""Where the bytes of a listing's files lie in the one stream that travels. Both sides work it out alike. No I/O."""

from __future__ import annotations

import bisect
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from p2psync._checkpoints.formats.pieces import Piece
from p2psync._format import manifest
from p2psync._format.dtypes import BY_NAME
from p2psync._format.manifest import CHUNK_BYTES, digest, padded
from p2psync._mirror.listing import Listing
from p2psync._packing import pack
from p2psync._store.files.extents import Extent, Extents, F

# Smaller files share a chunk, of about this size. All of it travels if one of them differs.
SMALL_BYTES = 1 << 16
_MAX_PACK_BYTES = 3 * SMALL_BYTES
# What a file counts for in its pack, beyond its bytes.
_FILE_BYTES = 256
# A manifest can hold no more.
MAX_CHUNKS = 3_000_000


class Unit(NamedTuple):
    """What is compared, and fetched or not, as one: a large file, or a pack of small ones."""

    paths: list[str]
    blobs: range
    chunks: range


class Stream:
    def __init__(self, listing: Listing, pieces: Mapping[str, Sequence[Piece]]) -> None:
        """A large file that has no `pieces` is one. Raises `ValueError` if the stream would be too long."""
        self.bounds = [0]
        self.blobs: list[tuple[str, tuple[int], int]] = []
        self.units: list[Unit] = []
        self.places: dict[str, list[tuple[int, int, int]]] = {}
        """For each piece of each file that has bytes: its start in the stream, its size, and its offset in the file."""
        for path, entry in listing.items():
            if entry.size >= SMALL_BYTES:
                self._add_large(path, pieces.get(path) or [Piece(entry.size)])
        paths, filled = list[str](), 0
        for path, entry in listing.items():
            if 0 < (size := entry.size) < SMALL_BYTES:
                self.places[path] = [(self.bounds[-1] + filled, size, 0)]
                paths.append(path)
                filled += size
                # The name decides where a pack ends, so a file that comes or goes changes no other pack.
                if zlib.crc32(os.fsencode(path)) % SMALL_BYTES < size + _FILE_BYTES or filled >= _MAX_PACK_BYTES:
                    self._add_unit(paths, [Piece(filled)])
                    paths, filled = [], 0
        if paths:
            self._add_unit(paths, [Piece(filled)])

    def _add_large(self, path: str, pieces: Sequence[Piece]) -> None:
        first, places, offset = len(self.blobs), [], 0
        self._add_unit([path], pieces)
        for piece, (_, _, start) in zip(pieces, self.blobs[first:], strict=True):
            places.append((start, piece.size, offset))
            offset += piece.size
        self.places[path] = places

    def _add_unit(self, paths: list[str], pieces: Sequence[Piece]) -> None:
        bounds, blob, chunk = self.bounds, len(self.blobs), len(self.bounds) - 1
        for size, dtype, _ in pieces:
            if len(bounds) + size // CHUNK_BYTES > MAX_CHUNKS or len(self.blobs) >= manifest.MAX_TENSORS:
                raise ValueError("it has more than 3 TB, or more than a million large files and tensors")
            self.blobs.append((dtype, (size // BY_NAME[dtype].itemsize,), start := bounds[-1]))
            bounds += range(start + CHUNK_BYTES, end := start + padded(size), CHUNK_BYTES)
            bounds.append(end)
        self.units.append(Unit(paths, range(blob, len(self.blobs)), range(chunk, len(bounds) - 1)))

    def head(self) -> bytes:
        """As a state, it is a list of flat tensors."""
        tree = pack(["list", *(("tensor", blob, 0) for blob in range(len(self.blobs)))])
        return manifest.head(tree, self.blobs, self.bounds)

    def span(self, chunk: int) -> range:
        return range(self.bounds[chunk], self.bounds[chunk + 1])

    def locate(self, path: str, offset: int) -> int:
        """Where this byte of a file lies in the stream."""
        places = self.places[path]
        start, _, at = places[bisect.bisect_right(places, offset, key=lambda place: place[2]) - 1]
        return start + offset - at

    def extents(self, files: Mapping[str, F]) -> Extents[F]:
        places = self.places
        return Extents(
            Extent(start, size, file, offset)
            for path, file in files.items()
            for start, size, offset in places.get(path, ())
        )


def digest_of(hashes: Iterable[bytes]) -> bytes:
    """A unit's, from those of its chunks."""
    return digest(b"".join(hashes))
