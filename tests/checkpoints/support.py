"""Carrying checkpoints between real nodes, by the commands' own code."""

import contextlib
import io
import json
import os
import shutil
import time

import torch

import p2psync
from p2psync._checkpoints.contents import Contents
from p2psync._checkpoints.source.lookout import SETTLE_S
from p2psync._checkpoints.source.read import Checkpoint
from p2psync._cli import fetch
from p2psync._mirror.choice import Wish
from p2psync._mirror.files import Files
from p2psync._mirror.listing import FILE, FOLDER, Entry, parents
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._mirror.receiving import Receiver
from p2psync._mirror.source import Rules, read_source
from p2psync._mirror.updating import Updater
from p2psync._mirror.watch import Watcher
from p2psync._node import api
from p2psync._store.files.hash_cache import cache_home
from p2psync._store.files.held import HeldFile

WEIGHTS = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.arange(3, dtype=torch.bfloat16)}


class RunsCode:
    def __init__(self, witness):
        self.witness = str(witness)

    def __reduce__(self):
        return os.mkdir, (self.witness,)


def run_fetch(tickets, target, *, force=False, **flags):
    """What `fetch --json` prints."""
    output = Output(target, replace=force)
    with output.claimed(), contextlib.redirect_stdout(io.StringIO()) as printed:
        fetch.run(tickets, output, {"listen": None}, fetch.Flags(as_json=True, **flags))
    return json.loads(printed.getvalue())


def read(source, *, share=0.5, **rules):
    return read_source(source, Rules(memory_share=share, **rules))


def update(node, tickets, output, *, trust=True, **request):
    with output.claimed():
        receiver = Receiver(node, api.Request(peers=tickets, **request))
        return Updater(node, receiver, output, Wish(output.path, trust)).once()


def carry(source, target, *, from_disk=False, exclude=(), secrets=(), hidden=False, unfinished=False, **flags):
    checkpoint = read(
        source, exclude=exclude, secrets=secrets, hidden=hidden, unfinished=unfinished, share=0 if from_disk else 0.5
    )
    with p2psync.Node(listen="127.0.0.1:0") as donor:
        Offering(donor).publish(checkpoint)
        return run_fetch([donor.ticket], target, **flags)


def claim(donor, contents, kinds=(), **fields):
    """Offer what no real folder gives: these bytes under these paths, said to be data unless `kinds` has them."""
    held = {path: HeldFile.in_memory(memoryview(bytearray(data))) for path, data in contents.items()}
    folders = {path: Entry(FOLDER, 0o755) for path in sorted(parents(contents))}
    listing = folders | {path: Entry(FILE, 0o644, file.size) for path, file in held.items()}
    checkpoint = Checkpoint(held, {}, Contents(dict(kinds)), {})
    Offering(donor).publish(Files(listing, held, checkpoint=checkpoint, **fields))


class Backup:
    """`serve --watch` on `run` and `fetch --follow` to `path`, a turn at a time, with a clock that skips ahead."""

    def __init__(self, folder, donor, joiner):
        self.run, self.path = folder / "run", folder / "backup"
        self.run.mkdir()
        self._donor, self._joiner, self._skipped = donor, joiner, 0
        self.restart()

    def restart(self, *, forgetting=False, exclude=(), secrets=()):
        if forgetting:
            shutil.rmtree(cache_home(), ignore_errors=True)
        self._watcher, self._offering = (
            Watcher(self.run, Rules(exclude=exclude, secrets=secrets)),
            Offering(self._donor),
        )

    def look(self):
        """The name of what is newly offered once the folder has been left alone, and is then in the backup."""
        found = []
        for skip in (0, SETTLE_S, 10**6):
            self._skipped += skip
            found += filter(None, [self._watcher.poll(lambda: time.time() + self._skipped, self._offering.publish)])
        assert len(found) <= 1
        if not found:
            return None
        update(self._joiner, [self._donor.ticket], Output(self.path, follow=True))
        return found[0].origin.name

    @property
    def newer(self):
        return "\n".join(self._watcher.newer)

    @property
    def kept(self):
        return sorted(path.name for path in self.path.parent.glob(f"{self.path.name}.kept/*"))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
