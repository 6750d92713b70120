"""Serving an averager's state: copied when a peer asks, under a grant that ends when sharing does."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from blake3 import blake3

from p2psync._errors import NoStateError, SyncError
from p2psync._staging import Streams
from p2psync._store.snapshot import POLL_S, Snapshot
from p2psync._text import printable
from p2psync._threads import Stop, Stopped
from p2psync.hivemind._libp2p.endpoint import Endpoint
from p2psync.hivemind._log import logger

# A peer that is one epoch behind may still join in. Any download may also just straddle the end of an epoch.
TOLERATED_LAG = 1


def state_name(protocol: str) -> str:
    """What all peers of a run publish under. A prefix can be longer than a name may be."""
    return f"{protocol[:200]}#{blake3(protocol.encode()).hexdigest(8)}"


@dataclass(frozen=True)
class Patience:
    """Waits that tell what they are for, and that `check` can end by raising."""

    check: Callable[[], object] = lambda: None
    waiting_for: Callable[[str], object] = lambda _: None

    def until(self, ready: Callable[[float], bool], phase: str) -> None:
        """`ready` is given the most seconds that it may block for."""
        while not ready(POLL_S):
            self.waiting_for(phase)
            self.check()

    @contextlib.contextmanager
    def holding(self, lock: Any, phase: str) -> Iterator[None]:
        self.until(lambda seconds: lock.acquire(timeout=seconds), phase)
        try:
            yield
        finally:
            lock.release()


class Sharing:
    """The catalog's `LiveState` for one averager."""

    def __init__(self, averager: Any, endpoint: Endpoint, protocol: str) -> None:
        self._averager = averager
        self._endpoint = endpoint
        self._protocol = protocol
        self._name = state_name(protocol)
        self._copying = threading.Lock()
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._granting = threading.Lock()
        self._key: bytes | None = None
        self._closed = False
        endpoint.answer(protocol, lambda _: self._grant())

    def revoke(self) -> None:
        """Shut out every peer that was introduced so far, in mid-transfer too, and free the snapshots."""
        with self._granting:
            if self._key is not None:
                self._endpoint.engine.network.keyring.revoke(self._key)
                self._endpoint.engine.catalog.unpublish(self._name)
            self._key = None

    def close(self) -> None:
        self._closed = True
        self.revoke()
        self._endpoint.stop_answering(self._protocol)

    def _grant(self) -> bytes | None:
        with self._granting:
            if self._closed or not self._averager.allow_state_sharing:
                return None
            if self._key is None:
                self._endpoint.engine.catalog.attach(self._name, self)
                self._key = self._endpoint.engine.network.keyring.grant(self._name)
            return self._key

    @property
    def step(self) -> int:
        return int(self._averager._shared_epoch)

    def checkout(
        self, step: int | None, peer: bytes, stop: Stop, waiting_for: Callable[[str], None]
    ) -> Snapshot | None:
        if step not in (None, self.step):
            return None
        patience = Patience(stop.check, waiting_for)
        with patience.holding(self._copying, "copying its state for another peer"):
            snapshot = self._begun(peer, step) or self._shareable() or self._copy(patience)
            snapshot.lease(peer)
        return snapshot if step in (None, snapshot.step) else None

    def _begun(self, peer: bytes, step: int | None) -> Snapshot | None:
        """What the peer has yet to finish. After one optimizer step, a new copy would share hardly a chunk with it."""
        for old in self._snapshots:
            if old.is_leased_to(peer):
                if old.is_readable and step in (None, old.step) and 0 <= self.step - old.step <= TOLERATED_LAG:
                    return old
                old.release(peer, keep=True)  # it may want deltas against it
        return None

    def _shareable(self) -> Snapshot | None:
        """Nothing tells us when the tensors change, so each peer gets a new copy unless that would evict another's."""
        now = time.monotonic()
        in_flight = [s for s in self._snapshots if s.is_in_flight(now) and s.is_readable]
        newest = max(in_flight, key=lambda snapshot: snapshot.created, default=None)
        full = len(in_flight) >= self._endpoint.settings.keep_versions
        return newest if full and newest is not None and newest.step == self.step else None

    def _copy(self, patience: Patience) -> Snapshot:
        if not (self._averager.allow_state_sharing and self._averager.is_alive()):
            raise NoStateError("it has stopped sharing its state")
        try:
            with self._averager._held_state(patience) as (epoch, state):
                patience.waiting_for("copying its state")
                snapshot = self._endpoint.engine.catalog.publish(self._name, state, epoch, Streams.capture())
        except Stopped:
            raise
        except Exception as error:  # get_current_state may be the user's
            logger.warning("Cannot share the state: %s", error, exc_info=not isinstance(error, SyncError))
            raise NoStateError(f"it could not copy its state ({type(error).__name__}: {printable(error)})") from None
        with self._granting:
            if self._key is None:  # sharing ended during the copy
                self._endpoint.engine.catalog.unpublish(self._name)
        self._snapshots.add(snapshot)
        return snapshot
