"""Another member, and the lanes to it, which last from round to round."""

from __future__ import annotations

import collections
import functools
from collections.abc import Awaitable, Callable

import trio

from p2psync._channel import Channel, Slot
from p2psync._channel.pool import LanePool
from p2psync._collectives.averaging import messages
from p2psync._collectives.exchange import Link
from p2psync._errors import SyncError
from p2psync._net.dial.dialer import Dialer
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._net.lane import Lane
from p2psync._options import Settings
from p2psync._threads import Stop
from p2psync._wire.messages import Attach


class Partner:
    """Use it in the trio thread, but for `tell`. `run` must be running."""

    def __init__(
        self,
        accept: Callable[[Partner, bytes, int], Slot | None],
        dialer: Dialer,
        settings: Settings,
        pace: Callable[[int, Stop], int] | None,
        spawn: Callable[[Callable[[], Awaitable[object]]], None],
    ) -> None:
        self._spawn = spawn
        self.channel = Channel(functools.partial(accept, self), settings, pace, outlives_peer=True)
        self.link = Link(self.channel)
        self.fault: SyncError | None = None
        """Why no lane could be opened, since it was last put to use."""
        self.channel.in_use = False
        self.used_at = trio.current_time()
        self._dialer, self._pool = dialer, LanePool(dialer, self.channel)
        self._counted = (0, 0)
        self._by_path: collections.Counter[str] = collections.Counter()
        self._users = 0
        self._life = trio.CancelScope()
        self._dialling: trio.CancelScope | None = None

    async def run(self) -> None:
        """Until `close`."""
        with self._life:
            await self.channel.run()

    def close(self) -> None:
        self._life.cancel()
        if self._dialling is not None:
            self._dialling.cancel()
        self._dialer.close()

    def use(self) -> None:
        """Until `release`, the channel measures the member's silence."""
        self._users += 1
        self.channel.in_use, self.fault = True, None

    def release(self) -> None:
        self._users -= 1
        self.channel.in_use, self.used_at = self._users > 0, trio.current_time()

    def tell(self, head: messages.Head, tag: object = None) -> None:
        """It replaces the last one with this tag, so what is said over and over does not pile up."""
        if tag is not None:
            self.channel.cancel(tag)
        self.channel.send(messages.encode(head), tag=tag)

    def busiest_path(self) -> str | None:
        """The one that has brought the most since the last call."""
        before, self._by_path = self._by_path, self.channel.traffic.received_by_path()
        return next((path for path, _ in (self._by_path - before).most_common(1)), self.channel.path)

    def count_bytes(self) -> tuple[int, int]:
        """Those sent and those received since the last call."""
        before, self._counted = self._counted, (self.channel.traffic.sent, self.channel.traffic.received)
        return self._counted[0] - before[0], self._counted[1] - before[1]

    async def serve(self, lane: Lane) -> None:
        """A lane that the member has dialled, until it breaks."""
        if isinstance(first := await lane.run(lane.receive), Attach):
            await self.channel.serve(lane, first)

    def dial(self) -> None:
        if self._dialling is None:
            self._dialling = trio.CancelScope()
            self._spawn(functools.partial(self._dial, self._dialling))

    async def _dial(self, scope: trio.CancelScope) -> None:
        """Keep lanes open, also between rounds, until the member is down."""
        try:
            with scope:
                await self._pool.run(lambda: self.channel.quiet > COMEBACK_S or not self._users)
        except SyncError as error:
            if not self.channel.lanes:
                self.fault = error
        finally:
            self._dialling = None
