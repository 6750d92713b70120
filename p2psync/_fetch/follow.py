"""Waiting for a version that a follower has not seen."""

from __future__ import annotations

from p2psync._fetch.peers import Peers
from p2psync._fetch.remote_peer import RemotePeer


class Subscription:
    def __init__(self) -> None:
        self._seen: tuple[RemotePeer, int] | None = None
        self._pending: tuple[RemotePeer, int] | None = None
        self._delivered: tuple[int, str] | None = None

    async def wait(self, peers: Peers) -> None:
        """Return once a peer has published again since we last looked, or another is at a higher step."""
        peer = await peers.wait_for(self._has_published)
        self._pending = (peer, peer.serial)

    def _has_published(self, peer: RemotePeer, step: int) -> bool:
        if self._seen is None or self._delivered is None or step > self._delivered[0]:
            return True
        return peer is self._seen[0] and peer.serial != self._seen[1]  # at any step: it may be a rollback

    def is_news(self, step: int, version: bytes) -> bool:
        """The same state may have been published again, or fetched already because it came while we looked."""
        news = (step, version.hex()) != self._delivered
        if not news:
            self._seen = self._pending
        return news

    def delivered(self, step: int, version: str) -> None:
        """Only now is it seen, so that a fetch that failed or was cancelled is made again."""
        self._seen, self._delivered = self._pending, (step, version)
