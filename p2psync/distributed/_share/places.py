"""Where a shared folder's own files lie: beside it, since scripts list it, test it for being empty, and delete it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import time
from pathlib import Path

from p2psync._errors import Blame, SyncError
from p2psync._mirror.listing import WORK
from p2psync._native import Descriptor
from p2psync._text import printable

# The mirror neither lists nor writes such a name.
INSIDE = f".share{WORK}"


def _can_lie_beside(root: Path) -> bool:
    """Files are renamed between the two. The kernel refuses that across mounts before it looks for the file."""
    if not root.exists():
        return True
    try:
        os.rename(root.parent / f"{INSIDE}-none", root / f"{INSIDE}-none")
    except OSError as error:
        return error.errno == errno.ENOENT and os.access(root.parent, os.W_OK)
    return False


def _make(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")


class Places:
    """Holds a lock until `close`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.parent.mkdir(parents=True, exist_ok=True)
        if _can_lie_beside(root):
            self.work, self._aside = root.parent / f".{root.name}.share{WORK}", root.parent / f"{root.name}.aside"
        else:
            self.work, self._aside = root / INSIDE / "work", root / INSIDE / "aside"
        _make(self.work)
        self._lock = Descriptor(os.open, self.work, os.O_RDONLY)
        try:
            fcntl.flock(self._lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise SyncError(
                f"another launcher shares {printable(root)} already. Give each machine a folder of its own, or if they "
                "have this one in common, leave out --share.",
                blame=Blame.LOCAL,
            ) from None
        self.files, self._mark = self.work / "files", self.work / "unfinished"
        shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir()
        self.unfinished_since = self._mark.stat().st_mtime_ns if self._mark.exists() else 0
        """When a job began whose launcher was killed, and so may have left half a checkpoint. Or else 0."""

    def note_start(self) -> None:
        """Ranks are about to write."""
        self._mark.touch()

    def new_aside(self) -> Path:
        _make(self._aside)
        name = time.strftime("%Y-%m-%d_%H.%M.%S")
        while (self._aside / name).exists():
            name += "+"
        (self._aside / name).mkdir()
        return self._aside / name

    def close(self, *, is_sound: bool) -> None:
        shutil.rmtree(self.work if is_sound or not self._mark.exists() else self.files, ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.root / INSIDE).rmdir()
        self._lock.close()
