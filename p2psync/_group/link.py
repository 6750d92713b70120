"""A link: a channel of one lane to another member, for news of the group."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable

import trio

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.pool import LanePool
from p2psync._errors import ProtocolError
from p2psync._group import messages
from p2psync._group.member import Member
from p2psync._group.messages import LINKS, MAX_MESSAGE, Message
from p2psync._net.dial.dialer import Dialer
from p2psync._options import Settings
from p2psync._wire.messages import Open

logger = logging.getLogger("p2psync")

_HEARTBEAT_S = 0.5
# A heartbeat, and time for TCP to send it again twice. It does not go by the channel's latency, which a peer's
# suspension leaves at many seconds.
_SILENT_S = 2.5


class Link:
    """Use it in the trio thread. It does not outlive its lane for long: the next link begins afresh."""

    def __init__(self, settings: Settings, dialer: Dialer | None, receive: Callable[[Link, Message], object]) -> None:
        """With no dialer, it is the other end that has dialled."""
        self.channel = channel = Channel(self._accept, settings, None, opening=[Open(LINKS)])
        channel.most, channel.heartbeat = 1, _HEARTBEAT_S
        self.dialer, self._receive = dialer, receive
        self.member = b""
        """Once it has said hello."""
        self.is_greeted = False
        self.versions: dict[bytes, int] = {}
        """What the other end is known to have of each member."""
        self._token = trio.lowlevel.current_trio_token()
        self._life = trio.CancelScope()

    @property
    def is_live(self) -> bool:
        channel = self.channel
        return bool(self.member and channel.lanes) and channel.quiet < _SILENT_S + 4 * channel.outbox.round_trip

    async def run(self) -> None:
        """Until `close`. The end that dials raises a `SyncError` once the other cannot be reached."""
        with self._life, contextlib.closing(self.dialer) if self.dialer else contextlib.nullcontext():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.channel.run)
                if self.dialer is not None:
                    await LanePool(self.dialer, self.channel).run(lambda: True)

    def close(self) -> None:
        self._life.cancel()

    def tell(self, message: Message, tag: object = None) -> None:
        self.channel.send(b"", messages.encode(message), urgent=True, tag=tag)

    def share(self, news: list[Member]) -> None:
        """A member's word replaces its last one, so nothing piles up for a neighbour that is silent."""
        for member in news:
            if self.versions.get(member.id, -1) < member.version:
                self.channel.cancel(member.id)
                self.tell(member, member.id)
        self.versions = {member.id: max(member.version, self.versions.get(member.id, -1)) for member in news}

    def _accept(self, head: bytes, size: int) -> Slot | None:
        if size > MAX_MESSAGE:
            self._drop(ProtocolError("the peer sent a message that is too long."))
            return None
        buffer = new_buffer(size)
        return Slot(buffer, functools.partial(self._deliver, buffer))

    def _deliver(self, buffer: memoryview) -> None:
        """On the lane's thread, which waits, so that no queue grows."""
        try:
            trio.from_thread.run_sync(self._receive, self, messages.decode(buffer), trio_token=self._token)
        except ProtocolError as error:
            self._drop(error)

    def _drop(self, error: ProtocolError) -> None:
        logger.warning("A link to another machine is closed: %s", error)
        self._token.run_sync_soon(self.close)
