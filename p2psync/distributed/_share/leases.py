"""The kernel's file leases: they tell that a file is open for writing, and hold up whoever opens it so."""

from __future__ import annotations

import fcntl
import os
import signal
import tempfile
from pathlib import Path

from p2psync._native import Descriptor


def lease(path: Path) -> Descriptor | None:
    """A descriptor that holds a read lease, or None if there is none to be had.

    Raises `BlockingIOError` if a process has the file open for writing.
    """
    file = Descriptor(os.open, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        fcntl.fcntl(file.fd, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, where SIGIO would kill
        fcntl.fcntl(file.fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise
        return None
    return file


def is_wanted(file: Descriptor) -> bool:
    """Whether a process waits to write the leased file. The kernel lets it after 45 s."""
    return fcntl.fcntl(file.fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def is_being_written(path: Path) -> bool:
    try:
        if (file := lease(path)) is not None:
            file.close()
    except BlockingIOError:
        return True
    except (FileNotFoundError, PermissionError):
        pass
    return False


def are_told_apart(folder: Path) -> bool:
    """Whether `is_being_written` can be believed there. NFS refuses every lease as if for a writer."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        path = Path(file.name)
    try:
        return not is_being_written(path)
    finally:
        path.unlink()
