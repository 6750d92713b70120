"""The files that the rules of completeness look at."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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
    links: Collection[str] = ()
    """The files that were reached through a link."""
    asked_for: Collection[str] = ()
    """The files that are shared whatever they hold."""
    exclude: Sequence[str] = ()
    is_live: bool = False
    """A running job saves to it, and a backup of what it saves is better than none."""

    def show(self, path: str) -> str:
        return printable(self.root if self.is_file else self.root / path)
