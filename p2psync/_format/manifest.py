"""The manifest: a state's tree, where each blob lies in one stream of bytes, and a hash for each chunk."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from blake3 import blake3

from p2psync._errors import LimitExceededError, ProtocolError
from p2psync._format import tree
from p2psync._format.dtypes import DTYPE_NAMES, DTYPES, QUANTIZED
from p2psync._format.slots import BlobSpec, checked_shape
from p2psync._packing import pack, unpack_map
from p2psync._staging import ALIGNMENT
from p2psync._text import format_bytes, printable

FORMAT = 1
HASH_BYTES = 32
# Small enough to lose little to a dropped connection, large enough that a hash call is worth its GIL trip.
CHUNK_BYTES = 1 << 20
# From this size a tensor starts its own chunks, so that it hashes the same wherever it sits.
LARGE_TENSOR_BYTES = CHUNK_BYTES // 4

# A 100,000-tensor state has a manifest of about 6 MB, and a terabyte of chunks adds 36 MB.
MAX_MANIFEST_BYTES = 128 << 20
MAX_TENSORS = 1_000_000
MAX_CHUNK_BYTES = 4 << 20

_PLAIN_DTYPES = {name: dtype for name, dtype in DTYPES.items() if name not in QUANTIZED}


def digest(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lay_out(tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int], list[int]]:
    """The tensors' numbers in stream order, each one's offset, and the chunks' bounds from 0 to the stream's end.

    Small tensors share chunks only with their like. That keeps a frozen layer's biases apart from what
    training changes, so that their chunks stay the same from version to version.
    """
    sizes = [padded(tensor.nbytes) for tensor in tensors]
    groups: dict[object, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        large = sizes[number] >= LARGE_TENSOR_BYTES
        groups[number if large else (tensor.dtype, type(tensor), tensor.requires_grad)].append(number)
    offsets, bounds, end = [0] * len(tensors), [0], 0
    for group in groups.values():
        for number in group:
            if end + sizes[number] - bounds[-1] > CHUNK_BYTES and end > bounds[-1]:
                bounds.append(end)
            offsets[number] = end
            end += sizes[number]
        if end > bounds[-1]:
            bounds += [*range(bounds[-1] + CHUNK_BYTES, end, CHUNK_BYTES), end]
    return list(itertools.chain(*groups.values())), offsets, bounds


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Making a few objects for each tensor sets off collections that find nothing, and double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def draft(state: object) -> tuple[bytes, list[int], list[tuple[torch.Tensor, int]]]:
    """A state's manifest up to its hashes, its chunks' bounds, and its tensors with their offsets."""
    nodes, tensors = tree.encode(state)
    if len(tensors) > MAX_TENSORS:
        raise LimitExceededError(
            f"the state has {len(tensors):,} tensors, and the limit is {MAX_TENSORS:,}. "
            "Stack small ones, or publish it in parts under several names."
        )
    order, offsets, bounds = lay_out(tensors)
    fields = {
        "format": FORMAT,
        "tree": nodes,
        "blobs": [(DTYPE_NAMES[t.dtype], t.shape, at) for t, at in zip(tensors, offsets, strict=True)],
        "sizes": np.diff(bounds).astype(">u4").tobytes(),
        "hashes": None,
    }
    head = pack(fields).removesuffix(pack(None))
    if (size := len(head) + len(bounds) * HASH_BYTES) > MAX_MANIFEST_BYTES:
        raise LimitExceededError(
            f"the state's names and Python values take {format_bytes(size)}, and the limit is "
            f"{format_bytes(MAX_MANIFEST_BYTES)}. Store long lists as tensors or numpy arrays."
        )
    return head, bounds, [(tensors[number], offsets[number]) for number in order]


def finish(head: bytes, hashes: Sequence[bytes]) -> bytes:
    return head + pack(b"".join(hashes))


@dataclass(frozen=True)
class Manifest:
    version: bytes
    skeleton: Any
    blobs: list[BlobSpec]
    bounds: list[int]
    hashes: list[bytes]


@_collector_paused()
def parse(data: bytes | memoryview) -> Manifest:
    """Read a peer's manifest. Every size and offset is checked here, before anything is allocated for it."""
    try:
        fields = unpack_map(data)
        if fields["format"] != FORMAT:
            raise ProtocolError(
                f"the peer sent a manifest in format {printable(fields['format'], 20)}. Upgrade p2psync."
            )
        bounds, hashes = _parse_chunks(fields["sizes"], fields["hashes"])
        blobs = _parse_blobs(fields["blobs"], bounds[-1])
        return Manifest(digest(data), tree.decode(fields["tree"], blobs), blobs, bounds, hashes)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        SyntaxError,
    ) as error:
        raise ProtocolError(
            f"the peer sent an invalid manifest ({printable(error)}). If it runs a later p2psync or torch, upgrade."
        ) from None


def _parse_chunks(packed_sizes: bytes, hashes: bytes) -> tuple[list[int], list[bytes]]:
    sizes = np.frombuffer(packed_sizes, ">u4")
    if type(hashes) is not bytes or len(hashes) != len(sizes) * HASH_BYTES:
        raise ValueError("not one hash for each chunk")
    if ((sizes == 0) | (sizes > MAX_CHUNK_BYTES) | (sizes % ALIGNMENT != 0)).any():
        raise ValueError("a chunk of invalid size")
    split = split_hashes(hashes)
    if len(set(zip(split, sizes.tolist(), strict=True))) != len(set(split)):
        raise ValueError("chunks of different sizes with one hash")
    return list(itertools.accumulate(sizes.tolist(), initial=0)), split


def split_hashes(hashes: bytes) -> list[bytes]:
    return [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]


def _parse_blobs(entries: Sequence[Any], stream_size: int) -> list[BlobSpec]:
    if len(entries) > MAX_TENSORS:
        raise LimitExceededError(f"the peer offers {len(entries):,} tensors, and the limit is {MAX_TENSORS:,}.")
    blobs = []
    for name, shape, offset in entries:
        if name not in _PLAIN_DTYPES:
            raise ValueError(f"the unknown dtype {name}")
        if type(offset) is not int or offset % ALIGNMENT:
            raise ValueError("a tensor at an invalid offset")
        dtype = _PLAIN_DTYPES[name]
        blobs.append(BlobSpec(dtype, shape, offset, math.prod(checked_shape(shape)) * dtype.itemsize))
    end = 0
    for offset, nbytes in sorted(blob[2:] for blob in blobs):
        if offset < end:
            raise ValueError("tensors that overlap")
        end = offset + nbytes
    if end > stream_size:
        raise ValueError("a tensor beyond the last chunk")
    return blobs
