"""Lanes to a peer that is known only by its PeerID."""

from __future__ import annotations

import math

import trio
from hivemind.p2p import PeerID

from p2psync._errors import Blame, SyncError, UnreachableError
from p2psync._net.dial.dialer import Dialer, Spares
from p2psync._net.lane import Lane
from p2psync.hivemind._libp2p.endpoint import Endpoint


class PeerDialer:
    """A `Dialer` that asks the peer for a ticket, and for a new one once that has failed."""

    def __init__(self, endpoint: Endpoint, peer: PeerID, protocol: str) -> None:
        self._endpoint, self._peer, self._protocol = endpoint, peer, protocol
        self._dialer: Dialer | None = None
        self._introducing = trio.Lock()
        self.label, self.ticket = str(peer), None

    async def dial(self, spares: Spares | None = None) -> Lane:
        dialer = None
        try:
            async with self._introducing:
                if self._dialer is None:
                    ticket = await self._endpoint.introduce(self._peer, self._protocol)
                    self._dialer = self._endpoint.dialer(self._peer, self._protocol, ticket)
                dialer = self._dialer
            return await dialer.dial(spares)
        except SyncError as error:
            if dialer is self._dialer:
                self.close()
            if error.blame is Blame.LOCAL:
                raise
            raise UnreachableError(str(error)) from None

    def has_better_than(self, lane: Lane) -> bool:
        return self._dialer is not None and self._dialer.has_better_than(lane)

    def most_lanes_like(self, lane: Lane) -> float:
        return math.inf

    def note_silence(self, lane: Lane) -> None:
        if self._dialer is not None:
            self._dialer.note_silence(lane)

    def close(self) -> None:
        if self._dialer is not None:
            self._dialer.close()
            self._dialer = None
