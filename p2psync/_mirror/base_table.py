"""Which of a base's tensors lies where in what travels, and the base of a chunk. docs/internals/bases.md specifies it.

The sender tells a tensor of its base by a *tag*, with which a receiver finds the same one under any name. A request
for a chunk then shows the tensors' *proofs*. Only somebody who has a tensor can work out either.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2psync._checkpoints.contents import invalid
from p2psync._format import tree
from p2psync._format.dtypes import BY_NAME
from p2psync._format.manifest import Manifest, digest
from p2psync._format.slots import Slot
from p2psync._mirror.base_model import Weights
from p2psync._mirror.base_names import MAX_NAMES
from p2psync._packing import pack
from p2psync._store.assembly import Base
from p2psync._store.files.extents import Extent, Extents
from p2psync._store.snapshot import BaseAt

# Whether a chunk decodes tells the sender whether it has guessed the base's bytes in it. Fewer could be guessed.
LEAST_BYTES = 256
_LABEL_BYTES, _TAG_BYTES = 8, 12
_ROW = struct.Struct(f"<QQ{_LABEL_BYTES}sB{_TAG_BYTES}s")


class Row(NamedTuple):
    """One of the sender's tensors."""

    start: int
    """In the stream of the files' bytes."""
    size: int
    label: bytes
    """It finds the tensor among a checkpoint's values."""
    dtype: str
    tag: bytes


class Part(NamedTuple):
    """A tensor of the base, in the dtype of its counterpart."""

    weights: Weights
    dtype: str
    tag: bytes
    proof: bytes

    @classmethod
    def of(cls, weights: Weights, dtype: str, key: bytes) -> Part:
        """The sender's public `key` makes its tag useless to a peer that passes it on. Raises `Gone`."""
        seen = digest(pack(["p2psync base", key, dtype, weights.elements, weights.sample(dtype)]))
        return cls(weights, dtype, seen[:_TAG_BYTES], seen[_TAG_BYTES:])

    def read_into(self, offset: int, out: memoryview) -> None:
        """A chunk may begin or end within an element, which is then left out."""
        width = BY_NAME[self.dtype].itemsize
        first, rest = -(-offset // width), out[-offset % width :]
        self.weights.read(first, self.dtype, rest[: len(rest) // width * width])


def label_of(name: str, size: int) -> bytes:
    return digest(pack([name, size]))[:_LABEL_BYTES]


def encode(names: Sequence[str], rows: Sequence[Row]) -> list[object]:
    dtypes = sorted({row.dtype for row in rows})
    return [names, dtypes, b"".join(_ROW.pack(*row[:3], dtypes.index(row.dtype), row.tag) for row in rows)]


def decode(told: object) -> tuple[list[str], list[Row]]:
    """The names of the sender's base, and its rows."""
    match told:
        case ([*names], [*dtypes], bytes(table)) if len(names) <= MAX_NAMES and not len(table) % _ROW.size:
            rows = list(_ROW.iter_unpack(table))
            is_typed = all(type(text) is str for text in (*names, *dtypes)) and set(dtypes) <= BY_NAME.keys()
            if is_typed and all(row[3] < len(dtypes) for row in rows):
                return list(map(str, names)), [
                    Row(start, size, label, dtypes[dtype], tag) for start, size, label, dtype, tag in rows
                ]
    raise invalid("what it tells of its base is malformed")


class Table:
    """The rows whose tensors this side has. Both sides place them alike."""

    def __init__(self, rows: Iterable[Row], parts: Mapping[bytes, Part]) -> None:
        """`parts` goes by tag."""
        self._rows = [(row, parts[row.tag]) for row in rows if row.tag in parts]

    def in_files(self) -> BaseAt:
        return _placed((row.start, row.size, part) for row, part in self._rows)

    def in_values(self, manifest: Manifest) -> BaseAt:
        """For a state of weights, or of files' values by their paths."""
        parts = {row.label: part for row, part in self._rows}

        def places() -> Iterator[tuple[int, int, Part]]:
            for path, slot in tree.leaves(manifest.skeleton):
                if path and isinstance(slot, Slot) and slot.kind == "tensor":
                    name, blob = ".".join(map(str, path[1 + (path[0] == "files") :])), manifest.blobs[slot.blobs[0]]
                    if part := parts.get(label_of(name, blob.nbytes)):
                        yield blob.offset, blob.nbytes, part

        return _placed(places())


def _placed(places: Iterable[tuple[int, int, Part]]) -> BaseAt:
    """Of tensors that share bytes, the first counts."""
    extents, end = [], 0
    for start, size, part in sorted(places, key=lambda place: place[0]):
        if start >= end:
            extents.append(Extent(start, min(size, part.weights.elements * BY_NAME[part.dtype].itemsize), part, 0))
            end = start + size
    return functools.partial(_base_at, Extents(extents))


def _base_at(extents: Extents[Part], span: range) -> Base | None:
    def load(out: memoryview) -> None:
        np.asarray(out).fill(0)
        for start, size, part, offset in parts:
            part.read_into(offset, out[start : start + size])

    if not (parts := [extent for extent in extents.within(span) if extent[1] >= LEAST_BYTES]):
        return None
    return Base(digest(pack([len(span), [(start, size, part.proof, at) for start, size, part, at in parts]])), load)
