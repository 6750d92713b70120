"""Taking turns: the training thread runs blocks, and server threads take snapshots between them."""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from p2psync._errors import NoStateError, SyncError
from p2psync._format import manifest
from p2psync._staging import Stager
from p2psync._store.catalog import Catalog
from p2psync._store.snapshot import POLL_S, Snapshot
from p2psync._text import printable
from p2psync._threads import Stop, Stopped
from p2psync._training.state import Capture, Parts

# What a joiner is told that it waits for.
UPDATING = "inside an update"
PAUSED = "paused"
LOADING = "loading a state itself"

# A newcomer shares a snapshot that is in flight, which spares training a pause, unless it is older than this.
_SHARED_S = 60.0
# The ranks of a joiner ask for a step just ahead of the run. One that takes longer than this is not near.
_AHEAD_S = 5.0


class LiveRun:
    """A `LiveState` that is published only as it was at the end of a block."""

    def __init__(self, catalog: Catalog, stager: Stager, name: str, parts: Parts, step: int) -> None:
        self.step = step
        self._catalog = catalog
        self._stager = stager
        self._name = name
        self._parts = parts
        self._in_block = threading.RLock()
        self._first_in_line = threading.Lock()
        self._changed = threading.Condition()
        self._phase: str | None = None
        self._failed: set[str] = set()  # the kinds of block that have left the state torn
        self._capture: Capture | None = Capture(parts, step)
        self._why_no_capture = ""
        self._wanted: list[int | None] = []  # the step that each waiting server thread wants
        self._copying = False
        self._held_at_end = False  # nothing can have changed since the capture
        self._snapshots: list[Snapshot] = []
        self._given: dict[bytes, float] = {}  # for each peer, when the last snapshot that it got was taken
        self._current: Snapshot | None = None  # of the last capture
        manifest.draft(self._capture.published())  # so that the caller hears of a value that cannot travel

    @contextlib.contextmanager
    def block(self, phase: str) -> Iterator[None]:
        """Keep snapshots out, and capture the state at the end. Within another block, it does nothing."""
        with self._in_block:
            if self._phase is not None:
                yield
                return
            try:
                with self._changed:
                    self._let_snapshots_finish()
                    self._phase = phase
                for part in self._parts.values():
                    part.begin()
                yield
            finally:
                if self._phase is not None:
                    self._end_block()

    @contextlib.contextmanager
    def changing(self, phase: str) -> Iterator[None]:
        """Inside a block: an exception leaves the state torn. A pause mends only what a pause has torn."""
        try:
            yield
        except BaseException:
            self._failed.add(phase)
            raise
        self._failed = self._failed - {PAUSED} if phase == PAUSED else set()

    def forget_snapshots(self) -> None:
        """The run has jumped, so newcomers must not share what was taken before."""
        with self._changed:
            self._snapshots, self._current = [], None

    def _end_block(self) -> None:
        capture = None
        try:
            if not self._failed:
                capture = Capture(self._parts, self.step)
        finally:
            with self._changed:
                self._phase, self._capture = None, capture
                if capture is None:
                    self._why_no_capture = "yet to complete an update since one failed"
                else:
                    self._current = None
                try:
                    self._held_at_end = True
                    self._let_snapshots_finish()
                finally:
                    self._held_at_end = False

    def _let_snapshots_finish(self) -> None:
        """Whoever has waited for this moment gets it, however soon the next block would begin."""
        if self._wanted or self._copying:
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._copying and not any(map(self._can_copy, self._wanted)))

    def _can_copy(self, step: int | None) -> bool:
        return self._phase is None and self._capture is not None and step in (None, self._capture.step)

    def checkout(
        self, step: int | None, peer: bytes, stop: Stop, waiting_for: Callable[[str], None]
    ) -> Snapshot | None:
        def pause() -> None:
            stop.check()
            waiting_for(self._obstacle(step))

        try:
            if step is not None:  # the moment may pass, so there is no time to warm up
                return self._wait_and_copy(step, peer, pause)
            while not self._first_in_line.acquire(timeout=POLL_S):
                pause()
            try:
                self._warm_up(peer)
                return self._wait_and_copy(None, peer, pause)
            finally:
                self._first_in_line.release()
        except (SyncError, Stopped):
            raise
        except Exception as error:
            raise NoStateError(f"its state could not be read ({printable(repr(error))})") from error

    def _obstacle(self, step: int | None) -> str:
        if step is not None and step > self.step + 1:
            return f"yet to reach step {step}"
        return self._phase or (self._why_no_capture if self._capture is None else "copying its state")

    def _existing(self, step: int | None, peer: bytes) -> Snapshot | None:
        """The snapshot that the peer has begun, or else the current one, or else one that others are fetching.

        A peer that comes back after finishing a snapshot wants a newer one.
        """
        now = time.monotonic()
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.is_readable]
        usable = [snapshot for snapshot in reversed(self._snapshots) if step in (None, snapshot.step)]
        last_given = self._given.get(peer, float("-inf"))
        news = [snapshot for snapshot in usable if snapshot.created > last_given and snapshot.is_in_flight(now)]
        # With every retained version in flight, one more would evict somebody's, so an old one must do.
        crowded = sum(snapshot.is_in_flight(now) for snapshot in self._snapshots) >= self._catalog.keep_versions
        choices = [
            *(snapshot for snapshot in usable if snapshot.is_leased_to(peer)),
            *(snapshot for snapshot in usable if snapshot is self._current),
            *(snapshot for snapshot in news if crowded or now - snapshot.created < _SHARED_S),
        ]
        return choices[0] if choices else None

    def _warm_up(self, peer: bytes) -> None:
        """Leave a buffer in the stager's pool, so that training need not wait while one is mapped or pinned."""
        self._catalog.sweep()
        with self._changed:
            capture = self._capture
            # A full catalog reuses the buffer of the snapshot that it evicts.
            if self._existing(None, peer) or len(self._snapshots) >= self._catalog.keep_versions or capture is None:
                return
        try:
            _, bounds, placements = manifest.draft(capture.published())
        except RuntimeError:  # a block is running, and has added to a dict
            return
        gpu = next((tensor.device for tensor, _ in placements if tensor.is_cuda), None)
        np.frombuffer(self._stager.allocate(bounds[-1], pin_for=gpu), np.uint8)[:: mmap.PAGESIZE] = 0

    def _wait_and_copy(self, step: int | None, peer: bytes, pause: Callable[[], None]) -> Snapshot | None:
        deadline = time.monotonic() + _AHEAD_S
        while True:
            with self._changed, self._wanting(step):
                while True:
                    if snapshot := self._existing(step, peer):
                        snapshot.lease(peer)
                        self._given[peer] = snapshot.created
                        return snapshot
                    if self._can_copy(step) and not self._copying:
                        break
                    if step is not None and self._is_out_of_reach(step, time.monotonic() > deadline):
                        return None
                    pause()
                    self._changed.wait(POLL_S)
                self._copying, capture = True, self._capture
            try:
                assert capture is not None
                if snapshot := self._copy(capture, peer):
                    return snapshot
            finally:
                with self._changed:
                    self._copying = False
                    self._changed.notify_all()

    @contextlib.contextmanager
    def _wanting(self, step: int | None) -> Iterator[None]:
        self._wanted.append(step)
        try:
            yield
        finally:
            self._wanted.remove(step)
            self._changed.notify_all()

    def _is_out_of_reach(self, step: int, late: bool) -> bool:
        return step < self.step or (late and step > self.step + (self._phase == UPDATING))

    def _copy(self, capture: Capture, peer: bytes) -> Snapshot | None:
        """None if a tensor has changed since the capture. The next block's end will do instead."""
        changed = capture.changed(thorough=False)
        if changed is None:
            snapshot = self._catalog.publish(self._name, capture.published(), capture.step, capture.streams)
            snapshot.lease(peer)
            changed = capture.changed(thorough=not self._held_at_end)
            if changed is None:
                with self._changed:
                    self._snapshots.append(snapshot)
                    oldest = self._snapshots[0].created
                    self._given = {other: at for other, at in self._given.items() if at >= oldest}
                    self._given[peer] = snapshot.created
                    self._current = snapshot
                return snapshot
            self._catalog.discard(self._name, snapshot)
        with self._changed:
            self._capture, self._why_no_capture = None, f"between updates, with {changed} changed since the last"
        return None
