"""Frames, and the encrypted records that they carry once the handshake is over."""

from __future__ import annotations

import struct

from p2psync import _native
from p2psync._wire.aegis import Aegis, addresses
from p2psync._wire.noise import TAG_BYTES, CipherState, Garbled

# The length, then its complement. Without that check, a damaged length would leave the reader waiting for
# bytes that never come.
_HEADER = struct.Struct(">II")
HEADER_BYTES = _HEADER.size
OVERHEAD = HEADER_BYTES + TAG_BYTES

# Of each record of a payload but the last. It is still in the CPU's cache when it is sent.
RECORD = 1 << 20
# TLS 1.3 allows an AES-GCM key about 360 GiB in records of 16 KiB. Long records use the margin up faster.
REKEY_BYTES = 1 << 30
# Shorter records stay with AES-GCM, which keeps the GIL for them. AEGIS would give it up, and a busy training
# thread would then keep it for 5 ms.
MIN_AEGIS_RECORD = 2 << 10


def header(length: int) -> bytes:
    return _HEADER.pack(length, length ^ 0xFFFFFFFF)


def frame(body: bytes) -> bytes:
    return header(len(body)) + body


def frame_length(data: bytes | bytearray | memoryview, limit: int) -> int:
    length, check = _HEADER.unpack(data)
    if length ^ check != 0xFFFFFFFF:
        raise Garbled("a damaged frame header")
    if length > limit:
        raise Garbled(f"a frame of {length:,} bytes where at most {limit:,} may come")
    return int(length)


def aegis_part(size: int) -> int:
    """How much of a payload lies in records that are long enough for AEGIS."""
    return size - size % RECORD if size % RECORD < MIN_AEGIS_RECORD else size


class RecordCipher:
    """One direction of a connection. Both ends count its bytes, and so change keys at the same record.

    The two ciphers take their nonces from one count of records, so a record cannot be moved past one of the other's.
    """

    def __init__(self, cipher: CipherState, aegis: Aegis | None = None) -> None:
        self._cipher = cipher
        self._aegis = aegis
        self._used = 0
        self.is_native = bool(aegis and all(addresses()))
        """Whether the extension can seal and open its long records."""

    def seal(self, plain: bytes | memoryview, out: memoryview) -> int:
        """Write one framed record to the start of `out`, and return its length."""
        end = len(plain) + OVERHEAD
        out[:HEADER_BYTES] = header(end - HEADER_BYTES)
        if self._aegis and len(plain) >= MIN_AEGIS_RECORD:
            self._aegis.encrypt_into(self._cipher.next_count(), plain, out[HEADER_BYTES:end])
        else:
            self._cipher.encrypt_into(plain, out[HEADER_BYTES:end])
        self._count(len(plain))
        return end

    def open(self, sealed: memoryview, out: memoryview) -> int:
        """Decrypt a frame's body to the start of `out`, and return its length. A failure spoils `out`."""
        length = max(0, len(sealed) - TAG_BYTES)
        if self._aegis and length >= MIN_AEGIS_RECORD:
            self._aegis.decrypt_into(self._cipher.next_count(), sealed, out[:length])
        else:
            self._cipher.decrypt_into(sealed, out[:length])
        self._count(length)
        return length

    def open_payload(self, records: memoryview, out: memoryview) -> None:
        """Decrypt framed records into the whole of `out`. A failure spoils it."""
        done = aegis_part(len(out)) if self.is_native else 0
        if done:
            if not _native.open_records(self._for_native(addresses()[1]), records, RECORD, out[:done]):
                raise Garbled("a record failed authentication")
            self.skip(done)
        for start in range(done, len(out), RECORD):
            framed = records[start // RECORD * (RECORD + OVERHEAD) :][: RECORD + OVERHEAD]
            if framed[:HEADER_BYTES] != header(len(framed) - HEADER_BYTES):
                raise Garbled("a damaged frame header")
            self.open(framed[HEADER_BYTES:], out[start:])

    @property
    def sealer(self) -> tuple[int, bytes, int]:
        """What `_native.send_records` needs to seal the next records. They must then be counted with `skip`."""
        return self._for_native(addresses()[0])

    def skip(self, size: int) -> None:
        """Count the records of a payload that the extension has dealt with, or that nobody wants."""
        for start in range(0, size, RECORD):
            self._cipher.next_count()
            self._count(min(RECORD, size - start))

    def _for_native(self, function: int) -> tuple[int, bytes, int]:
        assert self._aegis is not None
        return function, self._aegis.key, self._cipher.count

    def _count(self, length: int) -> None:
        self._used += length
        if self._used >= REKEY_BYTES:
            self._cipher.rekey()
            self._used = 0
