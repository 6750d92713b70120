"""What a shared folder holds, as a value that machines can merge in any order. No I/O and no clock.

Each write makes a *version*, which its writer numbers. An index has the versions that are current, and how many of each
writer's it has seen. One that it has seen and does not have was replaced or deleted, so deletions need no record.
"""

from __future__ import annotations

import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

FILE, FOLDER, LINK = "file", "folder", "link"
WRITER_BYTES = 8
# Leaves room for the rest of a conflicting copy's name, within NAME_MAX.
_STEM_BYTES = 200

Id = tuple[bytes, int]
Seen = Mapping[bytes, int]


class Version(NamedTuple):
    path: str
    kind: str
    mode: int = 0o644
    size: int = 0
    modified: int = 0
    digest: bytes = b""
    text: str = ""
    """A link's target, or the step that DeepSpeed's `latest` names."""
    step: int = -1
    """How many gradients its machine had reduced when it was found. -1 if it was there before any rank."""
    low_step: int = -1
    high_step: int = -1
    """The same count when it was written lies between these two, going by the file's time."""
    order: int = 0
    """Its time of writing, but later than all that its machine had seen, whatever the machines' clocks say."""
    writer: bytes = b""
    number: int = 0

    @property
    def id(self) -> Id:
        return self.writer, self.number

    @property
    def contents(self) -> tuple[str, bytes, str]:
        return self.kind, self.digest, self.text


View = Mapping[str, Version]


def covers(seen: Seen, other: Seen) -> bool:
    return all(seen.get(writer, 0) >= count for writer, count in other.items())


def parents(path: str) -> Iterator[str]:
    while path := posixpath.dirname(path):
        yield path


@dataclass(frozen=True)
class Index:
    versions: Mapping[Id, Version] = field(default_factory=dict)
    seen: Seen = field(default_factory=dict)

    def has_seen(self, version: Version) -> bool:
        return self.seen.get(version.writer, 0) >= version.number

    def merged(self, other: Index) -> Index:
        kept = {id_: it for id_, it in self.versions.items() if id_ in other.versions or not other.has_seen(it)}
        news = {id_: it for id_, it in other.versions.items() if not self.has_seen(it)}
        writers = {*self.seen, *other.seen}
        return Index(kept | news, {it: max(self.seen.get(it, 0), other.seen.get(it, 0)) for it in writers})

    def changed(self, writer: bytes, removed: Collection[Version], added: Iterable[Version]) -> Index:
        """Whoever removes a version also removes its twins: the same contents, which another wrote to that path."""
        gone = {(it.path, it.contents) for it in removed}
        versions = {id_: it for id_, it in self.versions.items() if (it.path, it.contents) not in gone}
        number = self.seen.get(writer, 0) + 1  # so that a deletion alone is news too
        for version in added:
            number += 1
            versions[writer, number] = version._replace(writer=writer, number=number)
        return Index(versions, {**self.seen, writer: number})

    def in_order(self, written: Iterable[Version]) -> list[Version]:
        """New versions, each with its `order`."""
        last, order, ordered = None, max((it.order for it in self.versions.values()), default=0), []
        for version in sorted(written, key=lambda it: it.modified):
            if version.modified != last:
                last, order = version.modified, max(version.modified, order + 1)
            ordered.append(version._replace(order=order))
        return ordered

    @functools.cached_property
    def view(self) -> View:
        """The folder that it stands for. Of several writes to a path the last has it, and the others lie beside it."""
        by_path = defaultdict(list)
        for version in self.versions.values():
            by_path[version.path].append(version)
        folders = {parent for path in by_path for parent in parents(path)}
        view, losers = {}, []
        for path, versions in by_path.items():
            versions.sort(key=lambda it: (it.kind == FOLDER, it.order, it.id))
            rivals = sorted({it.contents: it for it in versions}.values(), key=versions.index)
            if rivals[-1].kind == FOLDER or path not in folders:
                view[path] = rivals.pop()
            losers += rivals
        for version in sorted(losers, key=lambda it: it.id):
            folder, name = posixpath.split(version.path)
            name = os.fsencode(name)[:_STEM_BYTES].decode(errors="ignore")
            path = posixpath.join(folder, f"{name}.conflict-{version.writer.hex()[:6]}-{version.number}")
            while path in view or path in folders:
                path += "~"
            view[path] = version
        return view
