"""A large file travels in pieces, cut so that a tensor keeps its dtype, and keeps its chunks when it moves."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from p2psync._checkpoints.formats.stored import Stored
from p2psync._format.dtypes import BY_NAME, QUANTIZED
from p2psync._format.manifest import LARGE_TENSOR_BYTES

BYTES = "uint8"
DTYPES = frozenset(BY_NAME) - frozenset(QUANTIZED)
# Enough to tell the tensors of one file apart.
_NAME_CHARACTERS = 200


class Piece(NamedTuple):
    size: int
    dtype: str = BYTES
    """It only guides the codec."""
    name: str = ""
    """Its first tensor's, by which it is found in another version of the file."""


def cut(size: int, tensors: Sequence[Stored]) -> list[Piece]:
    """Each large tensor is a piece, and so is a row of small ones, and what lies between. They fill the file."""
    pieces, end = [], 0
    for row in _rows(tensors):
        start, stop = row[0].span.start, row[-1].span.stop
        shares = collections.Counter[str]()
        for tensor in row:
            shares[tensor.dtype] += len(tensor.span)
        dtype = shares.most_common(1)[0][0]
        first = next(tensor for tensor in row if tensor.dtype == dtype)
        if dtype in DTYPES:  # the piece must begin and end with a whole element
            start += (first.span.start - start) % BY_NAME[dtype].itemsize
            stop -= (stop - start) % BY_NAME[dtype].itemsize
            pieces += [Piece(start - end), Piece(stop - start, dtype, row[0].name[-_NAME_CHARACTERS:])]
            end = stop
    return [piece for piece in (*pieces, Piece(size - end)) if piece.size]


def _rows(tensors: Sequence[Stored]) -> Iterator[list[Stored]]:
    """Of tensors that share their bytes, only the first counts."""
    row, end = list[Stored](), 0
    for tensor in tensors:
        if tensor.span.start < end:
            continue
        if row and max(len(tensor.span), len(row[-1].span), tensor.span.start - end) >= LARGE_TENSOR_BYTES:
            yield row
            row = []
        row.append(tensor)
        end = tensor.span.stop
    yield from [row] if row else []


def spans_of(pieces: Sequence[Piece]) -> list[tuple[str, range]]:
    bounds = itertools.pairwise(itertools.accumulate((piece.size for piece in pieces), initial=0))
    return [(piece.name, range(*pair)) for piece, pair in zip(pieces, bounds, strict=True)]


def find(wanted: Iterable[tuple[str, int]], old: Iterable[tuple[str, range]]) -> Iterator[int | None]:
    """For each name and size, the offset at which an earlier version of a file probably has it."""
    offsets: dict[tuple[str, int], collections.deque[int]] = collections.defaultdict(collections.deque)
    for name, span in old:
        offsets[name, len(span)].append(span.start)
    for key in wanted:
        found = offsets.get(key)
        yield found.popleft() if found else None
