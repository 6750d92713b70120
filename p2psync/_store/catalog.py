"""The states that a node serves, by name. It is the one owner of snapshots."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from p2psync._errors import NoStateError
from p2psync._staging import Stager, Streams
from p2psync._store.history import History
from p2psync._store.live import LiveSource, Patience
from p2psync._store.on_demand import OnDemand
from p2psync._store.served import Gone
from p2psync._store.snapshot import Snapshot
from p2psync._store.versions import Versions
from p2psync._text import printable


class Catalog:
    """Any thread may use it."""

    def __init__(self, stager: Stager, keep_versions: int) -> None:
        self._stager = stager
        self._keep_versions = keep_versions
        self._lock = threading.Lock()
        self._preparing: dict[str, tuple[str, threading.Event]] = {}
        self._versions: dict[str, Versions] = {}
        self._live: dict[str, OnDemand] = {}

    def publish(self, name: str, state: object, step: int, streams: Streams) -> Snapshot:
        """Copy the state and make it current. Blocks for the copy. A state that is refused changes nothing."""
        return self._versions_of(name).publish(state, step, streams)

    def adopt(self, name: str, snapshot: Snapshot) -> None:
        """Make a version current whose bytes lie elsewhere. It evicts nothing: the caller will `discard` it."""
        self._versions_of(name).remove(lambda _: False, adding=snapshot)

    def discard(self, name: str, snapshot: Snapshot) -> None:
        self._versions_of(name).discard(snapshot)

    def serve_live(self, name: str, source: LiveSource, *, max_lag: int | None = None) -> None:
        """Serve the source until `unpublish`. No peer is given a snapshot more than `max_lag` steps behind it."""
        self.unpublish(name)
        self._live[name] = OnDemand(source, self._versions_of(name), max_lag)

    @contextlib.contextmanager
    def preparing(self, name: str, phase: str) -> Iterator[None]:
        """Peers that ask for this name wait until the block ends, and are told the phase."""
        self._preparing[name] = phase, (over := threading.Event())
        try:
            yield
        finally:
            del self._preparing[name]
            over.set()

    def unpublish(self, name: str) -> None:
        with self._lock:
            live, versions = self._live.pop(name, None), self._versions.pop(name, None)
        if live is not None:
            live.detached = True
        if versions is not None:
            versions.remove(lambda _: True)

    def is_live(self, name: str) -> bool:
        return name in self._live

    def names(self) -> list[str]:
        return sorted({*filter(self.snapshots, self._versions.copy()), *self._live.copy()})

    def snapshots(self, name: str) -> tuple[Snapshot, ...]:
        """Oldest first."""
        versions = self._versions.get(name)
        return versions.snapshots if versions else ()

    def history(self, name: str) -> History:
        versions = self._versions.get(name)
        return versions.history if versions else History()

    def sweep(self) -> None:
        """Free the snapshots of live sources that nobody needs, and the deltas of states that nobody follows."""
        for live in self._live.copy().values():
            live.sweep()
        for versions in self._versions.copy().values():
            versions.history.sweep(time.monotonic())

    def peek(self, name: str, step: int | None) -> tuple[int, int]:
        """The step that `checkout` would give, and a number that changes with each publication. It costs nothing."""
        if name in self._preparing and not self.snapshots(name):
            return step or 0, 0
        live = self._live.get(name)
        if live is not None and (step is None or step >= live.step):  # it may be about to reach that step
            current = live.step if step is None else step
            return current, current
        snapshot = self._pick(name, step)
        return snapshot.step, snapshot.serial

    def checkout(self, name: str, step: int | None, peer: bytes, patience: Patience) -> Snapshot:
        """The current version, or the one at `step`, leased to the peer. Blocks while a live source is copied."""
        if preparing := self._preparing.get(name):
            patience.until(preparing[1].wait, preparing[0])
        while live := self._live.get(name):
            if snapshot := live.checkout(step, peer, patience):
                return snapshot
            if not live.detached:
                break
        snapshot = self._pick(name, step)
        snapshot.lease(peer)
        return snapshot

    def find(self, name: str, version: bytes) -> Snapshot:
        for snapshot in reversed(self.snapshots(name)):
            if snapshot.version == version:
                return snapshot
        raise Gone

    def find_base(self, name: str, chunk_hash: bytes) -> tuple[Snapshot, int] | None:
        """A retained version that has a chunk with this hash, and that chunk's number."""
        for snapshot in self.snapshots(name):
            if (chunk := snapshot.numbers.get(chunk_hash)) is not None:
                return snapshot, chunk
        return None

    def release(self, name: str, version: bytes, peer: bytes, *, keep: bool) -> None:
        """The peer is through with this version, and so with every other of that name."""
        for snapshot in self.snapshots(name):
            snapshot.leases.release(peer, time.monotonic(), keep=keep and snapshot.version == version)

    def note_away(self, peer: bytes) -> None:
        """The peer's last lane has closed."""
        for name in self._live.copy():
            for snapshot in self.snapshots(name):
                snapshot.leases.note_away(peer)

    def _versions_of(self, name: str) -> Versions:
        with self._lock:
            return self._versions.setdefault(name, Versions(self._stager, self._keep_versions))

    def _pick(self, name: str, step: int | None) -> Snapshot:
        live = self._live.get(name)
        whole = [snapshot for snapshot in self.snapshots(name) if snapshot.position or live is None]
        for snapshot in reversed(whole):
            if step == snapshot.step or (step is None and not snapshot.superseded):
                return snapshot
        if whole and step is None:
            raise NoStateError("its last publish failed during the copy. Have it publish again")
        if steps := [snapshot.step for snapshot in whole] + ([live.step] if live else []):
            raise NoStateError(f"it holds step {', '.join(map(str, dict.fromkeys(steps)))}, not step {step}")
        raise NoStateError(f"nothing is published under the name '{printable(name, 80)}'")
