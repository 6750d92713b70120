"""The manifest: a state's tree, where each blob lies in one stream of bytes, and a hash for each chunk."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from blake3 import blake3

from p2psync._errors import LimitExceededError, ProtocolError, UnsupportedValueError
from p2psync._format import tree
from p2psync._format.decoder import MAX_EXPANSION, WORST_CONTAINER_BYTES, WORST_VALUE_BYTES, Reader, TooLarge, allowance
from p2psync._format.dtypes import BY_NAME, QUANTIZED, DType
from p2psync._format.encoder import Encoder
from p2psync._format.slots import MAX_DIMENSIONS, BlobSpec, BlobTable, Run, Slot, checked_shape, is_shape
from p2psync._packing import new_packer, pack, split_map, unpack_plain
from p2psync._staging import ALIGNMENT, Placements
from p2psync._text import format_bytes, printable
from p2psync._torch import Tensor

FORMAT = 1
HASH_BYTES = 32
# Small enough to lose little to a dropped connection, large enough that a hash call is worth its GIL trip.
CHUNK_BYTES = 1 << 20
# From this size a tensor starts its own chunks, so that it hashes the same wherever it sits.
LARGE_TENSOR_BYTES = CHUNK_BYTES // 4
# Only whole chunks can be verified. With at least this many in a tensor, a peer that wants part of it gets little else.
_DIVISIONS, _DIVISIBLE_TENSOR_BYTES = 16, CHUNK_BYTES // 16

# A 100,000-tensor state has a manifest of about 6 MB, and a terabyte of chunks adds 36 MB.
MAX_MANIFEST_BYTES = 128 << 20
MAX_TENSORS = 1_000_000
MAX_CHUNK_BYTES = 4 << 20

_FIELDS = ("format", "tree", "blobs", "sizes", "hashes")
_MAP_OF_FIVE = b"\x85"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, SyntaxError)
_USE_ARRAYS = "Store long lists as tensors or numpy arrays."


def digest(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def chunks_under(bounds: Sequence[int], start: int, end: int) -> range:
    """The chunks that hold these bytes, of which there must be some."""
    return range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, end))


class Divisible(NamedTuple):
    """A state of whose tensors peers may want only some rows, as the ranks of another sharding do."""

    state: object


class Placed:
    """A state's blobs, each with its offset, in the order of the stream."""

    def __init__(self, blobs: BlobTable, order: Sequence[int], offsets: Sequence[int]) -> None:
        self.tensors = Placements([], [])
        self.runs: list[tuple[Run, int]] = []
        self._dtypes: list[tuple[int, DType]] = []
        last = None
        for number in order:
            value, at = blobs.values[number], offsets[number]
            if isinstance(value, Run):
                self.runs.append((value, at))
            else:
                self.tensors.tensors.append(value)
                self.tensors.offsets.append(at)
            if blobs.dtypes[number] is not last:
                self._dtypes.append((at, last := blobs.dtypes[number]))

    def __iter__(self) -> Iterator[tuple[Tensor | Run, int]]:
        return iter(sorted([*self.tensors, *self.runs], key=lambda pair: pair[1]))

    def dtypes(self) -> list[tuple[int, DType]]:
        """The offsets at which the dtype changes."""
        return self._dtypes


def lay_out(blobs: BlobTable, *, divisible: bool = False) -> tuple[list[int], list[int], list[int]]:
    """The blobs' numbers in stream order, each one's offset, and the chunks' bounds from 0 to the stream's end.

    Small tensors share chunks only with their like. That keeps a frozen layer's biases apart from what
    training changes, so that their chunks stay the same from version to version.
    """
    sizes = [padded(value.nbytes) for value in blobs.values]
    groups: dict[object, list[int]] = defaultdict(list)
    for number, kind in enumerate(zip(blobs.dtypes, blobs.flags, strict=True)):
        large = sizes[number] >= (_DIVISIBLE_TENSOR_BYTES if divisible else LARGE_TENSOR_BYTES)
        groups[number if large else kind].append(number)
    offsets, bounds, end = [0] * len(sizes), [0], 0
    for group in groups.values():
        for number in group:
            if end + sizes[number] - bounds[-1] > CHUNK_BYTES and end > bounds[-1]:
                bounds.append(end)
            offsets[number] = end
            end += sizes[number]
        if end > bounds[-1]:
            divided = divisible and sizes[group[0]] >= _DIVISIBLE_TENSOR_BYTES
            chunk = min(padded(-(-sizes[group[0]] // _DIVISIONS)), CHUNK_BYTES) if divided else CHUNK_BYTES
            bounds += [*range(bounds[-1] + chunk, end, chunk), end]
    return list(itertools.chain(*groups.values())), offsets, bounds


def draft(state: object) -> tuple[bytes, list[int], Placed]:
    """A state's manifest up to its hashes, its chunks' bounds, and its blobs with their offsets.

    It refuses what `parse` would.
    """
    encoded = Encoder(state.state if isinstance(state, Divisible) else state)
    blobs = encoded.blobs
    if len(blobs.values) > MAX_TENSORS:
        raise LimitExceededError(
            f"the state has {len(blobs.values):,} tensors, and the limit is {MAX_TENSORS:,}. "
            "Stack small ones, or publish it in parts under several names."
        )
    order, offsets, bounds = lay_out(blobs, divisible=isinstance(state, Divisible))
    specs = zip((dtype.name for dtype in blobs.dtypes), (value.shape for value in blobs.values), offsets, strict=True)
    begun = head(encoded.packed, specs, bounds)
    if (size := len(begun) + len(bounds) * HASH_BYTES) > MAX_MANIFEST_BYTES:
        raise LimitExceededError(
            f"the state's names and Python values take {format_bytes(size)}, and the limit is "
            f"{format_bytes(MAX_MANIFEST_BYTES)}. {_USE_ARRAYS}"
        )
    _check_decodable(encoded)
    return begun, bounds, Placed(blobs, order, offsets)


def head(packed_tree: bytes, blobs: Iterable[tuple[str, Sequence[int], int]], bounds: Sequence[int]) -> bytes:
    """A manifest up to its hashes. Each blob has its dtype's name, its shape and its offset."""
    out, count = new_packer(), 0
    for blob in blobs:
        name, shape, _ = blob
        if name in QUANTIZED or len(shape) > MAX_DIMENSIONS or (0 in shape and not is_shape(tuple(shape))):
            raise UnsupportedValueError(
                f"cannot publish a plain {name} tensor of shape {printable(tuple(shape))}: no peer could rebuild it. "
                "Reshape or convert it."
            )
        out.pack(blob)
        count += 1
    (table := new_packer()).pack_array_header(count)
    fields = (pack(FORMAT), packed_tree, table.bytes() + out.bytes(), pack(pack_sizes(bounds)), b"")
    return b"".join([_MAP_OF_FIVE, *itertools.chain(*zip(map(pack, _FIELDS), fields, strict=True))])


def pack_sizes(bounds: Sequence[int]) -> bytes:
    """The size of each chunk, in four bytes."""
    return struct.pack(f">{len(bounds) - 1}I", *map(operator.sub, bounds[1:], bounds))


def unpack_sizes(packed: bytes | memoryview) -> tuple[int, ...]:
    if len(packed) % 4:
        raise ValueError("sizes that break off")
    return struct.unpack(f">{len(packed) // 4}I", packed)


def _check_decodable(encoded: Encoder) -> None:
    """Run the receiver's own decoder over whatever it might refuse. Most states have nothing of the kind."""
    most = encoded.values * WORST_VALUE_BYTES + encoded.containers * WORST_CONTAINER_BYTES + 4 * len(encoded.packed)
    most -= len(encoded.blobs.values) * WORST_VALUE_BYTES  # the first slot over a blob is free
    unusual = pack(["list", *encoded.unusual])
    whole = most + 4 * MAX_EXPANSION * len(unusual) > allowance(len(encoded.packed))
    if not (whole or encoded.unusual):
        return
    with _refusing_as_a_peer_would():
        skeleton = Reader(encoded.packed if whole else unusual).skeleton(_Specs(encoded.blobs))
        for _, slot in tree.objects(skeleton):
            if isinstance(slot, Slot) and slot.kind.startswith("sparse"):
                slot.assemble(*(encoded.blobs.values[blob] for blob in slot.blobs))  # which checks its indices


def outline(state: object) -> tuple[Any, BlobTable]:
    """The skeleton that a peer would see of a state, and the blobs that it refers to."""
    encoded = Encoder(state)
    with _refusing_as_a_peer_would():
        return Reader(encoded.packed).skeleton(_Specs(encoded.blobs)), encoded.blobs


@contextlib.contextmanager
def _refusing_as_a_peer_would() -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise LimitExceededError(f"no peer would accept the state: its {error}. {_USE_ARRAYS}") from None
    except _MALFORMED as error:
        raise UnsupportedValueError(
            f"no peer would accept the state ({printable(error)}). Mend, copy or leave out that value."
        ) from None


class _Specs(Sequence[BlobSpec]):
    """Made only as they are asked for."""

    def __init__(self, blobs: BlobTable) -> None:
        self._blobs = blobs

    def __len__(self) -> int:
        return len(self._blobs.values)

    def __getitem__(self, number: Any) -> Any:
        value = self._blobs.values[number]
        return BlobSpec(self._blobs.dtypes[number], tuple(value.shape), 0, value.nbytes)


def finish(head: bytes, hashes: Sequence[bytes]) -> bytes:
    return head + pack(b"".join(hashes))


@dataclass(frozen=True)
class Manifest:
    version: bytes
    skeleton: Any
    blobs: list[BlobSpec]
    bounds: list[int]
    hashes: list[bytes]


def parse(data: bytes | memoryview) -> Manifest:
    """Read a peer's manifest. Every size and offset is checked here, before anything is allocated for it."""
    try:
        fields = split_map(data, _FIELDS)
        if (number := unpack_plain(fields["format"])) != FORMAT:
            raise ProtocolError(f"the peer sent a manifest in format {printable(number, 20)}. Upgrade p2psync.")
        bounds, hashes = _parse_chunks(unpack_plain(fields["sizes"]), unpack_plain(fields["hashes"]))
        blobs = _parse_blobs(Reader(fields["blobs"]), bounds[-1])
        return Manifest(digest(data), Reader(fields["tree"]).skeleton(blobs), blobs, bounds, hashes)
    except TooLarge as error:
        raise LimitExceededError(f"the peer offers a state whose {error}. {_USE_ARRAYS}") from None
    except _MALFORMED as error:
        raise ProtocolError(
            f"the peer sent an invalid manifest ({printable(error)}). If it runs a later p2psync or torch, upgrade."
        ) from None


def _parse_chunks(packed_sizes: bytes, hashes: bytes) -> tuple[list[int], list[bytes]]:
    sizes = unpack_sizes(packed_sizes)
    if type(hashes) is not bytes or len(hashes) != len(sizes) * HASH_BYTES:
        raise ValueError("not one hash for each chunk")
    if any(not 0 < size <= MAX_CHUNK_BYTES or size % ALIGNMENT for size in set(sizes)):
        raise ValueError("a chunk of invalid size")
    split = split_hashes(hashes)
    if len(set(zip(split, sizes, strict=True))) != len(set(split)):
        raise ValueError("chunks of different sizes with one hash")
    return list(itertools.accumulate(sizes, initial=0)), split


def split_hashes(hashes: bytes) -> list[bytes]:
    return [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]


def _parse_blobs(reader: Reader, stream_size: int) -> list[BlobSpec]:
    if (count := reader.array_length()) > MAX_TENSORS:
        raise LimitExceededError(f"the peer offers {count:,} tensors, and the limit is {MAX_TENSORS:,}.")
    blobs = []
    shapes: dict[object, tuple[int, ...]] = {}  # most tensors share theirs with others
    for _ in range(count):
        name, shape, offset = reader.small_value()
        if name not in BY_NAME or name in QUANTIZED:
            raise ValueError(f"the unknown dtype {name}")
        if type(offset) is not int or offset % ALIGNMENT:
            raise ValueError("a tensor at an invalid offset")
        dtype, shape = BY_NAME[name], shapes.setdefault(checked_shape(shape), shape)
        blobs.append(BlobSpec(dtype, shape, offset, math.prod(shape) * dtype.itemsize))
    end = 0
    for _, _, offset, nbytes in sorted(blobs, key=lambda blob: 2 * blob.offset + bool(blob.nbytes)):
        if offset < end:
            raise ValueError("tensors that overlap")
        end = offset + nbytes
    if end > stream_size:
        raise ValueError("a tensor beyond the last chunk")
    return blobs
