"""Serving an averager's state: copied when a peer asks, under a grant that ends when sharing does."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from blake3 import blake3

from p2psync._errors import NoStateError
from p2psync._node.api import Patience, Position, Still
from p2psync._staging import Streams
from p2psync._store.live import Verify
from p2psync.hivemind._libp2p.endpoint import Endpoint

AVERAGING = "waiting for an averaging round to end"
STEPPING = "waiting for its optimizer step"
# A peer that is one epoch behind may still join in. Any download may also just straddle the end of an epoch.
TOLERATED_LAG = 1


def state_name(protocol: str) -> str:
    """What all peers of a run publish under. A prefix can be longer than a name may be."""
    return f"{protocol[:200]}#{blake3(protocol.encode()).hexdigest(8)}"


class HeldState(NamedTuple):
    epoch: int
    state: object
    verify: Verify | None = None
    """For a part of the state that no lock holds still."""


class Sharing:
    """One averager as a `LiveSource`."""

    def __init__(self, averager: Any, endpoint: Endpoint, protocol: str) -> None:
        self._averager = averager
        self._endpoint = endpoint
        self._protocol = protocol
        self.name = state_name(protocol)
        self._granting = threading.Lock()
        self._key: bytes | None = None
        self._closed = False
        endpoint.answer(protocol, lambda _: self._grant())

    def revoke(self) -> None:
        """Shut out every peer that was introduced so far, in mid-transfer too, and free the snapshots."""
        with self._granting:
            if self._key is not None:
                self._endpoint.core.revoke(self._key)
                self._endpoint.core.unpublish(self.name)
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
                self._endpoint.core.serve_live(self.name, self, max_lag=TOLERATED_LAG)
                self._key = self._endpoint.core.grant(self.name)
            return self._key

    @property
    def position(self) -> Position:
        """Nothing tells us when the tensors change within an epoch."""
        return Position(int(self._averager._shared_epoch), jumps=self._averager._loads)

    def preview(self) -> object:
        return self._averager._preview()

    @contextlib.contextmanager
    def hold_still(self, step: int | None, patience: Patience) -> Iterator[Still | None]:
        if not (self._averager.allow_state_sharing and self._averager.is_alive()):
            raise NoStateError("it has stopped sharing its state")
        with self._averager._held_state(patience) as (epoch, state, verify):
            still = Still(self.position._replace(step=epoch), state, Streams.capture(), verify)
            yield still if step in (None, epoch) else None
