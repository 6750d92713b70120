"""What the fetches of one `follow` or `subscribe` share: which version is news, and what the last one left."""

from __future__ import annotations

from p2psync._delivery.patching import Pending
from p2psync._fetch.peers import Peers
from p2psync._fetch.remote_peer import RemotePeer


class Series:
    def __init__(self, *, rollback: bool, patching: bool) -> None:
        self.pending = Pending() if patching else None
        """None if each version is assembled whole."""
        self._rollback = rollback
        self._seen: tuple[RemotePeer, int] | None = None
        self._looked_at: tuple[RemotePeer, int] | None = None
        self._step: int | None = None
        self._version: bytes | None = None

    async def wait(self, peers: Peers) -> None:
        """Return once a peer has published again since we last looked, or another is at a higher step."""
        peer = await peers.wait_for(self._has_published)
        self._looked_at = (peer, peer.serial)

    def _has_published(self, peer: RemotePeer, step: int) -> bool:
        if self._step is None or step > self._step:
            return True
        if step < self._step and not self._rollback:
            return False
        return self._seen is None or (peer is self._seen[0] and peer.serial != self._seen[1])

    def is_news(self, step: int, version: bytes) -> bool:
        """The same state may have been published again, or fetched already because it came while we looked."""
        goes_back = self._step is not None and step < self._step
        news = (step, version) != (self._step, self._version) and (self._rollback or not goes_back)
        if not news:
            self._seen = self._looked_at
        return news

    def taken(self, step: int, version: bytes) -> None:
        """Only now is it seen, so that a fetch that failed or was cancelled is made again."""
        self._seen, self._step, self._version = self._looked_at, step, version

    def retake(self) -> None:
        """The target changes under our patches. Fetch the version again, and every one from now on whole."""
        self.pending = self._seen = self._version = None
