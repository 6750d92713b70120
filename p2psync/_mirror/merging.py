"""Moving staged files into a folder one by one. It can be stopped anywhere, and begun again."""

from __future__ import annotations

import bisect
import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from p2psync._checkpoints.order import Turn, turn_of
from p2psync._mirror import moving
from p2psync._mirror.listing import FOLDER, LINK, WORK, Entry, parent, parents, within
from p2psync._mirror.scan import scan
from p2psync._mirror.staging import dress, set_mode
from p2psync._native import Descriptor
from p2psync._store.files.root import Cursor, Root


def merge(staging: Root, top: Root, aside: Path, remove: Collection[str]) -> None:
    """`remove` may name folders, which go only if they are empty. `aside` takes old files that must make way."""
    with Cursor(staging) as source, Cursor(top) as target:
        try:
            _Merge(staging, source, target, remove).run(aside)
        except OSError as error:
            raise OSError(error.errno, error.strerror, top.path / (error.filename or "")) from None


class _Merge:
    def __init__(self, staging: Root, source: Cursor, target: Cursor, remove: Collection[str]) -> None:
        self._source, self._target = source, target
        self._staged = scan(staging).listing
        self._remove, self._in_order = set(remove), sorted(remove)

    def run(self, aside: Path) -> None:
        for folder in sorted(parents([*self._staged, *self._remove])):
            if (found := self._target.stat(folder)) and stat.S_ISDIR(found.st_mode) and found.st_mode & 0o700 != 0o700:
                set_mode(self._target, folder, found.st_mode | 0o700)
        new_folders, files = self._divide()
        turns = {path: turn_of(path) for path in files}
        self._withdraw(turns, len(files) + len(new_folders), aside)
        for path in within(self._staged, set(itertools.filterfalse(self._move_folder, new_folders))):
            if (entry := self._staged[path]).kind is FOLDER:
                above, name = self._target.at(path)
                os.mkdir(name, entry.mode, dir_fd=above)
            else:
                turns[path] = turn_of(path)
        for path in sorted(turns, key=turns.__getitem__):
            self._move(path)
        self._delete(self._remove)

    def _divide(self) -> tuple[list[str], list[str]]:
        """The topmost folders that the target lacks, and the files that lie in none of those."""
        new_folders, files, there = [], [], {""}
        for path, entry in self._staged.items():
            if not path or parent(path) not in there:
                continue
            if entry.kind is not FOLDER:
                files.append(path)
            elif self._is_folder(path):
                there.add(path)
            else:
                new_folders.append(path)
        return new_folders, files

    def _is_folder(self, path: str) -> bool:
        return (found := self._target.stat(path)) is not None and stat.S_ISDIR(found.st_mode)

    def _withdraw(self, turns: dict[str, Turn], moves: int, aside: Path) -> None:
        """Old weights and marks go before anything new comes, so that no moment shows a mix that could be loaded."""
        homes = {parent(path) for path, turn in turns.items() if turn in (Turn.STATE, Turn.WEIGHTS)}
        stale = {path: turn for path in self._remove if parent(path) in homes and (turn := turn_of(path))}
        if not homes or moves + len(stale) < 2:
            return
        old = {path: turn for path, turn in turns.items() if turn} | stale
        aside.mkdir(exist_ok=True)
        for number, path in enumerate(sorted(old, key=old.__getitem__, reverse=True)):
            if self._target.stat(path) is not None and not self._is_folder(path):
                folder, name = self._target.at(path)
                try:  # to free a large file's blocks takes a while
                    os.rename(name, aside / str(number), src_dir_fd=folder)
                except OSError:
                    os.unlink(name, dir_fd=folder)

    def _move_folder(self, path: str) -> bool:
        """False where it cannot be moved whole."""
        if self._target.stat(path) is not None:
            moving.remove(self._target, path, LINK)
        with contextlib.suppress(OSError):
            self._rename(path)
            return True
        return False

    def _move(self, path: str) -> None:
        try:
            try:
                self._rename(path)
            except IsADirectoryError:
                first, end = (bisect.bisect_left(self._in_order, path + edge) for edge in "/0")  # 0 follows the slash
                self._delete([path, *self._in_order[first:end]])
                self._rename(path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise OSError(error.errno, error.strerror, path) from None
            self._carry(path, self._staged[path])
        self._remove.discard(path)

    def _rename(self, path: str) -> None:
        (source, name), (target, _) = self._source.at(path), self._target.at(path)
        os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)

    def _carry(self, path: str, entry: Entry) -> None:
        """To another file system, which is mounted inside the target."""
        (source, name), (target, _) = self._source.at(path), self._target.at(path)
        temporary = f".part{WORK}"
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=target)
        if entry.kind is LINK:
            os.symlink(entry.target, temporary, dir_fd=target)
        else:
            with (
                Descriptor(os.open, temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target) as new,
                Descriptor(os.open, name, os.O_RDONLY, dir_fd=source) as old,
                open(new, "wb", closefd=False) as out,
                open(old, "rb", closefd=False) as file,
            ):
                shutil.copyfileobj(file, out)
                out.flush()
                os.fsync(new)
        dress(self._target, f"{parent(path)}/{temporary}".removeprefix("/"), entry)
        os.rename(temporary, name, src_dir_fd=target, dst_dir_fd=target)
        os.unlink(name, dir_fd=source)

    def _delete(self, paths: Collection[str]) -> None:
        """A checkpoint's marks go first, and a folder after what it holds."""
        folders = {path for path in paths if self._is_folder(path)}
        for path in sorted(set(paths) - folders, key=lambda path: (-turn_of(path), path)):
            if self._target.stat(path) is not None:
                moving.remove(self._target, path, LINK)
        for path in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                moving.remove(self._target, path, FOLDER)
        self._target.forget()
