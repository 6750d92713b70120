"""Writes and reads the encodings that docs/internals/codec.md specifies."""

from __future__ import annotations

import enum
import mmap
import struct

import zstandard

from p2psync import _native
from p2psync._codec.choice import Choice, Element, Transform, choose
from p2psync._errors import ProtocolError

_PLANES_HEADER = struct.Struct("BBBB")  # method, width, rotate, mask
_NUMBERS_HEADER = struct.Struct("BB")  # method, width
_MAX_NUMBER_WIDTH = 4

# In effect Huffman coding plus long runs. Short matches in a plane of exponents are chance, and cost both time
# and size. A window of one block lets each 128 KiB, and so each plane of a full chunk, have its own table.
_TUNED = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17)


class _Method(enum.IntEnum):
    """An encoding's first byte. A change to the format takes a new number."""

    PLANES = 1
    XOR_PLANES = 2
    SPARSE = 3
    SPARSE_BY_EXPONENT = 4
    DIFFERENCE_PLANES = 5
    DENSE_BY_EXPONENT = 6


def needs_base(encoded: bytes | memoryview) -> bool:
    return encoded[0] != _Method.PLANES


class CodecError(ProtocolError):
    """An encoded chunk is malformed, or is a delta and there is no base."""


class Codec:
    """Encodes and decodes chunks for one thread. `vectorised=False` forces the portable kernels."""

    def __init__(self, *, vectorised: bool = True) -> None:
        self._vectorised = vectorised
        self._compressor = zstandard.ZstdCompressor(compression_params=_TUNED)
        self._text_compressor = zstandard.ZstdCompressor(level=3)
        self._decompressor = zstandard.ZstdDecompressor()
        self._memory = memoryview(b"")

    def encode(self, chunk: memoryview, element: Element, base: memoryview | None = None) -> bytes | None:
        """Self-describing bytes that are shorter than the chunk, or None if encoding does not pay.

        `base`, of the same length, is used only if it helps. The GIL is released at most twice, unless the sample
        misleads.
        """
        choice = choose(chunk, element, base, self._vectorised)
        if base is not None and choice.delta:
            by_exponent = element.floating and 1 < choice.width <= _MAX_NUMBER_WIDTH
            if choice.sparse and (encoded := self._encode_sparse(chunk, base, choice.width, by_exponent)):
                return encoded
            if by_exponent and (encoded := self._encode_dense(chunk, base, choice)):
                return encoded
        return self._encode_planes(chunk, base if choice.delta else None, choice) if choice.mask else None

    def decode(self, encoded: memoryview, out: memoryview, base: memoryview | None = None) -> None:
        """Fill exactly `out`, in time and memory bounded by its length. `base` must not overlap it.

        After a CodecError `out` is undefined. A wrong base or a flipped bit may decode without one: check the hash.
        """
        try:
            if not 0 < encoded.nbytes < out.nbytes:
                raise ValueError(f"it takes {encoded.nbytes} bytes for a chunk of {out.nbytes}")
            match encoded[0]:
                case _Method.PLANES:
                    self._decode_planes(encoded, out, None)
                case unknown if not 0 < unknown <= max(_Method):
                    raise ValueError(f"its method, {unknown}, is unknown")
                case _ if base is None:
                    raise ValueError("it is a delta, and there is no base")
                case _Method.XOR_PLANES | _Method.DIFFERENCE_PLANES:
                    self._decode_planes(encoded, out, base)
                case _Method.SPARSE | _Method.SPARSE_BY_EXPONENT:
                    method, width = _NUMBERS_HEADER.unpack_from(encoded)
                    changes = encoded[_NUMBERS_HEADER.size :]
                    _native.decode_sparse(out, base, width, method != _Method.SPARSE, changes, self._vectorised)
                case _Method.DENSE_BY_EXPONENT:
                    _, width = _NUMBERS_HEADER.unpack_from(encoded)
                    _native.decode_dense(out, base, width, encoded[_NUMBERS_HEADER.size :])
        except (ValueError, struct.error, zstandard.ZstdError) as error:
            raise CodecError(f"the peer sent a chunk that cannot be decoded: {error}") from None

    def _encode_sparse(self, chunk: memoryview, base: memoryview, width: int, allow_by_exponent: bool) -> bytes | None:
        width = min(width, _MAX_NUMBER_WIDTH)
        # Changes that fill half the chunk are not sparse, whatever the sample said.
        changes = self._scratch(chunk.nbytes)[: chunk.nbytes // 2]
        written = _native.encode_sparse(chunk, base, width, allow_by_exponent, changes, self._vectorised)
        if written is None:
            return None
        size, by_exponent = written
        method = _Method.SPARSE_BY_EXPONENT if by_exponent else _Method.SPARSE
        return _NUMBERS_HEADER.pack(method, width) + changes[:size]

    def _encode_dense(self, chunk: memoryview, base: memoryview, choice: Choice) -> bytes | None:
        """None unless it beats what the sample expects of planes."""
        room = min(int(chunk.nbytes * choice.share), chunk.nbytes - _NUMBERS_HEADER.size)
        differences, width = self._scratch(chunk.nbytes)[:room], 2 if choice.halves else choice.width
        if (size := _native.encode_dense(chunk, base, width, differences)) is None:
            return None
        return _NUMBERS_HEADER.pack(_Method.DENSE_BY_EXPONENT, width) + differences[:size]

    def _encode_planes(self, chunk: memoryview, base: memoryview | None, choice: Choice) -> bytes | None:
        width, transform, mask = choice.width, choice.transform, choice.mask
        scratch = self._scratch(chunk.nbytes)
        packed_size = _packed_size(chunk, width, mask)
        packed, stored = scratch[:packed_size], scratch[packed_size:]
        _native.split_planes(chunk, base, width, transform, mask, packed, stored, self._vectorised)
        frame = (self._text_compressor if choice.text else self._compressor).compress(packed)
        if _PLANES_HEADER.size + len(frame) >= packed_size:
            return None
        delta = _Method.DIFFERENCE_PLANES if transform == Transform.SUBTRACT else _Method.XOR_PLANES
        header = _PLANES_HEADER.pack(
            _Method.PLANES if base is None else delta, width, transform == Transform.ROTATE, mask
        )
        # The one copy under the GIL. It takes tens of microseconds, and getting the GIL back can take 5 ms.
        return b"".join((header, stored, frame))

    def _decode_planes(self, encoded: memoryview, out: memoryview, base: memoryview | None) -> None:
        method, width, rotate, mask = _PLANES_HEADER.unpack_from(encoded)
        subtract = method == _Method.DIFFERENCE_PLANES
        if width == 0 or rotate > (0 if subtract else 1) or not 0 < mask < 1 << width:
            raise ValueError("its header is invalid")
        packed_size = _packed_size(out, width, mask)
        frame_start = _PLANES_HEADER.size + out.nbytes - packed_size
        stored, frame = encoded[_PLANES_HEADER.size : frame_start], encoded[frame_start:]
        # zstandard allocates whatever size a frame declares, and ignores `max_output_size` when it does.
        if zstandard.frame_content_size(frame) != packed_size:
            raise ValueError("its zstd frame does not declare the size of the packed planes")
        packed = self._decompressor.decompress(frame, allow_extra_data=False)
        transform = Transform.SUBTRACT if subtract else Transform(rotate)
        _native.join_planes(out, base, width, transform, mask, packed, stored, self._vectorised)

    def _scratch(self, size: int) -> memoryview:
        if len(self._memory) < size:
            self._memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))  # not cleared under the GIL
        return self._memory[:size]


def _packed_size(chunk: memoryview, width: int, mask: int) -> int:
    return chunk.nbytes // width * mask.bit_count()
