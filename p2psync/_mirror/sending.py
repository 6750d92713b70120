"""The sender of a copy: it keeps a file or a folder on offer as it is, whatever it holds."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.order import Turn, turn_of
from p2psync._mirror.files import Files, find, included, leaves, without_specials
from p2psync._mirror.listing import LINK
from p2psync._mirror.offering import Offering
from p2psync._store.files.held import Changed, HeldFile
from p2psync._store.files.root import Root
from p2psync._text import printable
from p2psync._threads import Stop

# After one file has changed under a transfer, those that were written this recently are likely to as well.
_RESTLESS_NS = 600 * 10**9
_RESTLESS_FILE_BYTES, _RESTLESS_BYTES = 16 << 20, 128 << 20
# A file that has spoilt this many offers is given up on. The pause lets a save come to its end.
_ATTEMPTS, _PAUSE_S = 8, 0.25


class Copy:
    def __init__(
        self,
        offering: Offering,
        path: Path,
        include: Sequence[str],
        exclude: Sequence[str],
        stop: Stop,
        tell: Callable[[str], object],
    ) -> None:
        self._tell = functools.cache(tell)
        self._offering, self._path, self._include, self._exclude, self._stop = offering, path, include, exclude, stop
        self._spoilers = collections.Counter[str]()
        self._sizes: dict[str, int] = {}
        self._files = Files({}, {})

    def start(self) -> None:
        """Then call `tend` from time to time."""
        while True:
            try:
                self._files = self._read()
                self._offering.publish(self._files, stop=self._stop)
                return
            except Changed as error:
                self._note([error.path])

    def tend(self) -> None:
        """A receiver that meets a file which has changed gets a new offer, and keeps what it has."""
        if spoilt := self._offering.spoilt():
            with self._offering.preparing("listing its files again"):
                self._offering.withdraw()
                self._note(spoilt)
                self.start()

    def _note(self, spoilt: Sequence[str]) -> None:
        self._spoilers.update(spoilt)
        for path in spoilt:
            failure = file.failure if (file := self._files.held.get(path)) else None
            if failure is not None and not isinstance(failure, FileNotFoundError):
                raise self._refusal(path, f"cannot be read ({failure.strerror}). Mend that")
            if self._spoilers[path] >= _ATTEMPTS:
                raise self._refusal(path, "keeps changing. Wait until it is whole")
        self._sizes = {path: file.size for path, file in self._files.held.items()}
        self._stop.wait(_PAUSE_S * 2 ** max(self._spoilers[path] for path in spoilt) / 2 - _PAUSE_S)
        self._stop.check()

    def _refusal(self, path: str, problem: str) -> CheckpointError:
        if not self._path.is_dir():
            return CheckpointError(f"{printable(self._path)} {problem}.")
        return CheckpointError(f"{printable(self._path / path)} {problem}, or leave it out with --exclude.")

    def _read(self) -> Files:
        top, found = find(self._path, self._skipper())
        for path, error in found.unreadable.items():
            raise self._refusal(path, f"cannot be read ({error.strerror}). Mend that")
        listing, specials = without_specials(found.listing)
        is_folder = top == self._path
        if is_folder and len(listing := included(listing, self._include)) == 1 and self._include:
            raise CheckpointError(f"--include matches nothing in {printable(top)}. Check the pattern.")
        files = Files.open(top, listing)
        files.name, files.is_folder = self._path.resolve().name if is_folder else self._path.name, is_folder
        files.skipped, files.include, files.exclude = specials, self._include, self._exclude
        if specials:
            self._tell(f"Left out, as pipes, sockets or devices: {names.listed(specials)}")
        links = (path for path, entry in listing.items() if entry.kind is LINK and leaves(path, entry.target))
        if outward := [path for path in links if os.path.isdir(top / path)]:
            self._tell(f"Copied as links, without the folders outside that they lead to: {names.listed(outward)}")
        if self._spoilers:
            self._calm(files, Root(top))
        return files

    def _skipper(self) -> Callable[[str], bool]:
        def skip(path: str) -> bool:
            self._stop.check()
            return bool(exclude) and names.matches(path, exclude)

        exclude = self._exclude
        return skip

    def _calm(self, files: Files, root: Root) -> None:
        """Take a small file that is in use as it is now, and a log that grows as far as it has come."""
        now, room = time.time_ns(), _RESTLESS_BYTES
        recent = [path for path, file in files.held.items() if now - file.modified < _RESTLESS_NS]
        for path in sorted({*recent, *(self._spoilers.keys() & files.held)}, key=lambda it: -self._spoilers[it]):
            has_grown = (file := files.held[path]).size > self._sizes.get(path, file.size)
            if file.size <= min(room, _RESTLESS_FILE_BYTES):
                room -= file.size
                _capture(files, root, path)
            elif has_grown and turn_of(path) is Turn.OTHER:
                file.grows, file.identity = True, None
                self._tell(f"Still being written, and taken as far as it has come: {printable(path)}")


def _capture(files: Files, root: Root, path: str) -> None:
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(OSError, Changed):
            (file := HeldFile.of(root.open(path, os.O_RDONLY | os.O_NONBLOCK), path)).copy_to_memory()
            files.held[path] = file
            files.listing[path] = files.listing[path]._replace(size=file.size, modified=file.modified)
            return
