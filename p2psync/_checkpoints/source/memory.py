"""The file in which `serve --watch` keeps what it has learnt of a folder, so that a restart forgets no suspicion."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from p2psync._checkpoints.source.lookout import Memory
from p2psync._checkpoints.source.saves import Listing, Stamp
from p2psync._checkpoints.source.suspicion import Habit
from p2psync._format.manifest import digest
from p2psync._store.files.hash_cache import cache_home

_VERSION = 1


def path_for(root: Path, exclude: Sequence[str]) -> Path:
    """Other exclusions make other saves of the same files."""
    return cache_home() / "watch-v1" / digest(json.dumps([str(root.resolve()), sorted(exclude)]).encode())[:16].hex()


def encode(memory: Memory) -> bytes:
    return json.dumps({"version": _VERSION, **dataclasses.asdict(memory)}, default=sorted).encode()


def decode(data: bytes) -> Memory:
    """A damaged one is as good as none: the files' own times then decide."""
    try:
        fields = json.loads(data)
        if fields["version"] == _VERSION:
            habits = {series: _habit(habit) for series, habit in fields["habits"].items()}
            return Memory(str(fields["source"]), float(fields["finished"]), habits)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    return Memory()


def _habit(fields: Any) -> Habit:
    needs, regular = (frozenset(map(str, fields[key])) for key in ("needs", "regular"))
    parts, tried = _listing(fields["parts"]), _listing(fields["tried"])
    return Habit(str(fields["name"]), int(fields["finished"]), parts, needs, regular, tried, bool(fields["doubted"]))


def _listing(fields: Any) -> Listing:
    return {path: Stamp(int(size), int(modified)) for path, (size, modified) in fields.items()}


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)
