"""Which of an output's files are right already. Hashes decide, and a file that was hashed before is not read again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from p2psync._errors import Gone
from p2psync._mirror.choice import Choice
from p2psync._mirror.layout import Layout
from p2psync._mirror.listing import FILE, FOLDER, LINK, Listing
from p2psync._mirror.output import Output, without_step
from p2psync._mirror.stream import SMALL_BYTES, digest_of
from p2psync._store.files.hash_cache import HashCache, hashes_of, key_of
from p2psync._store.files.held import HeldFile
from p2psync._store.files.root import Cursor, Root
from p2psync._threads import Stop

_BLOCK_BYTES = 1 << 20


def held_files(root: Root, listing: Listing) -> dict[str, HeldFile]:
    return {
        path: HeldFile(root, path, size, modified, identity)
        for path, (kind, _, size, modified, _, identity) in listing.items()
        if kind is FILE
    }


class Comparison:
    def __init__(self, layout: Layout, choice: Choice, output: Output, *, everywhere: bool = False) -> None:
        self._layout, self._choice, self._output = layout, choice, output
        self.present = present = output.look(choice.listing, everywhere=everywhere)
        self.old = held_files(Root(output.top), present) if present else {}
        self.cache = HashCache(output.path)
        self.differing: set[str] = set()
        """The files and links that are known to differ, or are absent."""
        self.same: set[str] = set()
        self._hashes: dict[int, bytes] = {}
        for path, entry in choice.listing.items():
            there = present.get(path)
            if there is None or there.kind is not entry.kind:
                if entry.kind is not FOLDER or there is not None:
                    self.differing.add(path)
            elif entry.kind is FOLDER or (entry.kind is LINK and there.target == entry.target):
                self.same.add(path)
            elif entry.kind is LINK or (there.size != entry.size and path not in choice.made):
                self.differing.add(path)
            elif not entry.size and path not in choice.made:
                self.same.add(path)
        self._compare_bytes()
        if choice.is_faithful and self.same:
            self._spare_second_names()

    def _spare_second_names(self) -> None:
        """To change the mode or the time of a file that has another name would change them there too."""
        with Cursor(Root(self._output.top)) as cursor:
            for path, entry in self._choice.listing.items():
                will_change = path in self.same and entry[:4] != self.present[path][:4] and entry.kind is not FOLDER
                if will_change and ((found := cursor.stat(path)) is None or found.st_nlink > 1):
                    self.same.remove(path)
                    self.differing.add(path)

    def _compare_bytes(self) -> None:
        """The files of a pack that differs are left in doubt, until they are here."""
        paths = {source: path for path, source in self._choice.verbatim.items() if path not in self.differing}
        stream = self._layout.stream
        units = [
            (unit, wanted)
            for unit, wanted in zip(stream.units, self._layout.digests, strict=True)
            if all(map(paths.__contains__, unit.paths))
        ]
        chunks = [chunk for unit, _ in units for chunk in unit.chunks]
        extents = stream.extents({source: self.old[path] for source, path in paths.items()})
        found = dict(zip(chunks, hashes_of(extents, list(map(stream.span, chunks)), self.cache, Stop()), strict=True))
        for unit, wanted in units:
            if digest_of(map(found.__getitem__, unit.chunks)) == wanted:
                self.same.update(map(paths.__getitem__, unit.paths))
                self._hashes.update({chunk: found[chunk] for chunk in unit.chunks})
            elif len(unit.paths) == 1:
                self.differing.add(paths[unit.paths[0]])

    def earlier(self, paths: Iterable[str]) -> dict[str, HeldFile]:
        """For each, the file that it replaces, or one whose name differs only in its step."""
        found, alike = {}, None
        for path in paths:
            if path in self.old:
                found[path] = self.old[path]
            elif self.old and (path in self._choice.made or self._choice.listing[path].size >= SMALL_BYTES):
                if alike is None:
                    by_age = sorted(self.old.values(), key=lambda file: file.modified)
                    alike = {without_step(file.path): file for file in by_age}
                if (file := alike.get(without_step(path))) is not None:
                    found[path] = file
        return found

    def settle(self, staged: Root, built: Listing) -> list[str]:
        """Compare the files that were in doubt with what has arrived. Returns those that prove the same."""
        doubtful = {
            path: entry
            for path, entry in built.items()
            if entry.kind is FILE and path not in self.same and path not in self.differing
        }
        for path in doubtful:
            new = HeldFile.of(staged.open(path, os.O_RDONLY), path)
            (self.same if _are_equal(self.old[path], new) else self.differing).add(path)
        return [path for path in doubtful if path in self.same]

    def remember(self, written: Listing, fetched: Sequence[bytes]) -> None:
        """Note the hashes of the files as they now lie in the output."""
        fresh = {path: entry for path, entry in written.items() if entry is not self.present.get(path)}
        if any(entry.kind is FILE for entry in fresh.values()):
            held, stream = held_files(Root(self._output.top), written), self._layout.stream
            files = {source: held[path] for path, source in self._choice.verbatim.items() if path in held}
            extents = stream.extents(files)
            for unit in stream.units:
                for chunk in unit.chunks if all(map(files.__contains__, unit.paths)) else ():
                    known = fetched[chunk] if fetched else self._hashes.get(chunk)
                    if known and (key := key_of(extents, stream.span(chunk))):
                        self.cache.note(key, known)
        self.cache.add({})


def _are_equal(one: HeldFile, other: HeldFile) -> bool:
    try:
        starts = range(0, one.size, _BLOCK_BYTES)
        return one.size == other.size and all(
            one.read(at, _BLOCK_BYTES) == other.read(at, _BLOCK_BYTES) for at in starts
        )
    except Gone:
        return False
