"""The working folder: what of it is sent, and how it arrives without costing the user a file over there."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._cli.hosts.ignored import Ignored
from p2psync._cli.hosts.words import Order
from p2psync._mirror.files import find
from p2psync._mirror.layout import FILES, LAYOUT
from p2psync._mirror.listing import FOLDER, WORK, is_plain, parents
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._mirror.receiving import Receiver
from p2psync._mirror.source import Rules, examine, open_folder
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._store.files.held import Changed
from p2psync._text import format_bytes, printable
from p2psync._wire.ticket import Ticket, format_ticket

_NAME = "working-folder"
STATES = (f"{_NAME}.{LAYOUT}", f"{_NAME}.{FILES}")
# A folder within this share of the memory is kept as it was, for a host that comes back after it has been edited.
_RULES = Rules(unfinished=True, memory_share=0.02)
_RECORD, _RECORD_VERSION = f".sent{WORK}", 1
_KEPT = "p2psync-kept"

Say = Callable[[str], object]
Stamps = dict[str, list[int]]


def offer(node: Node, order: Order, say: Say) -> None:
    top, script = Path.cwd(), os.path.normpath(order.command[0])
    ignored, shared, needed = Ignored(top), _shared(order, top), {script, *parents([script])}
    hidden = []

    def skip(path: str) -> bool:
        if path in needed:
            return False
        if path in shared or path in ignored or path == _KEPT or _is_made_here(top, path):
            return True
        if is_hidden := names.is_hidden(path):
            hidden.append(path)
        return is_hidden

    files, folder = open_folder(*find(top, skip), _RULES)
    examine(files, folder, _RULES)
    assert files.checkpoint is not None
    withheld, files.checkpoint = files.checkpoint.withheld, None
    if script in withheld:
        raise CheckpointError(f"{printable(script)} holds {withheld[script]}, so it is not sent. Take that out.")
    if withheld:
        say(f"warning: not sending what holds a key or a token: {names.listed(withheld)}.")
    if unread := set(folder.files) - set(files.held) - set(withheld):
        say(f"warning: not sending what cannot be read, or is being written: {names.listed(unread)}.")
    if hidden := [path for path in hidden if not os.path.basename(path).startswith(".git")]:
        say(f"Not sending what is hidden: {names.listed(hidden)}.")
    size, count = format_bytes(sum(file.size for file in files.held.values())), len(files.held)
    say(f"Sending what each host lacks of this folder: {size} in {count:,} file{'s' * (count != 1)}.")
    try:
        Offering(node, top, name=_NAME).publish(files)
    except Changed as error:
        raise CheckpointError(f"{printable(error.path)} keeps changing. Wait, or add it to .gitignore.") from None


def _shared(order: Order, top: Path) -> set[str]:
    """These reach every machine in their own way."""
    return {os.path.relpath(top / path, top) for path in order.shared}


def _is_made_here(top: Path, path: str) -> bool:
    """Python's caches and environments are of no use on another machine."""
    marks = ("pyvenv.cfg", "conda-meta")
    return os.path.basename(path) == "__pycache__" or any(os.path.exists(f"{top}/{path}/{mark}") for mark in marks)


def place_of(order: Order) -> Path:
    return Path(order.folder).expanduser().resolve()


def receive(node: Node, home: Ticket, order: Order, say: Say) -> Path:
    """Only a file that an earlier run has put there, and that is still as it was left, is replaced or deleted."""
    top = place_of(order)
    top.mkdir(parents=True, exist_ok=True)
    receiver = Receiver(node, api.Request(peers=[format_ticket(home)]), name=_NAME)
    layout = receiver.ask()
    ours, kept = _recorded(top), _Kept(top)
    with Output(top, merge=True, is_folder=True).claimed() as output, contextlib.ExitStack() as after:
        after.callback(kept.tell, say)
        for path, entry in layout.listing.items():  # a folder comes before what it holds, so no link is followed
            if os.path.lexists(top / path):
                if stat.S_ISDIR(mode := (top / path).lstat().st_mode) != (entry.kind is FOLDER):
                    kept.add(path)
                elif entry.kind is FOLDER:
                    layout.listing[path] = entry._replace(mode=stat.S_IMODE(mode))
        staged = receiver.stage(layout, output)
        for path in (staged.differing & staged.present.keys()) - ours:
            kept.add(path)
        spared = _shared(order, top) | {path for path, entry in layout.listing.items() if entry.kind is not FOLDER}
        gone = [path for path in ours - layout.listing.keys() if spared.isdisjoint(parents([path]))]
        output.commit(staged, remove=gone)
        _record(top, (ours | staged.differing) & layout.listing.keys())
    return top


class _Kept:
    """Where the user's files go that are in the way."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._folder: Path | None = None
        self._paths: list[str] = []

    def add(self, path: str) -> None:
        if self._folder is None:
            (self._top / _KEPT).mkdir(exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=self._top / _KEPT))
        (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self._top / path).rename(self._folder / path)
        self._paths.append(path)

    def tell(self, say: Say) -> None:
        if self._paths:
            say(f"warning: to make room, {names.listed(self._paths)} went to {printable(self._folder, 4096)}.")


def _stamps(top: Path, paths: Iterable[str]) -> Stamps:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if not stat.S_ISDIR((found := (top / path).lstat()).st_mode):
                stamps[path] = [found.st_size, found.st_mtime_ns, found.st_ino]
    return stamps


def _recorded(top: Path) -> set[str]:
    """Without a record, nothing counts as ours."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if (record := json.loads((top / _RECORD).read_bytes()))["version"] == _RECORD_VERSION:
            then = record["files"]
            return {path for path, now in _stamps(top, filter(is_plain, then)).items() if now == then[path]}
    return set()


def _record(top: Path, paths: Iterable[str]) -> None:
    (top / _RECORD).write_text(json.dumps({"version": _RECORD_VERSION, "files": _stamps(top, paths)}))
