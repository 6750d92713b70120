"""Reading the newest whole checkpoint in a folder that training keeps writing to. The `Lookout` decides which."""

from __future__ import annotations

import contextlib
import logging
import posixpath
from collections.abc import Callable
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.source import memory
from p2psync._checkpoints.source.folder import Folder
from p2psync._checkpoints.source.lookout import Lookout
from p2psync._checkpoints.source.progress import progress_of
from p2psync._checkpoints.source.saves import DEEPSPEED_MARK, Save, Stamp, find_saves
from p2psync._errors import SyncError
from p2psync._mirror.files import Files, find, follow_links
from p2psync._mirror.listing import FILE, MAX_NAME_BYTES, parent, parents, part
from p2psync._mirror.scan import Scan
from p2psync._mirror.source import Rules, examine, open_folder
from p2psync._store.files.held import Changed
from p2psync._text import printable

_log = logging.getLogger("p2psync")


class Watcher:
    def __init__(self, root: Path, rules: Rules) -> None:
        self._root, self._rules = root, rules
        self._is_file = root.is_file()
        self._top, self._found = root, Scan({}, [], {})  # at the last look
        self._file = memory.path_for(root, rules.exclude)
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

    def poll(self, clock: Callable[[], float], offer: Callable[[Files], object]) -> Files | None:
        """Offer a checkpoint that is newer than the last, if there is one. `clock` tells the time of day."""
        saves = self._saves()
        top, found = self._top, self._found
        try:
            for save in self._lookout.candidates(saves, clock()):
                try:
                    if (files := self._read(save, top, found)) is None:
                        break
                    assert files.checkpoint is not None
                    files.origin = origin = self._lookout.origin(save, progress := progress_of(save, files.checkpoint))
                    offer(files)
                except Changed:
                    break
                except (CheckpointError, SyncError, OSError) as error:
                    self._lookout.refuse(save, str(error))
                else:
                    self._lookout.accept(save, progress, origin)
                    return files
            return None
        finally:
            self._remember()

    def _read(self, save: Save, top: Path, found: Scan) -> Files | None:
        """None if it has changed since it was listed. A single file is a folder too, so it can keep its name."""
        files, folder = self._open(save, top, found)
        # Once its files are open, rotation can take nothing from it. Before, it may have been at work.
        if not any((one.name, one.weights) == (save.name, save.weights) for one in self._saves()):
            return None
        if any(files.held[path].has_changed for path in (*save.along, *save.weights)):
            return None
        examine(files, folder, self._rules)
        assert files.checkpoint is not None
        # Elsewhere a file that is empty or unusable may be a stray. This one is what makes the save new.
        last = max(save.weights, key=lambda path: save.weights[path].modified)
        is_good = last in files.held and save.weights[last].size
        if not (self._is_file or is_good or last in files.checkpoint.withheld):
            raise CheckpointError(f"{folder.show(last)} is cut short or cannot be read. Save it again.")
        return files

    def _open(self, save: Save, top: Path, found: Scan) -> tuple[Files, Folder]:
        """With what is no file beside its files, since a checkpoint may need that."""
        base, homes = save.base, set(map(parent, save.files))
        below = {path[len(base) :]: entry for path, entry in found.listing.items() if f"{path}/".startswith(base)}
        paths, is_whole_folder = {*save.files, *save.along}, save.name == base.rstrip("/")
        if is_whole_folder:
            filled = parents(below)
            others = (path for path, entry in below.items() if entry.kind is not FILE or names.is_hidden(path))
            paths |= {path for path in others if parent(path) in homes and path not in filled}
        left_out = [path[len(base) :] for path in found.left_out if path.startswith(base)]
        left_out = [path for path in left_out if parent(path.rstrip("/")) in homes]
        excluded = [path for path in left_out if self._is_excluded(base + path)]
        listing = part(below, paths)
        for above in parents([base.rstrip("/")]):  # a private run has private checkpoints
            listing[""] = listing[""]._replace(mode=listing[""].mode & (found.listing[above].mode | 0o7700))
        own = Scan(listing, left_out if is_whole_folder else excluded, {})
        follow_links(top / base, own, lambda path: self._skips(base + path), as_files=True)  # to the rest of the run
        files, folder = open_folder(top / base, own, self._rules)
        folder.is_live, folder.excluded = True, excluded
        if self._is_file:
            folder.root, folder.is_file, folder.asked_for = self._root, True, {self._root.name}
        return files, folder

    def _saves(self) -> list[Save]:
        try:
            self._top, self._found = find(self._root, self._skips, links_as_files=True)
        except (CheckpointError, FileNotFoundError):  # it is being replaced
            return []
        listing, tags = {}, {}
        for path, entry in self._found.listing.items():
            if entry.kind is FILE and not (names.is_hidden(path) and self._rules.hidden and not self._is_file):
                listing[path] = Stamp(entry.size, entry.modified)
                if posixpath.basename(path) == DEEPSPEED_MARK:
                    with contextlib.suppress(OSError, ValueError), open(self._top / path) as file:
                        tags[path] = file.read(MAX_NAME_BYTES).strip()
        return [Save(self._root.name, "", "", listing, listing)] if self._is_file else find_saves(listing, tags)

    def _skips(self, path: str) -> bool:
        return self._is_excluded(path) or self._rules.hides(self._root, path)

    def _is_excluded(self, path: str) -> bool:
        """A pattern's path may start at a checkpoint too, unless a slash before it ties it to the watched folder."""
        parts, loose = path.split("/"), [pattern for pattern in self._rules.exclude if not pattern.startswith("/")]
        inner = ("/".join(parts[start:]) for start in range(1, len(parts)))
        return names.matches(path, self._rules.exclude) or any(names.matches(rest, loose) for rest in inner)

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
