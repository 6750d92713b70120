"""What a folder holds, and how that travels. No I/O."""

from __future__ import annotations

import enum
import itertools
import operator
import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from p2psync._store.files.held import Identity

WORK = ".p2psync"
"""The mirror's own hidden folders have this name, or this suffix."""
MAX_ENTRIES = 2_000_000
MAX_NAME_BYTES = 255  # NAME_MAX on Linux
_MAX_TARGET_BYTES = 4095
# Each path repeats its folder's, so a short listing of a deep tree could take any amount of memory.
_MAX_PATH_CHARACTERS = 1 << 29


class Type(enum.IntEnum):
    FILE = 0
    FOLDER = 1
    LINK = 2
    OTHER = 3
    """A pipe, a socket or a device. It never travels."""


FILE, FOLDER, LINK, OTHER = Type


class Entry(NamedTuple):
    kind: Type
    mode: int
    size: int = 0
    modified: int = 0
    """In nanoseconds."""
    target: str = ""
    """A link's text. A file may have one too: it is then a link wherever that leads to another file of the copy."""
    identity: Identity | None = None
    """It never travels."""


Listing = dict[str, Entry]
"""By path, with each folder before what it holds. The top one has the empty path."""


def is_reserved(name: str) -> bool:
    return name.startswith(".") and name.lower().endswith(WORK)


def is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name and not is_reserved(name)


def is_plain(path: str) -> bool:
    """Whether this is a relative path that cannot leave a folder, unless through a link."""
    return all(map(is_name, path.split("/")))


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def parents(paths: Iterable[str]) -> set[str]:
    """Every folder above one of them, with the top one."""
    found = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in found:
            found.add(path)
    return found


def part(listing: Listing, paths: Iterable[str]) -> Listing:
    """These entries, with the folders above them."""
    wanted = set(paths)
    wanted |= parents(wanted)
    return {path: entry for path, entry in listing.items() if path in wanted}


def within(listing: Listing, folders: set[str]) -> Iterator[str]:
    """These folders, and all that they hold."""
    inside = set(folders)
    for path, entry in listing.items() if folders else ():
        if path in inside or (path and parent(path) in inside):
            if entry.kind is FOLDER:
                inside.add(path)
            yield path


def encode(listing: Listing) -> list[bytes]:
    """By columns, and as differences from the entry before, since those compress well."""
    numbers = {path: number for number, path in enumerate(listing)}
    splits, entries = [path.rpartition("/") for path in listing], listing.values()
    return [
        os.fsencode("\0".join([name for _, _, name in splits])),
        os.fsencode("\0".join([entry.target for entry in entries])),
        _pack(_differences([numbers[above] for above, _, _ in splits])),
        _pack([entry.kind << 12 | entry.mode for entry in entries]),
        _pack([entry.size for entry in entries]),
        _pack(_differences([min(max(entry.modified, -(2**62)), 2**62 - 1) for entry in entries])),
    ]


def decode(columns: Any) -> Listing:
    """Raises `ValueError` or `TypeError`. Each entry lies in a folder of the listing, so none lies behind a link."""
    packed_names, packed_targets, *numbers = columns
    if not (count := len(numbers[0]) // 8 if numbers else 0) or count > MAX_ENTRIES:
        raise ValueError(f"it lists {count:,} files, and the limit is {MAX_ENTRIES:,}")
    if not bytes.count(packed_names, b"\0") == bytes.count(packed_targets, b"\0") == count - 1:
        raise ValueError("its listing is malformed")
    above, modes, sizes, times = (_unpack(column, count) for column in numbers)
    names, targets = (os.fsdecode(column).split("\0") for column in (packed_names, packed_targets))
    longest_name, longest_target = (max(map(len, it.split(b"\0"))) for it in (packed_names, packed_targets))
    if longest_name > MAX_NAME_BYTES or longest_target > _MAX_TARGET_BYTES or names[0] or modes[0] >> 12 != FOLDER:
        raise ValueError("a name is too long, or the top is no folder")
    listing: Listing = {}
    folders: dict[int, str] = {0: ""}
    room, kinds = _MAX_PATH_CHARACTERS, {int(kind): kind for kind in (FILE, FOLDER, LINK)}
    rows = zip(names, targets, itertools.accumulate(above), modes, sizes, itertools.accumulate(times), strict=True)
    for number, (name, target, folder, mode, size, modified) in enumerate(rows):
        if number and not (is_name(name) and folder in folders):
            raise ValueError(f"the file name '{name}' could lead outside the output folder")
        kind, path = kinds.get(mode >> 12), folders[folder] + name if number else ""
        if kind is None or size < 0 or abs(modified) > 2**62 or (room := room - len(path)) < 0:
            raise ValueError("its listing is malformed")
        if kind is not FILE and (size or bool(target) != (kind is LINK)):
            raise ValueError("its listing is malformed")
        if kind is FOLDER and number:
            folders[number] = f"{path}/"
        # A peer may not have a program run as the user who receives it.
        listing[path] = Entry(kind, mode & (0o3777 if kind is FOLDER else 0o777), size, modified, target)
    if len(listing) < count:
        raise ValueError("it uses a file name twice")
    return listing


def _differences(numbers: list[int]) -> list[int]:
    return list(map(operator.sub, numbers, [0, *numbers]))


def _pack(numbers: list[int]) -> bytes:
    """The lowest bytes of all, then the next, and so on."""
    packed = struct.pack(f"<{len(numbers)}q", *numbers)
    return b"".join(packed[place::8] for place in range(8))


def _unpack(planes: bytes, count: int) -> tuple[int, ...]:
    if len(planes) != 8 * count:
        raise ValueError("its listing is malformed")
    packed = bytearray(8 * count)
    for place in range(8):
        packed[place::8] = planes[place * count : (place + 1) * count]
    return struct.unpack(f"<{count}q", packed)
