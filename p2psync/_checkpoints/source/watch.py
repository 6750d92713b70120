"""Reading the newest whole checkpoint in a folder that training keeps writing to. The `Lookout` decides which."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import posixpath
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.layout import Origin
from p2psync._checkpoints.source import memory
from p2psync._checkpoints.source.folder import Folder, open_folder, walk
from p2psync._checkpoints.source.lookout import Lookout
from p2psync._checkpoints.source.progress import progress_of
from p2psync._checkpoints.source.read import Checkpoint, read_folder
from p2psync._checkpoints.source.saves import DEEPSPEED_MARK, Save, Stamp, find_saves
from p2psync._errors import SyncError
from p2psync._store.files.held import Changed
from p2psync._text import printable

_log = logging.getLogger("p2psync")


class Watcher:
    def __init__(self, root: Path, exclude: Sequence[str], share: float, secrets: Sequence[str] = ()) -> None:
        self._root, self._exclude, self._share, self._secrets = root, exclude, share, secrets
        self._is_file = root.is_file()
        self._unlisted: list[str] = []  # hidden, excluded or no file, at the last look
        self._file = memory.path_for(root, exclude)
        self._stored = b""
        with contextlib.suppress(OSError):
            if self._saves():  # in an empty folder, a new job begins
                self._stored = self._file.read_bytes()
        self._lookout = Lookout(memory.decode(self._stored))
        self._has_warned = False
        self.withdraw = self._lookout.withdraw

    @property
    def newer(self) -> list[str]:
        """A sentence for each save that is newer than the last one offered, and why it is not offered."""
        return self._lookout.newer

    def poll(self, clock: Callable[[], float], offer: Callable[[Checkpoint], object]) -> Checkpoint | None:
        """Offer a checkpoint that is newer than the last, if there is one. `clock` tells the time of day."""
        saves = self._saves()
        try:
            for save in self._lookout.candidates(saves, clock()):
                try:
                    if (checkpoint := self._read(save)) is None:
                        break
                    origin = self._lookout.origin(save, progress := progress_of(save, checkpoint))
                    offer(checkpoint := _from(origin, checkpoint))
                except Changed:
                    break
                except (CheckpointError, SyncError, OSError) as error:
                    self._lookout.refuse(save, str(error))
                else:
                    self._lookout.accept(save, progress, origin)
                    return checkpoint
            return None
        finally:
            self._remember()

    def _read(self, save: Save) -> Checkpoint | None:
        """None if it has changed since it was listed."""
        if self._is_file:
            folder = open_folder(self._root)
            held = dict(zip(save.files, folder.files.values(), strict=True))
        else:
            folder = self._open(save)
            held = folder.files
        # Once its files are open, rotation can take nothing from it. Before, it may have been at work.
        if not any((one.name, one.weights) == (save.name, save.weights) for one in self._saves()):
            return None
        listed = {**save.along, **save.weights}
        if any((held[path].size, held[path].modified) != listed[path] for path in listed.keys() & held):
            return None
        checkpoint = read_folder(folder, self._share)
        # Elsewhere a file that is empty or unusable may be a stray. This one is what makes the save new.
        last = max(save.weights, key=lambda path: save.weights[path].modified)
        is_good = last in checkpoint.files and save.weights[last].size
        if not (self._is_file or is_good or last in checkpoint.withheld):
            raise CheckpointError(f"{folder.show(last)} is cut short or cannot be read. Save it again.")
        return checkpoint

    def _open(self, save: Save) -> Folder:
        """With what was not listed beside its files, since a checkpoint may need that."""
        homes = {posixpath.dirname(path) for path in save.files}
        below = (path.removeprefix(save.base) for path in self._unlisted if path.startswith(save.base))
        beside = [path for path in below if posixpath.dirname(path.rstrip("/")) in homes]
        excluded = [path for path in beside if self._is_excluded(save.base + path)]
        is_whole_folder = save.name == save.base.rstrip("/")
        paths = {*save.files, *save.along, *(set(beside) - set(excluded) if is_whole_folder else ())}
        folder = open_folder(self._root / save.base, secrets=self._secrets, paths=paths)
        folder.is_live = True
        folder.left_out += excluded
        folder.excluded += excluded
        for above in Path(save.base).parents if save.base else ():  # a private run has private checkpoints
            folder.modes[""] &= (self._root / above).stat().st_mode | 0o700
        return folder

    def _saves(self) -> list[Save]:
        listing, tags = {}, {}
        if self._is_file:
            with contextlib.suppress(OSError):
                only = {self._root.name: Stamp((found := self._root.stat()).st_size, found.st_mtime_ns)}
                return [Save(self._root.name, "", "", only, only)]
            return []
        root = f"{self._root}/"
        for path in (paths := list(walk(self._root, self._is_excluded))):
            if path.endswith("/") or self._is_excluded(path) or (names.is_hidden(path) and path not in self._secrets):
                continue
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG((found := os.stat(root + path)).st_mode):
                    listing[path] = Stamp(found.st_size, found.st_mtime_ns)
                    if posixpath.basename(path) == DEEPSPEED_MARK:
                        with open(root + path) as file:
                            tags[path] = file.read(names.MAX_NAME_BYTES).strip()
        self._unlisted = [path for path in paths if path not in listing]
        return find_saves(listing, tags)

    def _is_excluded(self, path: str) -> bool:
        """A pattern's path may start at a checkpoint too, unless a slash before it ties it to the watched folder."""
        parts, loose = path.split("/"), [pattern for pattern in self._exclude if not pattern.startswith("/")]
        inner = ("/".join(parts[start:]) for start in range(1, len(parts)))
        return names.matches(path, self._exclude) or any(names.matches(rest, loose) for rest in inner)

    def _remember(self) -> None:
        if (data := memory.encode(self._lookout.memory)) != self._stored:
            self._stored = data
            try:
                memory.write(self._file, data)
            except OSError as error:
                if not self._has_warned:
                    _log.warning(
                        "cannot write in %s: %s. After a restart, only the times of the files will show that a save "
                        "was cut short. Set XDG_CACHE_HOME to a folder that can be written.",
                        printable(self._file.parent),
                        error.strerror,
                    )
                self._has_warned = True


def _from(origin: Origin, checkpoint: Checkpoint) -> Checkpoint:
    """As a folder, a single file can be fetched under its own name too."""
    return dataclasses.replace(checkpoint, layout=dataclasses.replace(checkpoint.layout, folder=True, origin=origin))
