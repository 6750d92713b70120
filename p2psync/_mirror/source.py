"""A file or a folder as `serve` offers it: examined, without its secrets, and refused if it is half a checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from p2psync import _limits
from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.source.folder import Folder
from p2psync._checkpoints.source.naming import holds_weights, role
from p2psync._checkpoints.source.read import Unfinished, read_folder, refuse_a_mix
from p2psync._mirror.files import Files, find
from p2psync._mirror.listing import LINK, OTHER, parents
from p2psync._mirror.scan import Scan
from p2psync._store.files.held import Changed

# A checkpoint is copied if it takes at most this share of the memory that is available.
EASY_SHARE = 0.5
# Small files are copied in any case, up to this much in all: logs and settings are often rewritten.
_SMALL_FILE_BYTES, _SMALL_FILES_BYTES = 1 << 20, 32 << 20


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What is shared."""

    exclude: Sequence[str] = ()
    secrets: Sequence[str] | None = ()
    """The files that are shared whatever they hold. None means all."""
    hidden: bool = False
    unfinished: bool = False
    memory_share: float = EASY_SHARE

    def asks_for(self, top: Path, path: str) -> bool:
        """By its own name, by its path in the folder, or as the shell would complete it. A pattern names nothing."""
        return self.secrets is None or any(
            name in (path, os.path.basename(path))
            or os.path.abspath(name) == os.path.abspath(top / path)
            or (holds_weights(path) and role(name) == role(path))  # each save has other numbers in its name
            for name in self.secrets
        )

    def hides(self, top: Path, path: str) -> bool:
        return not self.hidden and names.is_hidden(path) and not self.asks_for(top, path)


def read_source(path: Path, rules: Rules = Rules()) -> Files:
    def skip(inner: str) -> bool:
        return names.matches(inner, rules.exclude) or rules.hides(path, inner)

    top, found = find(path, skip, links_as_files=True)
    files, folder = open_folder(top, found, rules)
    if not path.is_dir():
        folder.root, folder.is_file, folder.asked_for = path, True, {path.name}
        files.name, files.is_folder = path.name, False
    folder.excluded = [inner for inner in found.left_out if names.matches(inner, rules.exclude)]
    try:
        examine(files, folder, rules)
        if files.checkpoint is not None and not rules.unfinished:
            refuse_a_mix(folder, files.checkpoint)
    except Unfinished as error:
        raise Unfinished(f"{error} To serve it as it is, give --unfinished.") from None
    return files


def open_folder(top: Path, found: Scan, rules: Rules) -> tuple[Files, Folder]:
    """Once its files are open, they may be renamed or deleted."""
    files = Files.open(top, {path: entry for path, entry in found.listing.items() if entry.kind is not OTHER}, least=0)
    folder = Folder(top, files=files.held, left_out=list(found.left_out), exclude=rules.exclude)
    folder.asked_for = {path for path in files.held if rules.secrets != () and rules.asks_for(top, path)}
    folder.links = {path for path in files.held if holds_weights(path) and os.path.islink(top / path)}
    folder.left_out += [f"{path}/" for path in found.unreadable]
    folder.unreadable = {
        path: "is a broken link or not a file. Restore or remove it"
        for path, entry in found.listing.items()
        if entry.kind is OTHER or (entry.kind is LINK and not os.path.isdir(top / path))
    }
    return files, folder


def examine(files: Files, folder: Folder, rules: Rules) -> None:
    """Leave only what may be shared. It is copied to memory if it fits easily."""
    fits = sum(file.size for file in files.held.values()) <= rules.memory_share * _limits.memory_available()
    room = _SMALL_FILES_BYTES
    for file in files.held.values():
        if fits or file.size <= min(_SMALL_FILE_BYTES, room):
            room -= file.size
            with contextlib.suppress(Changed):  # its next read fails too
                file.copy_to_memory()
    files.checkpoint = checkpoint = read_folder(folder, unfinished=rules.unfinished)
    refused = files.held.keys() - checkpoint.files.keys()
    files.listing = {path: entry for path, entry in files.listing.items() if path not in refused}
    files.skipped = sorted({*folder.left_out, *refused, *(folder.unreadable.keys() - files.listing.keys())})
    files.held = checkpoint.files


def flaw_of(top: Path, paths: Collection[str]) -> str:
    """Why these files of a folder are not a whole checkpoint. Empty if they are."""
    try:
        above = parents(paths)
        _, found = find(top, lambda path: path not in paths and path not in above, links_as_files=True)
        _, folder = open_folder(top, Scan(found.listing, [], {}), Rules(secrets=None))
        folder.is_live = True
        read_folder(folder)
    except (CheckpointError, OSError) as error:
        return str(error)
    return ""
