"""AEGIS-256X2 (draft-irtf-cfrg-aegis-aead) from libaegis, through the `aeg` package."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import operator
from pathlib import Path
from types import ModuleType

from p2psync import _native
from p2psync._wire.noise import TAG_BYTES, Garbled

logger = logging.getLogger("p2psync")

_NONCE_BYTES = 32
# Without AES instructions libaegis is slower than OpenSSL. Without AVX, importing it kills the process.
_NEEDED_FLAGS = frozenset({b"aes", b"avx"})
# How csrc/records.cpp calls the two functions. cffi's types have no `const`.
_ENCRYPT_TYPE = "int(*)(uint8_t *, size_t, uint8_t *, size_t, uint8_t *, size_t, uint8_t *, uint8_t *)"
_DECRYPT_TYPE = "int(*)(uint8_t *, uint8_t *, size_t, size_t, uint8_t *, size_t, uint8_t *, uint8_t *)"

# The specification's test vectors for AEGIS-256X2: associated data, plaintext, and ciphertext with a 128-bit tag.
_VECTOR_KEY, _VECTOR_NONCE = bytes(range(32)), bytes(range(16, 48))
_VECTORS = (
    (b"", b"", "62cdbab084c83dacdb945bb446f049c8"),
    (
        bytes([1, 2, 3, 4]) * 2,
        bytes([4, 5, 6, 7]) * 30,
        "72120c2ea8236180d67859001f4729077b7064c414384fe3a7b52f1571f4f8a7d0f01e18db4f3bc0adb150702e5d147a"
        "8d36522132761b994c1bd395589e2ccf0790dfe2a3d12d61cd666b2859827739db4037dd3124c78424459376f6cac08e"
        "1a7223a2a43e398ce6385cd654a19f481cba3b8f25910b42635d391828520bf1512763f0c8f5cdbd",
    ),
)


class Aegis:
    """One key. Every call releases the GIL, however short its data. Needs `is_available()`."""

    def __init__(self, key: bytes) -> None:
        binding = _binding()
        assert binding is not None
        self._binding, self.key = binding, key

    def encrypt_into(self, count: int, plain: bytes | memoryview, out: memoryview) -> None:
        self._binding.encrypt(self.key, count.to_bytes(_NONCE_BYTES, "big"), plain, into=out)

    def decrypt_into(self, count: int, sealed: memoryview, out: memoryview) -> None:
        """On failure the contents of `out` are lost."""
        try:
            self._binding.decrypt(self.key, count.to_bytes(_NONCE_BYTES, "big"), sealed, into=out)
        except ValueError:
            raise Garbled("a record failed authentication") from None


def is_available() -> bool:
    return _binding() is not None


@functools.cache
def addresses() -> tuple[int, int]:
    """Where the C functions that encrypt and decrypt are, or zeros if this release of `aeg` does not show them."""
    found = _find_functions()
    if not all(found):
        logger.warning("This release of the aeg package hides its C functions, which costs speed. Install aeg 0.9.")
    return found


def _find_functions() -> tuple[int, int]:
    try:
        ffi, library = operator.attrgetter("ffi", "lib")(importlib.import_module("aeg._loader"))
        functions = [ffi.addressof(library, f"aegis256x2_{verb}") for verb in ("encrypt", "decrypt")]
    except (ImportError, AttributeError):
        return 0, 0
    if list(map(ffi.typeof, functions)) != [ffi.typeof(_ENCRYPT_TYPE), ffi.typeof(_DECRYPT_TYPE)]:
        return 0, 0
    encrypt, decrypt = (int(ffi.cast("uintptr_t", function)) for function in functions)
    # The types do not tell the key from the nonce. With no socket to send to, the record stays in the buffer.
    plain, record, expected, back = bytes(range(200)), bytearray(256), bytearray(200 + TAG_BYTES), bytearray(200)
    *_, end = _native.send_records(-1, (encrypt, _VECTOR_KEY, 7), plain, len(plain), record, 0, 0)
    Aegis(_VECTOR_KEY).encrypt_into(7, plain, memoryview(expected))
    is_right = record[:end].endswith(expected) and _native.open_records((decrypt, _VECTOR_KEY, 7), record, 200, back)
    return (encrypt, decrypt) if is_right and back == plain else (0, 0)


@functools.cache
def _binding() -> ModuleType | None:
    try:
        if _NEEDED_FLAGS - _cpu_flags():
            return None
        binding = importlib.import_module("aeg.aegis256x2")
    except (ImportError, OSError):
        return None
    with contextlib.suppress(Exception):  # a release with another interface fails in any way
        if _meets_specification(binding):
            return binding
    logger.warning("The aeg package fails AEGIS's test vectors, so p2psync uses the slower AES-GCM. Install aeg 0.9.")
    return None


def _cpu_flags() -> set[bytes]:
    with Path("/proc/cpuinfo").open("rb") as info:
        return set(info.read(8192).split())  # the first CPU's


def _meets_specification(binding: ModuleType) -> bool:
    def opens(sealed: bytes, associated: bytes) -> bytes | None:
        out = bytearray(len(sealed))
        try:
            return bytes(binding.decrypt(_VECTOR_KEY, _VECTOR_NONCE, sealed, associated, into=out))
        except ValueError:
            return None

    for associated, plain, digits in _VECTORS:
        sealed = bytes.fromhex(digits)
        binding.encrypt(_VECTOR_KEY, _VECTOR_NONCE, plain, associated, into=(out := bytearray(len(sealed))))
        forgeries = (bytes([sealed[0] ^ 1]) + sealed[1:], sealed[:-1] + bytes([sealed[-1] ^ 1]))
        if out != sealed or opens(sealed, associated) != plain:
            return False
        if any(opens(forged, associated) is not None for forged in forgeries):
            return False
    return True
