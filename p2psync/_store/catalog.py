"""The states that a node serves: a few versions under each name."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Protocol

from p2psync._errors import NoStateError
from p2psync._format import manifest
from p2psync._staging import Stager, Streams
from p2psync._store.served import Gone
from p2psync._store.snapshot import Snapshot
from p2psync._text import printable
from p2psync._threads import Stop

# A live state's snapshot is kept this long for further joiners, while the state stays at its step.
_UNUSED_LIVE_S = 30.0


class LiveState(Protocol):
    """A state that is published only when a peer asks for it."""

    @property
    def step(self) -> int: ...

    def checkout(
        self, step: int | None, peer: bytes, stop: Stop, waiting_for: Callable[[str], None]
    ) -> Snapshot | None:
        """A version leased to the peer, published now if need be. Blocks. None leaves it to the retained versions."""


def choose_victim(demands: list[int]) -> int:
    """Which of the retained versions, oldest first, makes room for a new one.

    The oldest that nobody is fetching goes first. Among versions in flight the newest goes, because its
    receivers have the least to lose; so one transfer always finishes, however often the donor publishes.
    """
    return min(range(len(demands)), key=lambda i: (demands[i], -i if demands[i] else i))


class Catalog:
    """Any thread may use it."""

    def __init__(self, stager: Stager, keep_versions: int) -> None:
        self._stager = stager
        self.keep_versions = keep_versions
        self._lock = threading.Lock()
        self._publishing = threading.Lock()
        self._versions: dict[str, list[Snapshot]] = {}
        self._live: dict[str, LiveState] = {}

    def publish(self, name: str, state: object, step: int, streams: Streams) -> Snapshot:
        """Copy the state and make it current. Blocks for the copy. A state that is refused changes nothing."""
        head, bounds, placements = manifest.draft(state)
        snapshot = Snapshot(step, head, bounds, [(offset, tensor.dtype) for tensor, offset in placements])
        gpu = next((tensor.device for tensor, _ in placements if tensor.is_cuda), None)
        self._stager.check_readable((tensor.device for tensor, _ in placements if tensor.is_cuda), streams)
        with self._publishing:
            # Evicting first lets the new version reuse the old one's memory. A peer that asks meanwhile
            # is given the new version, and waits for its copy.
            with self._lock:
                versions = self._versions.setdefault(name, [])
                earlier, victims = list(versions), []
                while len(versions) >= self.keep_versions:
                    now = time.monotonic()
                    victims.append(versions.pop(choose_victim([old.demand(now) for old in versions])))
                versions.append(snapshot)
            try:
                for victim in victims:
                    victim.retire()
                data = self._stager.allocate(bounds[-1], pin_for=gpu)
                self._stager.gather(placements, data, streams)
            except BaseException:
                if victims and earlier[-1] in victims:  # or followers would be rolled back to an older version
                    for old in earlier:
                        old.superseded = True
                self.discard(name, snapshot)
                raise
            snapshot.fill(data)
        return snapshot

    def attach(self, name: str, live: LiveState) -> None:
        self.unpublish(name)
        with self._lock:
            self._live[name] = live

    def unpublish(self, name: str) -> None:
        self.detach(name)
        self._remove(name, lambda _: True)

    def discard(self, name: str, snapshot: Snapshot) -> None:
        self._remove(name, lambda other: other is snapshot)

    def detach(self, name: str) -> None:
        """Leave the name to its published versions."""
        with self._lock:
            self._live.pop(name, None)

    def is_live(self, name: str) -> bool:
        return name in self._live

    def names(self) -> list[str]:
        with self._lock:
            return sorted({*self._versions, *self._live})

    def sweep(self) -> None:
        """Free the versions of live states that nobody is fetching. They can be taken again."""
        now = time.monotonic()

        def is_spent(step: int, snapshot: Snapshot) -> bool:
            outdated = snapshot.step != step and snapshot.version is not None  # unhashed, it is about to be leased
            return not snapshot.demand(now) and (outdated or now - snapshot.created > _UNUSED_LIVE_S)

        for name, live in list(self._live.items()):
            self._remove(name, functools.partial(is_spent, live.step))

    def _remove(self, name: str, doomed: Callable[[Snapshot], bool]) -> None:
        with self._lock:
            versions = self._versions.pop(name, [])
            removed = [snapshot for snapshot in versions if doomed(snapshot)]
            if kept := [snapshot for snapshot in versions if snapshot not in removed]:
                self._versions[name] = kept
        for snapshot in removed:
            snapshot.retire()

    def peek(self, name: str, step: int | None) -> tuple[int, int]:
        """The step that `checkout` would give, and a number that changes with each publication. It costs nothing."""
        live = self._live.get(name)
        if live is not None and (step is None or step >= live.step):  # it may be about to reach that step
            current = live.step if step is None else step
            return current, current
        with self._lock:
            snapshot = self._pick(name, step)
        return snapshot.step, snapshot.serial

    def checkout(
        self, name: str, step: int | None, peer: bytes, stop: Stop, waiting_for: Callable[[str], None]
    ) -> Snapshot:
        """The current version, or the one at `step`, leased to the peer. Blocks while a live state is copied."""
        live = self._live.get(name)
        if live is not None and (snapshot := live.checkout(step, peer, stop, waiting_for)):
            if self._live.get(name) is live:
                return snapshot
            self.discard(name, snapshot)  # it was unpublished while the peer waited
        with self._lock:
            snapshot = self._pick(name, step)
            snapshot.lease(peer)
        return snapshot

    def _pick(self, name: str, step: int | None) -> Snapshot:
        versions = self._versions.get(name, [])
        for snapshot in reversed(versions):
            if step == snapshot.step or (step is None and not snapshot.superseded):
                return snapshot
        if versions and step is None:
            raise NoStateError("its last publish failed during the copy. Have it publish again")
        steps = [snapshot.step for snapshot in versions]
        if name in self._live:
            steps.append(self._live[name].step)
        if steps:
            raise NoStateError(f"it holds step {', '.join(map(str, dict.fromkeys(steps)))}, not step {step}")
        raise NoStateError(f"nothing is published under the name '{printable(name, 80)}'")

    def find(self, name: str, version: bytes) -> Snapshot:
        with self._lock:
            for snapshot in reversed(self._versions.get(name, [])):
                if snapshot.version == version:
                    return snapshot
        raise Gone

    def find_base(self, name: str, chunk_hash: bytes) -> tuple[Snapshot, int] | None:
        """A retained version that has a chunk with this hash, and that chunk's number."""
        with self._lock:
            versions = list(self._versions.get(name, []))
        for snapshot in versions:
            if (chunk := snapshot.numbers.get(chunk_hash)) is not None:
                return snapshot, chunk
        return None

    def release(self, name: str, version: bytes, peer: bytes, *, keep: bool) -> None:
        """The peer is through with this version, and so with every other of that name."""
        with self._lock:
            versions = list(self._versions.get(name, []))
        for snapshot in versions:
            snapshot.release(peer, keep=keep and snapshot.version == version)
