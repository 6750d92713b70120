"""Taking snapshots of a live source as peers ask for them."""

from __future__ import annotations

import contextlib
import logging
import mmap
import threading
import time

import numpy as np

from p2psync._errors import NoStateError, SyncError
from p2psync._format import manifest
from p2psync._store.live import COPYING, POLL_S, LiveSource, Patience, Torn
from p2psync._store.reuse import Ask, PauseBudget, ReusePolicy
from p2psync._store.snapshot import Snapshot
from p2psync._store.versions import Versions, first_gpu
from p2psync._text import printable
from p2psync._threads import Stop, Stopped, for_each

logger = logging.getLogger("p2psync")

# A snapshot is kept this long for further joiners, while its source stays at that step.
_UNUSED_S = 30.0
# One thread pages in this much at a time. A virtual machine may give fresh memory at only 500 MB/s to each core.
_TOUCHED_BYTES = 8 << 20


class _OutOfReach(Exception):
    """The source will not be at that step, or is no longer served."""


class OnDemand:
    """Any thread may use it."""

    def __init__(self, source: LiveSource, versions: Versions, max_lag: int | None) -> None:
        self.source = source
        self.detached = False
        self._versions = versions
        self._policy = ReusePolicy(max_lag)
        self._budget = PauseBudget()
        self._lock = threading.Lock()
        self._copying = threading.Lock()
        self._first_in_line: dict[int | None, Patience] = {}  # for each step that is asked for

    @property
    def step(self) -> int:
        return self.source.position.step

    def checkout(self, step: int | None, peer: bytes, patience: Patience) -> Snapshot | None:
        """A snapshot leased to the peer, taken now if need be. Blocks. None if the source cannot give that step."""
        ask = Ask(peer, step, time.monotonic())
        try:
            while not (snapshot := self._reuse(ask) or self._take_or_wait(ask, patience)):
                patience.check()
        except _OutOfReach:
            return None
        except Stopped:
            raise
        except Exception as error:  # reading a state runs the user's code
            expected = isinstance(error, SyncError)
            if not isinstance(error, NoStateError):
                logger.warning("cannot serve the state: %s", error, exc_info=not expected)
            reason = str(error) if expected else f"its state could not be read ({printable(repr(error))})"
            raise NoStateError(reason) from None
        return snapshot

    def sweep(self) -> None:
        """Free the snapshots that nobody needs. They can be taken again."""
        now, step = time.monotonic(), self.step

        def is_spent(snapshot: Snapshot) -> bool:
            outdated = snapshot.step != step or now - snapshot.created > _UNUSED_S
            return snapshot.position is not None and outdated and not snapshot.leases.demand(now)

        self._versions.remove(is_spent)

    def _reuse(self, ask: Ask) -> Snapshot | None:
        position = self.source.position
        with self._lock:
            now, snapshots = time.monotonic(), self._versions.snapshots
            crowded = sum(snapshot.leases.is_in_flight(now) for snapshot in snapshots) >= self._versions.keep
            chosen = self._policy.choose(ask, snapshots, position, now, costly=crowded or not self._budget.allows(now))
            if chosen is not None:
                self._give(chosen, ask.peer)
            else:
                for old in snapshots:
                    if old.leases.is_held_by(ask.peer, now):  # it has moved on, but may want deltas against this
                        old.leases.release(ask.peer, now, keep=True)
        return chosen

    def _give(self, snapshot: Snapshot, peer: bytes) -> None:
        snapshot.lease(peer)
        self._policy.note_given(peer, snapshot)

    def _take_or_wait(self, ask: Ask, patience: Patience) -> Snapshot | None:
        if self.detached:
            raise _OutOfReach
        if not self._budget.allows(time.monotonic()):
            patience.waiting_for("letting its training run between two copies")
            patience.advance()
        elif (first := self._first_in_line.setdefault(ask.step, patience)) is not patience:
            patience.phase, patience.done = first.phase, max(first.done, patience.done)
        else:
            try:
                return self._take(ask, patience)
            finally:
                del self._first_in_line[ask.step]
        time.sleep(POLL_S)
        return None

    def _take(self, ask: Ask, patience: Patience) -> Snapshot | None:
        """None if it must be tried again."""
        self.sweep()
        buffer = self._warm(patience) if ask.step is None else None  # a given step might pass meanwhile
        snapshot, times = None, list[float]()

        def advance() -> None:
            times.append(time.monotonic())
            patience.advance()

        with contextlib.suppress(Torn), contextlib.ExitStack() as after, contextlib.ExitStack() as on_failure:
            with self.source.hold_still(ask.step, patience) as still:
                if still is None or self.detached:
                    raise _OutOfReach
                after.enter_context(patience.holding(self._copying, COPYING))
                began = time.monotonic()
                if (shared := self._reuse(ask)) or not self._budget.allows(began):
                    return shared
                after.callback(lambda: self._budget.spend(began, *times, time.monotonic()))
                patience.waiting_for(COPYING)
                del buffer  # to the pool, where the copy finds it
                snapshot = self._versions.publish(
                    still.state, still.position.step, still.streams, advance, still.verify
                )
                on_failure.callback(self._versions.discard, snapshot)
            with self._lock:
                self._give(snapshot, ask.peer)
                snapshot.position = still.position
            if self.detached:
                raise _OutOfReach
            on_failure.pop_all()
            return snapshot
        return None

    def _warm(self, patience: Patience) -> memoryview | None:
        """Map, pin and touch the buffer now, so that the source need not hold still for that."""
        if len(self._versions.snapshots) >= self._versions.keep:
            return None  # the buffer of the snapshot that is evicted will do
        try:
            _, bounds, placed = manifest.draft(self.source.preview())
        except RuntimeError:  # the source is changing, and has added to a dict
            return None
        patience.waiting_for(COPYING)
        buffer = self._versions.stager.allocate(bounds[-1], pin_for=first_gpu(placed.tensors))

        def touch(start: int) -> None:
            np.frombuffer(buffer, np.uint8)[start : start + _TOUCHED_BYTES : mmap.PAGESIZE] = 0
            patience.advance()
            patience.check()

        for_each(range(0, len(buffer), _TOUCHED_BYTES), touch, Stop())
        return buffer
