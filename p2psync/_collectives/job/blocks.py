"""Making a receiver's chunk equal to a sender's by the blocks that differ. No I/O.

The receiver sends the fingerprint of each block that it has. It gets back the chunk, or a *patch*: the blocks that
differ, each filled up to full length, and then a bit for each block that a chunk can have, lowest first.
"""

from __future__ import annotations

import numpy as np
from xxhash import xxh3_128_digest as fingerprint

from p2psync._collectives.exchange import CHUNK_BYTES
from p2psync._errors import ProtocolError

# Fingerprints take 0.2% of the bytes. An adapter that lies between frozen weights costs one block more than itself.
_BLOCK_BYTES, _FINGERPRINT_BYTES = 8 << 10, 16
_MOST_BLOCKS = CHUNK_BYTES // _BLOCK_BYTES
_BITMAP_BYTES = _MOST_BLOCKS // 8
# A patch is a copy, so beyond this share of the chunk it saves too little.
_LARGEST_PATCH = 0.75


def _blocks(chunk: memoryview) -> list[memoryview]:
    return [chunk[at : at + _BLOCK_BYTES] for at in range(0, len(chunk), _BLOCK_BYTES)]


def fingerprints(chunk: memoryview) -> bytes:
    return b"".join(map(fingerprint, _blocks(chunk)))


def fingerprints_size(chunk: memoryview) -> int:
    return -(-len(chunk) // _BLOCK_BYTES) * _FINGERPRINT_BYTES


def make_patch(chunk: memoryview, theirs: memoryview) -> memoryview | None:
    """None if the chunk itself is to be sent."""
    own, other = (np.frombuffer(it, f"V{_FINGERPRINT_BYTES}") for it in (fingerprints(chunk), theirs))
    changed, blocks = np.flatnonzero(own != other).tolist(), _blocks(chunk)
    if len(changed) * _BLOCK_BYTES + _BITMAP_BYTES > _LARGEST_PATCH * len(chunk):
        return None
    bitmap = sum(1 << number for number in changed).to_bytes(_BITMAP_BYTES, "little")
    filling = bytes(_BLOCK_BYTES - len(blocks[changed[-1]]) if changed else 0)
    return memoryview(b"".join([*(blocks[number] for number in changed), filling, bitmap]))


def is_patch_size(size: int) -> bool:
    return size % _BLOCK_BYTES == _BITMAP_BYTES


def apply_patch(patch: memoryview, chunk: memoryview) -> None:
    bitmap, blocks = int.from_bytes(patch[-_BITMAP_BYTES:], "little"), _blocks(chunk)
    if bitmap >> len(blocks) or bitmap.bit_count() * _BLOCK_BYTES + _BITMAP_BYTES != len(patch):
        raise ProtocolError("the peer sent a patch that does not fit its chunk of a broadcast.")
    changed = (block for number, block in enumerate(blocks) if bitmap >> number & 1)
    for block, new in zip(changed if bitmap else (), _blocks(patch), strict=False):
        block[:] = new[: len(block)]
