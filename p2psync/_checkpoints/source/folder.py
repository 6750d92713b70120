"""Finding a checkpoint's files, and opening them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.source.naming import holds_weights, role
from p2psync._errors import shortage
from p2psync._store.files.held import HeldFile
from p2psync._text import printable


@dataclass
class Folder:
    """A checkpoint's files by their relative paths. A single file is a folder with only that in it."""

    root: Path
    is_file: bool = False
    files: dict[str, HeldFile] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each, the rest of a sentence about it, and the remedy."""
    left_out: list[str] = field(default_factory=list)
    """Hidden or excluded. A folder ends in a slash."""
    excluded: list[str] = field(default_factory=list)
    modes: dict[str, int] = field(default_factory=dict)
    """Of the folders. The top one has the empty path."""
    asked_for: set[str] = field(default_factory=set)
    """The files that the user has named, which are shared whatever they hold."""
    exclude: Sequence[str] = ()
    is_live: bool = False
    """A running job saves to it, and a backup of what it saves is better than none."""

    def show(self, path: str) -> str:
        return printable(self.root if self.is_file else self.root / path)


def open_folder(
    root: Path, exclude: Sequence[str] = (), secrets: Sequence[str] = (), paths: Iterable[str] | None = None
) -> Folder:
    """`paths` are the files that belong to the checkpoint, if not all do."""
    if root.is_file():
        name = root.name if names.stays_inside(root.name) else f"model{root.suffix[:16]}"
        name = name if names.stays_inside(name) else "model"
        return Folder(root, True, {name: HeldFile.open(root)}, asked_for={name})
    if not root.is_dir():
        raise CheckpointError(f"{printable(root)} is not a file or a folder. Check the path.")
    folder = Folder(root, exclude=exclude)
    for path in walk(root, lambda inner: names.matches(inner, exclude)) if paths is None else sorted(paths):
        if any(_is_named(root, path, secret) for secret in secrets):
            folder.asked_for.add(path)
        if names.matches(path, exclude):
            folder.excluded.append(path)
        hidden = names.is_hidden(path) and path not in folder.asked_for
        if path.endswith("/") or hidden or folder.excluded[-1:] == [path]:
            folder.left_out.append(path)
        elif not names.stays_inside(path):
            folder.unreadable[path] = "has a name that cannot travel. Rename it, or move it nearer the top"
        else:
            try:
                folder.files[path] = HeldFile.open(root / path)
            except OSError as error:
                if lack := shortage(error):
                    raise lack from None
                folder.unreadable[path] = (
                    f"cannot be read ({error.strerror}). Mend that"
                    if (root / path).is_file()
                    else "is a broken link or not a file. Restore or remove it"
                )
    for inner in {"", *(str(parent) for path in folder.files for parent in Path(path).parents[:-1])}:
        folder.modes[inner] = (root / inner).stat().st_mode & 0o777
    return folder


def _is_named(root: Path, path: str, name: str) -> bool:
    """By its own name, by its path in the folder, or as the shell would complete it. A pattern names nothing."""
    if holds_weights(path) and role(name) == role(path):  # each save has other numbers in its name
        return True
    return name in (path, os.path.basename(path)) or os.path.abspath(name) == os.path.abspath(root / path)


def walk(root: Path, is_excluded: Callable[[str], bool]) -> Iterator[str]:
    """Each file's relative path, and with a closing slash each folder that is not entered.

    Links to files count as files, since a hub snapshot consists of them.
    """

    def visit(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:  # it cannot be read, or has just been deleted
            if isinstance(error, PermissionError) and not prefix:
                raise
            yield from [prefix] if prefix else []
            return
        for entry in entries:
            path = prefix + entry.name
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                yield path
            elif entry.name.startswith(".") or is_excluded(path) or not _is_worth_entering(Path(entry), above):
                yield f"{path}/"
            else:
                yield from visit(Path(entry), f"{path}/", above | {Path(entry).resolve()})

    return visit(root, "", frozenset([root.resolve()]))


def _is_worth_entering(folder: Path, above: frozenset[Path]) -> bool:
    """A link is followed only to weights, so that it neither loops nor shares a data set."""
    if not folder.is_symlink():
        return True
    with contextlib.suppress(OSError):
        inside = os.listdir(folder)
        target = folder.resolve()
        related = any(target.is_relative_to(other) or other.is_relative_to(target) for other in above)
        return not related and any(map(names.is_torch_weights, inside))
    return False
