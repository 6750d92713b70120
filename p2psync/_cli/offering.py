"""A checkpoint as named states on a node. docs/internals/checkpoint-format.md specifies them."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, NamedTuple

from p2psync import Node
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.layout import LAYOUT, OTHERS, RAW, Layout
from p2psync._checkpoints.source.read import Checkpoint
from p2psync._format.manifest import digest
from p2psync._node import api
from p2psync._options import DEFAULT_NAME
from p2psync._packing import pack
from p2psync._store.files.hash_cache import HashCache
from p2psync._store.files.held import HeldFile
from p2psync._store.files.snapshot import FileSnapshot
from p2psync._store.leases import choose_victim
from p2psync._store.served import Gone
from p2psync._threads import Stop

# Beside the newest: one that a slow receiver is fetching, and one that a follower wants deltas against.
_OLDER_KEPT = 2


class _Offered(NamedTuple):
    step: int
    snapshots: dict[str, FileSnapshot]
    files: dict[str, HeldFile]

    def demand(self, now: float) -> int:
        return max((snapshot.leases.demand(now) for snapshot in self.snapshots.values()), default=0)

    @property
    def last_used(self) -> float:
        return max((snapshot.leases.last_used for snapshot in self.snapshots.values()), default=0)


class Offering:
    """The checkpoints that a node serves. The states of one come and go together."""

    def __init__(self, node: Node, served: Path | None = None) -> None:
        """The hashes of files that are served from disk are remembered under the path that is `served`."""
        self._core = api.of(node)
        self._served = served
        self._offered: list[_Offered] = []
        self._layout: tuple[dict[str, Any], int] | None = None
        self._last_step = self._last_given = -1

    def publish(self, checkpoint: Checkpoint, step: int | None = 0) -> int:
        """Blocks while it is hashed. Returns its step, which may be above the one given."""
        step = self._step_for(step)
        layout, files = checkpoint.layout, checkpoint.files
        states = {DEFAULT_NAME: checkpoint.weights} if layout.shards else {}
        if checkpoint.others:
            states[OTHERS if layout.shards else DEFAULT_NAME] = checkpoint.others
        cache = HashCache(self._served) if self._served and checkpoint.is_on_disk else None
        snapshots = {name: FileSnapshot(state, step, files.values(), cache) for name, state in states.items()}
        try:
            for snapshot in snapshots.values():
                snapshot.compute_hashes(Stop())
        except Gone:
            raise CheckpointError("the checkpoint was written to while it was read. Wait until it is whole.") from None
        versions = {name: snapshot.version for name, snapshot in snapshots.items()}
        # Few ask for the raw files, so they are hashed only then. They name what they belong with.
        mark = digest(pack([versions, {path: [entry.kind.value, entry.size] for path, entry in layout.files.items()}]))
        if checkpoint.raw:
            snapshots[RAW] = FileSnapshot({"of": mark, "files": checkpoint.raw}, step, files.values(), cache)
        for name, snapshot in snapshots.items():
            self._core.catalog.adopt(name, snapshot)
        self._offered.append(_Offered(step, snapshots, files))
        self._describe({**layout.to_state(), "versions": versions, "mark": mark}, step)
        return step

    def name_newer(self, newer: list[str]) -> None:
        """Tell receivers what is newer than the checkpoint on offer, and why it is not offered."""
        if self._layout is not None and self._layout[0]["newer"] != newer:
            self._describe({**self._layout[0], "newer": newer}, self._layout[1])

    def _describe(self, layout: dict[str, Any], step: int) -> None:
        self._layout = layout, step
        self._core.publish(LAYOUT, layout, step)

    def _step_for(self, given: int | None) -> int:
        """It names one checkpoint among those held. It falls only if the run has started over."""
        step = given if given is not None and given < self._last_given else max(given or 0, self._last_step + 1)
        if step in (taken := [old.step for old in self._offered]):
            step = max(taken) + 1
        self._last_step, self._last_given = step, self._last_given if given is None else given
        return step

    def announce_absence(self, reason: str) -> None:
        """Tell receivers that this is a `serve`, and why it has nothing for them. Then withdraw the checkpoint."""
        self._describe(Layout(folder=True, unavailable=reason).to_state(), 0)
        if self._offered:
            self._drop(self._offered[-1])

    def overwritten(self) -> list[str]:
        """The files of the newest checkpoint that have been written to. Older ones with such files are dropped."""
        for offered in reversed(self._offered):
            if changed := [path for path, file in offered.files.items() if file.has_changed]:
                if offered is self._offered[-1]:
                    return changed
                self._drop(offered)
        return []

    def sweep(self) -> None:
        """An older checkpoint takes up memory, or the disk of its deleted files. It stays only while it is of use."""
        now, older = time.monotonic(), self._offered[:-1]
        base = max(self._offered, key=lambda offered: offered.last_used, default=None)
        kept = [old for old in older if old.demand(now) or (old is base and old.last_used)]
        while len(kept) > _OLDER_KEPT:
            del kept[choose_victim([old.demand(now) for old in kept])]
        for old in older:
            if old not in kept:
                self._drop(old)

    def _drop(self, offered: _Offered) -> None:
        self._offered.remove(offered)
        for name, snapshot in offered.snapshots.items():
            self._core.catalog.discard(name, snapshot)
