"""Finding a checkpoint's files, and opening them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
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

    def show(self, path: str) -> str:
        return printable(self.root if self.is_file else self.root / path)


def open_folder(root: Path, exclude: Sequence[str] = (), only: Sequence[str] | None = None) -> Folder:
    """`only` names the entries of `root` that belong to the checkpoint, if not all do."""
    if root.is_file():
        name = root.name if names.stays_inside(root.name) else f"model{root.suffix[:16]}"
        return Folder(root, True, {name if names.stays_inside(name) else "model": HeldFile.open(root)})
    if not root.is_dir():
        raise CheckpointError(f"{printable(root)} is not a file or a folder. Check the path.")
    folder = Folder(root)
    for path in walk(root, exclude, only):
        if names.matches(path, exclude):
            folder.excluded.append(path)
        if path.endswith("/") or names.is_hidden(path) or folder.excluded[-1:] == [path]:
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
    return folder


def walk(root: Path, exclude: Sequence[str] = (), only: Sequence[str] | None = None) -> Iterator[str]:
    """Each file's relative path, and with a closing slash each folder that is not entered.

    Links to files count as files, since a hub snapshot consists of them.
    """

    def visit(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        for name in sorted(os.listdir(folder) if prefix or only is None else only):
            entry, path = folder / name, prefix + name
            if not os.path.isdir(entry):
                yield path
            elif name.startswith(".") or names.matches(path, exclude) or not _is_worth_entering(entry, above):
                yield f"{path}/"
            else:
                yield from visit(entry, f"{path}/", above | {entry.resolve()})

    return visit(root, "", frozenset([root.resolve()]))


def _is_worth_entering(folder: Path, above: frozenset[Path]) -> bool:
    """A link is followed only to weights, so that it neither loops nor shares a data set."""
    with contextlib.suppress(OSError):
        inside = os.listdir(folder)
        target = folder.resolve()
        related = any(target.is_relative_to(other) or other.is_relative_to(target) for other in above)
        return not folder.is_symlink() or (not related and any(map(names.is_torch_weights, inside)))
    return False
