"""The contents of a shared folder's versions, kept beside it, where ranks neither delete nor overwrite them."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from p2psync._threads import Stop
from p2psync.distributed._share.index import Version

_BLOCK_BYTES = 4 << 20


class Stamp(NamedTuple):
    """Equal while a file is the same. Links and renames change its ctime, so that is left out."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> Stamp | None:
        try:
            found = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls(found.st_ino, found.st_size, found.st_mtime_ns)


def digest_of(path: Path, stop: Stop) -> bytes:
    hasher, block = blake3(), memoryview(bytearray(min(_BLOCK_BYTES, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            stop.check()
            hasher.update(block[:count])
    return hasher.digest()


def link_or_copy(source: Path, target: Path, *, copy: bool = False) -> None:
    """A mount may have no hard links."""
    if not copy:
        try:
            return os.link(source, target, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK):
                raise
    shutil.copy2(source, target)


class Vault:
    """A file here is a copy, or else a hard link, which takes no room but is spoilt by a write in place.

    Two paths never share one, so that a write to one cannot show in the other. Any thread may look, and one may change.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[tuple[str, bytes], tuple[Path, Stamp | None]] = {}
        self._by_digest: dict[bytes, set[str]] = {}

    def new_name(self) -> Path:
        return self.folder / secrets.token_hex(8)

    def put(self, version: Version, file: Path) -> None:
        """Takes over a file that has a `new_name`."""
        if earlier := self._files.get(key := (version.path, version.digest)):
            earlier[0].unlink(missing_ok=True)
        self._files[key] = file, Stamp.of(file)
        self._by_digest.setdefault(version.digest, set()).add(version.path)

    def get(self, version: Version) -> Path | None:
        file, stamp = self._files.get((version.path, version.digest), (None, None))
        return file if file is not None and Stamp.of(file) == stamp else None

    def twin(self, version: Version) -> tuple[str, Path] | None:
        """A path with these contents, the version's own if possible, and their file."""
        for path in (version.path, *self._by_digest.get(version.digest, set()).copy()):
            if file := self.get(version._replace(path=path)):
                return path, file
        return None

    def keep_only(self, versions: Iterable[Version]) -> None:
        for path, digest in self._files.keys() - {(version.path, version.digest) for version in versions}:
            with contextlib.suppress(FileNotFoundError):
                self._files.pop((path, digest))[0].unlink()
            self._by_digest[digest].discard(path)
            if not self._by_digest[digest]:
                del self._by_digest[digest]
