"""Keeping the group connected.

A newcomer dials its tickets, so links begin as a star. A member that no chain of links leads to is dialled, so when the
centre goes the others link up in whichever ways their networks allow.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import trio

from p2psync._backoff import Backoff
from p2psync._channel import turn_away
from p2psync._errors import ProtocolError, SyncError, ungrouped
from p2psync._group.link import Link
from p2psync._group.member import MAX_KNOWN
from p2psync._group.messages import Message
from p2psync._net.dial.initiator import OpenSocket
from p2psync._net.lane import Lane
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._wire import messages
from p2psync._wire.messages import Attach
from p2psync._wire.ticket import Ticket

# Between these, the pause before the next dial is a tenth of the outage so far.
_FIRST_PAUSE_S, _URGENT_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 0.3, 60.0


class Way(NamedTuple):
    """How to dial a member."""

    ticket: Ticket
    tunnel: OpenSocket | None = None


@dataclasses.dataclass
class _Call:
    way: Way
    scope: trio.CancelScope = dataclasses.field(default_factory=trio.CancelScope)
    link: Link | None = None


class Links:
    """Use it in the trio thread."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        receive: Callable[[Link, Message], object],
        wake: Callable[[], object],
        accepts: Callable[[bytes], bool],
    ) -> None:
        """`wake` is told when a link may have come or gone. `accepts` is asked about each caller's public key."""
        self._network, self._settings, self._receive, self._wake = network, settings, receive, wake
        self._accepts = accepts
        self._calls: dict[object, _Call] = {}
        self._accepted: dict[tuple[bytes, bytes], Link] = {}
        self.faults: dict[object, SyncError] = {}
        """Why the last dial failed, by the names that `review` was given."""

    @property
    def all(self) -> list[Link]:
        """Those that this end has dialled come first."""
        return [*(call.link for call in self._calls.values() if call.link), *self._accepted.values()]

    def to(self, member: bytes) -> Link | None:
        return next((link for link in self.all if link.member == member and link.is_live), None)

    def review(self, wanted: Mapping[object, Way]) -> None:
        """Dial these, each under a name of the caller's. Links that work stay in any case."""
        for name, call in list(self._calls.items()):
            if name in wanted:
                call.way = wanted[name]
            elif not (call.link and call.link.is_live):
                self._calls.pop(name).scope.cancel()
                self.faults.pop(name, None)
        for name in wanted.keys() - self._calls.keys():
            self._calls[name] = call = _Call(wanted[name])
            self._network.spawn(functools.partial(self._dial, name, call))
        for key, link in list(self._accepted.items()):
            channel = link.channel
            if channel.quiet > (self._settings.stall_timeout if channel.lanes else channel.silent_after):
                self._accepted.pop(key).close()

    async def _dial(self, name: object, call: _Call) -> None:
        backoff, since = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), trio.current_time()
        with call.scope:
            while True:
                dialer = self._network.dialer(call.way.ticket, tunnel=call.way.tunnel)
                call.link = link = Link(self._settings, dialer, self._receive)
                try:
                    with ungrouped():
                        await link.run()
                except SyncError as error:
                    self.faults[name] = error
                if link.member:
                    since = trio.current_time()
                call.link = None
                self._wake()
                await trio.sleep(backoff.next(at_most=max(_URGENT_PAUSE_S, (trio.current_time() - since) / 10)))

    async def serve(self, public_key: bytes, lane: Lane) -> None:
        if not isinstance(attach := await lane.run(lane.receive), Attach):
            raise ProtocolError(f"the peer sent {type(attach).__name__} out of turn.")
        if (link := self._accepted.get(key := (public_key, attach.origin))) is None:
            if attach.peer or not self._accepts(public_key) or len(self._accepted) >= MAX_KNOWN:
                return await turn_away(lane, messages.NO_STATE, "it takes no such link now.")
            self._accepted[key] = link = Link(self._settings, None, self._receive)
            self._network.spawn(link.run)
        try:
            await link.channel.serve(lane, attach)
        finally:
            self._wake()

    def close(self) -> None:
        for link in self.all:
            link.close()
        for call in self._calls.values():
            call.scope.cancel()
