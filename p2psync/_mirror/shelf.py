"""The folder beside an output in which a follower keeps checkpoints that it has replaced."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from p2psync._checkpoints.keeping import Copy
from p2psync._mirror import moving


class Shelf:
    def __init__(self, output: Path) -> None:
        self._output = output
        self.path = output.with_name(f"{output.name}.kept")

    def path_of(self, copy: Copy) -> Path:
        return self.path / copy.place

    def present(self, copies: Iterable[Copy]) -> list[Copy]:
        """The user may have taken some away."""
        return [copy for copy in copies if os.path.lexists(self.path_of(copy))]

    def place_for(self, held: Copy) -> Copy:
        taken = os.listdir(self.path) if self.path.exists() else []
        numbers = (int(found[0]) for name in taken if (found := re.match(r"[0-9]+", name)))
        suffix = "" if self._output.is_dir() else self._output.suffix
        return held._replace(place=f"{max(numbers, default=0) + 1}-{held.origin.unit}-{held.origin.reached}{suffix}")

    def add(self, copy: Copy) -> Copy:
        """Keep the output's files under a second name. The output stays as it is."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        # Under its name only when it is whole.
        unfinished = self.path / ".unfinished"
        self._delete(unfinished, moving.stamps_of(unfinished))
        for path, _, _ in copy.stamps:
            moving.link_or_copy(self._output / path, unfinished / path)
        with contextlib.suppress(OSError):
            os.chmod(unfinished, self._output.stat().st_mode)
        moving.sync_folders(unfinished)
        try:
            unfinished.rename(self.path_of(copy))
        except OSError:  # a file system that cannot rename folders
            moving.move_over(unfinished, self.path_of(copy), ())
        moving.sync_folders(self.path, below=False)
        return copy._replace(stamps=moving.stamps_of(self.path_of(copy)))

    def remove(self, copy: Copy) -> None:
        """Files that the user has added or changed stay."""
        self._delete(self.path_of(copy), copy.stamps & moving.stamps_of(self.path_of(copy)))

    def _delete(self, place: Path, stamps: Iterable[tuple[str, int, int]]) -> None:
        for path, _, _ in stamps:
            (place / path).unlink()
        for folder, _, _ in os.walk(place, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
