"""A manifest as its difference from an earlier one: a zstd frame that has the earlier one as its dictionary."""

from __future__ import annotations

import zstandard

from p2psync._errors import ProtocolError
from p2psync._format.manifest import MAX_MANIFEST_BYTES

_LEVEL = 3


def _dictionary(base: bytes | memoryview) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(bytes(base), dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def encode(manifest: bytes, base: bytes) -> bytes:
    # The window must reach back over the whole base, and the table must be large enough to index it.
    bits = min(max((len(base) + len(manifest)).bit_length(), 12), 27)
    tuned = zstandard.ZstdCompressionParameters.from_level(_LEVEL, window_log=bits, hash_log=min(bits, 22))
    return zstandard.ZstdCompressor(dict_data=_dictionary(base), compression_params=tuned).compress(manifest)


def decode(difference: bytes | memoryview, base: bytes | memoryview) -> bytes:
    """The result is a peer's word like any manifest: check its hash."""
    try:
        if not 0 < zstandard.frame_content_size(difference) <= MAX_MANIFEST_BYTES:
            raise ValueError("it declares no size, or too large a one")
        return zstandard.ZstdDecompressor(dict_data=_dictionary(base)).decompress(difference, allow_extra_data=False)
    except (ValueError, zstandard.ZstdError) as error:
        raise ProtocolError(f"the peer sent a difference of manifests that cannot be decoded ({error}).") from None
