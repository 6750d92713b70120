"""Reaching what lies under a folder, at any depth. Paths are relative, with `/` between their names."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Self

from p2psync._native import Descriptor

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
# This many characters are within PATH_MAX, at four bytes each.
SHORT_PATH = 1000
# A cursor keeps this many of the folders above it open.
_LEVELS = 16


class Root:
    """It stays with the folder if that is renamed. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = Descriptor(os.open, path, _FOLDER)

    @property
    def fd(self) -> int:
        return self._folder.fd

    def open(self, path: str, flags: int, mode: int = 0o666) -> Descriptor:
        """Links on the way are followed."""
        if len(path) <= SHORT_PATH:
            return Descriptor(os.open, path or ".", flags, mode, dir_fd=self.fd)
        with Cursor(self, follows_links=True) as cursor:
            folder, name = cursor.at(path)
            return Descriptor(os.open, name, flags, mode, dir_fd=folder)


class Cursor:
    """For one thread. It passes through no link, and is quick where each path is near the last."""

    def __init__(self, root: Root, *, follows_links: bool = False) -> None:
        self._root = root
        self._flags = _FOLDER | (0 if follows_links else os.O_NOFOLLOW)
        self._open: list[tuple[str, Descriptor]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()

    def forget(self) -> None:
        """A folder that it has passed through may have been moved."""
        self._open.clear()

    def at(self, path: str) -> tuple[int, str]:
        """The folder that holds it, good until the next call, and its name there."""
        above, _, name = path.rpartition("/")
        return self.folder(above), name or "."

    def folder(self, path: str) -> int:
        chain = self._open
        if chain and chain[-1][0] == path:
            return chain[-1][1].fd
        while chain and not f"{path}/".startswith(f"{chain[-1][0]}/"):
            chain.pop()
        reached, folder = chain[-1] if chain else ("", self._root._folder)
        for name in filter(None, path[len(reached) :].split("/")):
            folder = Descriptor(os.open, name, self._flags, dir_fd=folder.fd)
            chain.append((reached := f"{reached}/{name}" if reached else name, folder))
            del chain[:-_LEVELS]
        return folder.fd

    def stat(self, path: str) -> os.stat_result | None:
        """Of a link itself. None if nothing is there."""
        try:
            folder, name = self.at(path)
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise
