"""A set of files that is ready to be offered."""

from __future__ import annotations

import contextlib
import heapq
import os
import posixpath
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.contents import Origin
from p2psync._mirror.listing import FILE, FOLDER, LINK, OTHER, Entry, Listing, is_name, parent, parents, part
from p2psync._mirror.scan import Scan, Test, entry_of, scan
from p2psync._store.files.held import HeldFile, descriptors_to_spare
from p2psync._store.files.root import Root
from p2psync._text import printable

if TYPE_CHECKING:
    from p2psync._checkpoints.source.read import Checkpoint


@dataclass
class Files:
    listing: Listing
    held: dict[str, HeldFile]
    """For each file in the listing."""
    name: str = ""
    """Of the folder, or of the one file."""
    is_folder: bool = True
    skipped: list[str] = field(default_factory=list)
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    """What these leave out, a receiver does not delete either."""
    checkpoint: Checkpoint | None = None
    """What the files are, if they were examined."""
    origin: Origin | None = None

    @classmethod
    def open(cls, top: Path, listing: Listing, *, least: int = 1 << 16) -> Files:
        """Holds the largest files open, down to `least` bytes. Folders that the listing lacks are added."""
        root, listing = Root(top), _with_parents(listing, top)
        held = {
            path: HeldFile(root, path, size, modified, identity)
            for path, (kind, _, size, modified, _, identity) in listing.items()
            if kind is FILE
        }
        large = (file for file in held.values() if file.size >= least)
        for file in heapq.nlargest(descriptors_to_spare(), large, key=lambda file: file.size):
            file.hold()
        return cls(listing, held, top.name)

    @classmethod
    def of(cls, paths: Mapping[str, Path]) -> Files:
        """Files from anywhere, each under the path given."""
        now, root, listing, held = time.time_ns(), Root(Path("/")), {}, {}
        for name, path in paths.items():
            listing[name] = entry = entry_of(path.stat(), now)
            held[name] = HeldFile(root, str(path.absolute()), entry.size, entry.modified, entry.identity)
        return cls(_with_parents(listing, None), held)

    @property
    def is_on_disk(self) -> bool:
        return any(file.copy is None for file in self.held.values())


def _with_parents(listing: Listing, top: Path | None) -> Listing:
    if not (missing := parents(listing) - listing.keys()):
        return listing
    added = {path: entry_of((top / path).stat(), 0) if top else Entry(FOLDER, 0o755) for path in missing}
    return dict(sorted({**added, **listing}.items()))


def find(path: Path, skip: Test | None = None, *, links_as_files: bool = False) -> tuple[Path, Scan]:
    """The folder that the listing starts from, and the listing. A file is the only one in its folder.

    A link that would lead nowhere in a copy is replaced by what it leads to. With `links_as_files`, any other link to
    a file is listed as that file too, for a receiver that will not have both.
    """
    if path.is_file():
        if not is_name(path.name):
            raise CheckpointError(f"{printable(path)} has a name that p2psync keeps for itself. Rename it.")
        only = {"": Entry(FOLDER, 0o777), path.name: entry_of(path.stat(), time.time_ns())}
        return path.parent, Scan(only, [], {})
    if not path.is_dir():
        raise CheckpointError(f"{printable(path)} is not a file or a folder. Check the path.")
    follow_links(path, found := scan(path, skip), skip, as_files=links_as_files)
    return path, found


def follow_links(top: Path, found: Scan, skip: Test | None, *, as_files: bool) -> None:
    links, real = [path for path, entry in found.listing.items() if entry.kind is LINK], os.path.realpath(top)
    while links:
        with contextlib.suppress(OSError):  # it leads nowhere here either, and stays as it is
            links += _follow(real, links.pop(), found, skip, as_files)


def _follow(top: str, path: str, found: Scan, skip: Test | None, as_file: bool) -> list[str]:
    """Returns the links that this brings into the listing."""
    link, real = found.listing[path], os.path.realpath(f"{top}/{path}", strict=True)
    there = entry_of(os.stat(real), time.time_ns())
    if _is_within(real, top):
        if leaves(path, link.target):
            link = link._replace(target=os.path.relpath(real, f"{top}/{parent(path)}"))
        found.listing[path] = there._replace(target=link.target) if as_file and there.kind is FILE else link
    elif there.kind is FILE:
        found.listing[path] = there
    elif there.kind is FOLDER and _holds_other_weights(real, top, path):
        inner = scan(Path(real), skip and (lambda below: skip(f"{path}/{below}")))
        found.listing.update({f"{path}/{below}" if below else path: entry for below, entry in inner.listing.items()})
        found.left_out.extend(f"{path}/{below}" for below in inner.left_out)
        found.unreadable.update({f"{path}/{below}": error for below, error in inner.unreadable.items()})
        return [f"{path}/{below}" for below, entry in inner.listing.items() if entry.kind is LINK]
    return []


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _holds_other_weights(folder: str, top: str, link: str) -> bool:
    """A link is followed only to weights, so that it neither loops nor brings a data set along."""
    is_related = any(_is_within(os.path.realpath(f"{top}/{above}"), folder) for above in parents([link]))
    return not is_related and any(map(names.is_torch_weights, os.listdir(folder)))


def resolved(path: str, target: str) -> str:
    """Where a link's text leads, if no other link is on the way."""
    return posixpath.normpath(posixpath.join(parent(path), target))


def leaves(path: str, target: str) -> bool:
    """Whether a link's text leads out of the top folder."""
    return resolved(path, target).split("/")[0] in ("", "..")


def included(listing: Listing, patterns: Collection[str]) -> Listing:
    return part(listing, (path for path in listing if names.matches(path, patterns))) if patterns else listing


def without_specials(listing: Listing) -> tuple[Listing, list[str]]:
    specials = [path for path, entry in listing.items() if entry.kind is OTHER]
    return {path: entry for path, entry in listing.items() if entry.kind is not OTHER}, specials
