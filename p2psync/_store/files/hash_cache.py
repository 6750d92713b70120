"""The hashes of chunks that lie in files, kept so that a later command need not read those files again.

A file holds a magic, then a key and a hash for each chunk, then the digest of all that. A chunk's key is a digest of
where its bytes lie, in which files, with those files' inodes, sizes and times.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from p2psync._errors import Gone
from p2psync._format.manifest import HASH_BYTES, LARGE_TENSOR_BYTES, digest
from p2psync._packing import pack
from p2psync._store.files.extents import Extents
from p2psync._threads import Stop, for_each

_MAGIC = b"p2psync hashes 1"
KEY_BYTES = 16
_ENTRY_BYTES = KEY_BYTES + HASH_BYTES
# One file for each path that was served or fetched to, at 48 bytes for each megabyte of it.
_FILES_KEPT = 64


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "p2psync")


class HashCache:
    """It only saves time, so a folder that cannot be written and a damaged file are no errors."""

    def __init__(self, served: Path) -> None:
        self._path = cache_home() / "hashes-v1" / digest(os.fsencode(served.resolve()))[:KEY_BYTES].hex()
        self._lock = threading.Lock()
        self._used: dict[bytes, bytes] = {}
        self._stored: dict[bytes, bytes] = {}
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            if data.startswith(_MAGIC) and digest(data[:-HASH_BYTES]) == data[-HASH_BYTES:]:
                starts = range(len(_MAGIC), len(data) - HASH_BYTES, _ENTRY_BYTES)
                self._stored = {data[at : at + KEY_BYTES]: data[at + KEY_BYTES : at + _ENTRY_BYTES] for at in starts}

    def get(self, key: bytes) -> bytes | None:
        if (found := self._stored.get(key)) is not None:
            self._used[key] = found
        return self._used.get(key)

    def note(self, key: bytes, value: bytes) -> None:
        """The next `add` stores it."""
        self._used[key] = value

    def add(self, hashes: Mapping[bytes, bytes]) -> None:
        """Store these, with those that were asked for. The rest are of files that have changed."""
        with self._lock, contextlib.suppress(OSError):
            self._used |= hashes
            if self._used.keys() <= self._stored.keys():
                return os.utime(self._path)
            data = _MAGIC + b"".join(key + value for key, value in self._used.copy().items())
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(data + digest(data))
            os.replace(file.name, self._path)
            for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-_FILES_KEPT]:
                old.unlink()


def key_of(extents: Extents[Any], span: range) -> bytes | None:
    """None unless each of the files that hold this chunk has an `identity`."""
    places = [(start, size, file.identity, offset) for start, size, file, offset in extents.within(span)]
    known = all(place[2] for place in places)
    return digest(pack([len(span), places]))[:KEY_BYTES] if known else None


def hashes_of(extents: Extents[Any], spans: Sequence[range], cache: HashCache, stop: Stop) -> list[bytes]:
    """Only the chunks that the cache does not know are read. One that cannot be read has an empty hash."""
    keys = [key_of(extents, span) for span in spans]
    hashes = [(key and cache.get(key)) or b"" for key in keys]

    def look(number: int) -> None:
        with contextlib.suppress(Gone):
            if extents.read_into(spans[number], data := memoryview(bytearray(len(spans[number])))):
                hashes[number] = digest(data)
                if key := keys[number]:
                    cache.note(key, hashes[number])

    for_chunks([number for number, known in enumerate(hashes) if not known], spans, look, stop)
    return hashes


def for_chunks(numbers: Sequence[int], spans: Sequence[range], work: Callable[[int], None], stop: Stop) -> None:
    """Threads share the large chunks. Over many small files they would only queue for the GIL."""
    for_each([number for number in numbers if len(spans[number]) >= LARGE_TENSOR_BYTES], work, stop)
    for number in numbers:
        if len(spans[number]) < LARGE_TENSOR_BYTES:
            stop.check()
            work(number)
