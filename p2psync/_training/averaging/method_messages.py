"""The bytes of a change to the weights. docs/internals/local-training.md has the layouts.

A message's kind and count fix its length, so a reader knows every size before it allocates.
"""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2psync._errors import ProtocolError

Floats = NDArray[np.float32]
Positions = NDArray[np.int64]

# No run has enough rounds for sums of such values to overflow.
LARGEST = 2.0**40
# Smaller values count as zero. No product or sum of the rest is subnormal, which some processors would flush.
SMALLEST = 2.0**-60
LEAST_SHARE, MOST_SHARE = 2.0**-16, 2.0**7
# A sparse value is a sign and one of 2**LEVEL_BITS sizes.
LEVEL_BITS = 1
# So many values of a coarse message share a scale.
BLOCK = 64

_HEAD = struct.Struct("<BfQf")  # kind, share, count, work


class Kind(enum.IntEnum):
    SPARSE = 1
    COARSE = 2
    EXACT = 3


@dataclass(frozen=True)
class Change:
    """What to add to the weights, laid end to end."""

    values: Floats
    positions: Positions | None = None
    """In rising order. None means that every weight has a value."""
    share: float = 1.0
    """The shared weights move by this many times the values."""
    work: float = 0.0
    """The training behind a member's last message. Other messages have 0."""


def size_of(kind: Kind, count: int, total: int) -> int:
    """The length of a message with `count` values for `total` weights."""
    if kind is Kind.EXACT:
        return _HEAD.size + 4 * count
    if kind is Kind.COARSE:
        return _HEAD.size + 4 * -(-count // BLOCK) + count
    low = _low_bits(count, total)
    planes = (low + 1 + LEVEL_BITS) * -(-count // 8)
    return _HEAD.size + (4 << LEVEL_BITS) + planes + -(-(count + (total >> low)) // 8)


def count_within(budget: int, total: int) -> int:
    """How many values a sparse message of at most `budget` bytes can have."""
    fits, too_many = 0, total + 1
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        fits, too_many = (middle, too_many) if size_of(Kind.SPARSE, middle, total) <= budget else (fits, middle)
    return fits


def head(kind: Kind, share: float, count: int, work: float = 0.0) -> bytes:
    return _HEAD.pack(kind, min(max(share, LEAST_SHARE), MOST_SHARE), count, min(work, LARGEST))


def sparse(positions: Positions, values: Floats, total: int) -> bytes:
    """Positions go in the Elias-Fano code: their low bits as they are, and their high bits in unary."""
    count, low = len(values), _low_bits(len(values), total)
    levels, codes = _quantize(np.abs(values))
    words = ((positions & ((1 << low) - 1)) << (1 + LEVEL_BITS)) | ((values < 0) << LEVEL_BITS) | codes
    planes = [np.packbits((words >> bit).astype(np.uint8) & 1) for bit in range(low + 1 + LEVEL_BITS)]
    high = np.zeros(count + (total >> low), np.uint8)
    high[(positions >> low) + np.arange(count)] = 1
    return levels.tobytes() + np.concatenate([*planes, np.packbits(high)]).tobytes()


def coarse(values: Floats) -> bytes:
    """Eight bits for each value, after a scale for each block. Pieces of whole blocks can be joined."""
    blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    out = np.empty(len(blocks), _BLOCK)
    out["scale"] = np.maximum(np.abs(blocks).max(axis=1) / np.float32(128), np.float32(SMALLEST)) * np.float32(1.008)
    out["codes"] = np.rint(blocks / out["scale"][:, None])
    return out.tobytes()[: 4 * len(blocks) + len(values)]


_BLOCK = np.dtype([("scale", "<f4"), ("codes", "i1", BLOCK)])


def read(data: bytes | bytearray | memoryview, total: int) -> Change:
    """Check and decode a message for `total` weights."""
    view = memoryview(data)
    if len(view) < _HEAD.size or view[0] not in set(Kind):
        raise _invalid("is of no known kind")
    code, share, count, work = _HEAD.unpack_from(view)
    kind = Kind(code)
    if count > total or (kind is not Kind.SPARSE and count != total):
        raise _invalid(f"has {count} values for {total} weights")
    end = size_of(kind, count, total)
    if len(view) != end:
        raise _invalid(f"has {len(view)} bytes in place of {end}")
    if not LEAST_SHARE <= share <= MOST_SHARE:
        raise _invalid(f"claims a share of {share}")
    if work != 0 and (kind is Kind.SPARSE or not SMALLEST <= work <= LARGEST):
        raise _invalid(f"claims {work} as its work")
    body, positions = view[_HEAD.size : end], None
    if kind is Kind.EXACT:
        values = _checked(np.frombuffer(body, "<f4"))
    elif kind is Kind.COARSE:
        blocks = np.frombuffer(b"".join((body, bytes(-count % BLOCK))), _BLOCK)
        values = (blocks["codes"] * _checked(blocks["scale"])[:, None]).reshape(-1)[:count]
    else:
        positions, values = _read_sparse(np.frombuffer(body, np.uint8), count, total)
    return Change(values, positions, share, work)


def in_range(values: NDArray[Any]) -> bool:
    return bool(values.max(initial=0) <= LARGEST and values.min(initial=0) >= -LARGEST)  # NaN fails both


def _read_sparse(body: NDArray[np.uint8], count: int, total: int) -> tuple[Positions, Floats]:
    low, plane, start = _low_bits(count, total), -(-count // 8), 4 << LEVEL_BITS
    levels = _checked(np.frombuffer(body[:start], "<f4"))
    words = np.zeros(count, np.int64)
    for bit in range(low + 1 + LEVEL_BITS):
        words |= np.unpackbits(body[start : start + plane], count=count).astype(np.int64) << bit
        start += plane
    ones = np.flatnonzero(np.unpackbits(body[start:]).view(bool))
    if len(ones) != count:
        raise _invalid(f"has {len(ones)} positions for {count} values")
    positions = ((ones - np.arange(count)) << low) | (words >> (1 + LEVEL_BITS))
    if count and (positions[-1] >= total or (positions[1:] <= positions[:-1]).any()):
        raise _invalid("has positions that are out of order or beyond the weights")
    return positions, np.concatenate([levels, -levels])[words & ((2 << LEVEL_BITS) - 1)]


def _quantize(sizes: Floats) -> tuple[Floats, NDArray[np.int64]]:
    """A few rounds of Lloyd's algorithm."""
    count = 1 << LEVEL_BITS
    if not len(sizes):
        return np.zeros(count, "<f4"), np.zeros(0, np.int64)
    sample = np.sort(sizes[:: 1 + len(sizes) // 4096]).astype(np.float64)
    sums = np.concatenate([[0], np.cumsum(sample)])
    levels = sample[(2 * np.arange(count) + 1) * len(sample) // (2 * count)]
    for _ in range(4):
        cuts = np.concatenate([[0], np.searchsorted(sample, (levels[1:] + levels[:-1]) / 2), [len(sample)]])
        members = np.diff(cuts)
        levels = np.where(members > 0, np.diff(sums[cuts]) / np.maximum(members, 1), levels)
    return levels.astype("<f4"), np.searchsorted((levels[1:] + levels[:-1]) / 2, sizes)


def _low_bits(count: int, total: int) -> int:
    return max((total // max(count, 1)).bit_length() - 1, 0)


def _checked(values: Floats) -> Floats:
    if not in_range(values):
        raise _invalid("has a value that is not finite, or is absurdly large")
    return np.where(np.abs(values) < SMALLEST, np.float32(0), values)


def _invalid(fault: str) -> ProtocolError:
    return ProtocolError(f"the peer sent a change to the weights that {fault}")
