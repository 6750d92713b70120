"""Where a fetched checkpoint goes. It is built in a hidden folder beside its place, then renamed."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._text import printable

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Output:
    """The place for one checkpoint. What is there already stays whole until `commit` replaces it."""

    def __init__(self, path: Path, *, replace: bool) -> None:
        self.format = names.format_of(path)
        # A link to a folder is followed. A link to a file is replaced, as it may point into a hub cache.
        self.path = path.parent.resolve() / path.name if self.format else path.resolve()
        self._replace = replace
        # model.pt and model.safetensors share this, so a fetch refused as one resumes as the other.
        stem = self.path.stem if self.format else self.path.name
        self._work = self.path.parent / f".{stem}.p2psync"
        self._staging = self._work / "staging"
        self.cache = self._work / "cache"
        self.staged = self._staging / path.name if self.format else self._staging / "folder"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the hidden folder. It outlives the block only after a failure that left data in it."""
        self.check()
        try:
            self._work.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(
                f"cannot write in {printable(self.path.parent)}: {error.strerror}. Give another output."
            ) from None
        with (self._work / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(
                    f"another p2psync fetch is using {printable(self._work)}. Wait for it, or give the "
                    "output another name."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
            shutil.rmtree(self._staging, ignore_errors=True)  # a killed fetch leaves it behind
            self._staging.mkdir()
            try:
                yield
            except BaseException:
                resumable = any(path.is_file() and path.stat().st_size for path in self.cache.rglob("*"))
                shutil.rmtree(self._staging if resumable else self._work, ignore_errors=True)
                raise
            shutil.rmtree(self._work, ignore_errors=True)

    def check(self, incoming: Collection[str] | None = None) -> None:
        """Refuse if `commit` would lose anything. `incoming` is a folder's files, once they are known."""
        shown = printable(self.path)
        if not os.path.lexists(self.path):
            return
        if self.path.is_dir() != (self.format is None):
            found, wanted = ("a folder", "a file") if self.format else ("a file", "a folder")
            raise CheckpointError(f"{shown} is {found}, but its name asks for {wanted}. Give another output.")
        if self.format is None and (self.path.is_mount() or self.path == Path.cwd()):
            raise CheckpointError(
                f"{shown} is in use as a mount point or the current folder, so it cannot be replaced. "
                f"Give a new folder inside it, such as {printable(self.path / 'model')}."
            )
        if not self._replace and (self.format or any(self.path.iterdir())):
            raise CheckpointError(f"{shown} exists. Give another output, or --force to replace it.")
        if self.format is None and incoming is not None and (lost := _files(self.path) - set(incoming)):
            raise CheckpointError(
                f"replacing {shown} would lose files that the peer's folder lacks: {names.listed(lost)}. "
                "Move them away, or give another output."
            )

    def commit(self) -> None:
        """Move what was written at `staged` into place, in one step."""
        self.check(None if self.format else _files(self.staged))  # hours may have passed
        if self.path.exists():
            shutil.copymode(self.path, self.staged)
        if self.format or not self.path.exists():
            self.staged.replace(self.path)
        elif not _exchange(self.staged, self.path):
            # The old folder waits in plain sight, where it survives a kill between the two renames.
            old = self.path.rename(f"{self.path}.old-{secrets.token_hex(4)}")
            try:
                self.staged.rename(self.path)
            except BaseException:
                old.rename(self.path)
                raise
            shutil.rmtree(old)
        _sync_folder(self.path.parent)  # the cache is about to go


def _files(folder: Path) -> set[str]:
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return {entry.relative_to(folder).as_posix() for entry in entries}


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders atomically, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
