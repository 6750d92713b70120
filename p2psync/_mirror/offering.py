"""Sets of files as named states on a node. docs/internals/mirror.md specifies them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from p2psync._checkpoints.formats.tensors import pieces_of
from p2psync._format import manifest
from p2psync._format.dtypes import BY_NAME
from p2psync._mirror import values
from p2psync._mirror.base import Bases
from p2psync._mirror.files import Files
from p2psync._mirror.layout import FILES, LAYOUT, NAME, Layout, too_much
from p2psync._mirror.stream import SMALL_BYTES, Stream, digest_of
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._packing import pack
from p2psync._store.files.hash_cache import HashCache
from p2psync._store.files.held import HeldFile
from p2psync._store.files.snapshot import Draft, FileSnapshot
from p2psync._store.leases import choose_victim
from p2psync._store.served import dtype_runs, in_memory
from p2psync._store.snapshot import Snapshot
from p2psync._threads import Stop

# Beside the newest: one that a slow receiver is fetching, and one that a follower wants deltas against.
_OLDER_KEPT = 2


class _Offered(NamedTuple):
    step: int
    snapshots: dict[str, FileSnapshot]
    open_files: dict[str, HeldFile]

    def demand(self, now: float) -> int:
        return max((snapshot.leases.demand(now) for snapshot in self.snapshots.values()), default=0)

    @property
    def last_used(self) -> float:
        return max((snapshot.leases.last_used for snapshot in self.snapshots.values()), default=0)

    @property
    def spoilt(self) -> set[str]:
        return {path for snapshot in self.snapshots.values() for path in snapshot.spoilt.copy()}


class Offering:
    """The sets of files that a node offers under one name. The states of a set come and go together."""

    def __init__(self, node: Node, served: Path | None = None, *, name: str = NAME, bases: Bases | None = None) -> None:
        """The hashes of files that are offered from disk are remembered under the path that is `served`."""
        self._core = api.of(node)
        self._served = served
        self._name = name
        self._bases = bases or Bases()
        self._offered: list[_Offered] = []
        self._layout: Layout | None = None
        self._described: Snapshot | None = None
        self._last_step = self._last_given = -1

    def preparing(self, phase: str) -> contextlib.AbstractContextManager[None]:
        """Receivers that come meanwhile wait."""
        return self._core.catalog.preparing(f"{self._name}.{LAYOUT}", phase)

    def publish(
        self, files: Files, step: int | None = 0, *, extras: Mapping[str, Any] | None = None, stop: Stop | None = None
    ) -> int:
        """Blocks while they are hashed, and raises `Changed`. Returns their step, which may be above the one given."""
        step, large = self._step_for(step), (item for item in files.held.items() if item[1].size >= SMALL_BYTES)
        pieces = {path: cut for path, file in large if (cut := pieces_of(path, file))}
        try:
            stream = Stream(files.listing, pieces)
        except ValueError as error:
            raise too_much(error) from None
        cache = HashCache(self._served) if self._served and files.is_on_disk else None
        data = FileSnapshot(step, functools.partial(_draft, stream, files.held), cache)
        data.compute_hashes(stop or Stop())
        assert data.version is not None
        base = self._bases.offer(files.held, stream, self._core.ticket(None).public_key or b"")
        layout = Layout(
            listing=files.listing,
            name=files.name,
            is_folder=files.is_folder,
            pieces=pieces,
            digests=[digest_of(map(data.hashes.__getitem__, unit.chunks)) for unit in stream.units],
            version=data.version,
            step=step,
            skipped=files.skipped,
            include=files.include,
            exclude=files.exclude,
            contents=files.checkpoint.contents if files.checkpoint else None,
            origin=files.origin,
            extras={**base.extras, **(extras or {})},
        )
        encoded, snapshots = layout.encode(), {f"{self._name}.{FILES}": data}
        if files.checkpoint is not None:
            drafts = values.drafts(files.checkpoint, self._name, data.version)
            snapshots |= {name: FileSnapshot(step, draft, cache) for name, draft in drafts.items()}
        base.attach(*snapshots.values())
        for name, snapshot in snapshots.items():
            self._core.catalog.adopt(name, snapshot)
        self._offered.append(_Offered(step, snapshots, {path: it for path, it in files.held.items() if it.is_open}))
        self._describe(layout, encoded)
        return step

    def name_newer(self, newer: list[str]) -> None:
        """Tell receivers what is newer than the checkpoint on offer, and why it is not offered."""
        if self._layout is not None and list(self._layout.newer) != newer:
            self._describe(dataclasses.replace(self._layout, newer=newer))

    def _describe(self, layout: Layout, encoded: bytes | None = None) -> None:
        """It lies in its manifest, so one round trip fetches it."""
        name, head = f"{self._name}.{LAYOUT}", manifest.head(pack(encoded or layout.encode()), [], [0])
        snapshot = Snapshot(layout.step, head, [0])
        snapshot.fill(in_memory(memoryview(b"")))
        self._core.catalog.adopt(name, snapshot)
        if self._described is not None:
            self._core.catalog.discard(name, self._described)
        self._layout, self._described = layout, snapshot
        self._core.spawn(self._wake_followers)

    async def _wake_followers(self) -> None:
        self._core.server.published()

    def _step_for(self, given: int | None) -> int:
        """It names one checkpoint among those held. It falls only if the run has started over."""
        step = given if given is not None and given < self._last_given else max(given or 0, self._last_step + 1)
        if step in (taken := [old.step for old in self._offered]):
            step = max(taken) + 1
        self._last_step, self._last_given = step, self._last_given if given is None else given
        return step

    def announce_absence(self, reason: str, *, for_good: bool = False) -> None:
        """Tell receivers why there is nothing for them. Then withdraw the newest set."""
        self._describe(Layout(unavailable=reason, has_ended=for_good))
        if self._offered:
            self._drop(self._offered[-1])

    def withdraw(self) -> None:
        """Offer nothing under this name."""
        if self._described is not None:
            self._core.catalog.discard(f"{self._name}.{LAYOUT}", self._described)
        self._layout = self._described = None
        while self._offered:
            self._drop(self._offered[-1])

    def spoilt(self) -> list[str]:
        """The files of the newest set that a receiver has asked for, and that were no longer what they had been."""
        return sorted(self._offered[-1].spoilt) if self._offered else []

    def overwritten(self) -> list[str]:
        """Those, and the open ones that have been written to. Older sets with such files are dropped."""
        for offered in reversed(self._offered):
            if changed := offered.spoilt | {path for path, file in offered.open_files.items() if file.has_changed}:
                if offered is self._offered[-1]:
                    return sorted(changed)
                self._drop(offered)
        return []

    def sweep(self) -> None:
        """An older set takes up memory, or the disk of its deleted files. It stays only while it is of use."""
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


def _draft(stream: Stream, held: Mapping[str, HeldFile]) -> Draft:
    dtypes = dtype_runs((start, BY_NAME[dtype]) for dtype, _, start in stream.blobs)
    return Draft(stream.head(), stream.bounds, dtypes, stream.extents(held))
