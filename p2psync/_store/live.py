"""What a live source is: a state that keeps changing, and is copied only when a peer asks for it.

A source says where it stands and can hold still. The catalog decides when to copy it, and who shares a copy.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from p2psync._staging import Streams
from p2psync._torch import Tensor

# How soon a wait for another thread's work notices cancellation.
POLL_S = 0.05
COPYING = "copying its state"
# One count for all waits, so that a peer's never goes back when it takes on another's.
_ticks = itertools.count(1)

Verify = Callable[[Callable[[Tensor], Tensor]], object]
"""Raises `Torn` unless a copy is whole. It is given a function from each of the state's tensors to its copy."""


class Position(NamedTuple):
    """Where a live source stands."""

    step: int
    changes: int | None = None
    """While this stays the same, so does the state. None if the source cannot tell."""
    jumps: int = 0
    """Counts the times that the state was replaced, as by a load. No copy from before a jump is shared."""


class Still(NamedTuple):
    """A state that is not changing."""

    position: Position
    state: object
    streams: Streams
    verify: Verify | None = None


class Torn(Exception):
    """The state changed although it was held. The copy is thrown away, and the source is asked again."""


class Patience:
    """A peer's wait: what it is told meanwhile, and whether it is still there."""

    def __init__(self, check: Callable[[], object] = lambda: None) -> None:
        self.check = check
        """Raises once nobody is waiting any more."""
        self.phase = COPYING
        self.done = 0
        """Grows while the work advances. A peer gives up on a donor whose count stands still for long."""

    def waiting_for(self, phase: str) -> None:
        """`phase` completes "waiting for a peer, which is ..."."""
        self.phase = phase

    def advance(self) -> None:
        self.done = next(_ticks)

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


class LiveSource(Protocol):
    """Server threads call it. A `SyncError` from it reaches the peer as it is."""

    @property
    def position(self) -> Position:
        """It must cost nothing."""

    def preview(self) -> object:
        """Tensors laid out like the state's, or None. No value is read: it tells what buffer to prepare."""

    def hold_still(self, step: int | None, patience: Patience) -> contextlib.AbstractContextManager[Still | None]:
        """Wait until the state is whole, at `step` if one is given, and keep it so for the length of the block.

        Gives None if that step is out of reach. May raise `Torn`, on leaving too. Several threads may be in here,
        each for another `step`.
        """
