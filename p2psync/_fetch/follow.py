"""Waiting for a version that a follower has not seen."""

from __future__ import annotations

import trio

from p2psync._errors import NoStateError
from p2psync._fetch.peers import Peers
from p2psync._lanes.remote_peer import RemotePeer

# Asking costs the donor nothing, and also keeps the lane's NAT mappings alive.
_POLL_S = 0.1


class Subscription:
    def __init__(self, patience: float) -> None:
        """`patience` is how long to wait for a peer that has nothing published."""
        self._patience = patience
        self._seen: tuple[RemotePeer, int] | None = None
        self._pending: tuple[RemotePeer, int] | None = None
        self._delivered: tuple[int, str] | None = None

    async def wait(self, peers: Peers) -> None:
        """Return once a peer has published again since we last looked, or another is at a higher step."""
        give_up_at = trio.current_time() + self._patience
        while True:
            peers.start_afresh()
            try:
                donor, step = await peers.survey(None)
            except NoStateError:
                if trio.current_time() >= give_up_at:
                    raise
            else:
                give_up_at = trio.current_time() + self._patience
                if self._seen is None or self._delivered is None or step > self._delivered[0]:
                    break
                if donor is self._seen[0] and donor.serial != self._seen[1]:  # at any step: it may be a rollback
                    break
            await trio.sleep(_POLL_S)
        self._pending = (donor, donor.serial)

    def is_news(self, step: int, version: bytes) -> bool:
        """The same state may have been published again, or fetched already because it came while we looked."""
        news = (step, version.hex()) != self._delivered
        if not news:
            self._seen = self._pending
        return news

    def delivered(self, step: int, version: str) -> None:
        """Only now is it seen, so that a fetch that failed or was cancelled is made again."""
        self._seen, self._delivered = self._pending, (step, version)
