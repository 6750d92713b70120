"""Streams between members that cannot dial each other, along the group's links.

Each link is crossed by a new connection, which the end that dialled the link makes. A member in between joins two
connections, and cannot read what passes. To a dialer this is a tunnel: it also serves to arrange a reversed or punched
lane, which then takes its place.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence

import trio

from p2psync._channel.worker import reject
from p2psync._errors import ProtocolError, SyncError, UnreachableError
from p2psync._group.link import Link
from p2psync._group.messages import FORWARDING, Ring
from p2psync._net.connection import closed_on_error
from p2psync._net.dial.dialer import Dialer
from p2psync._net.dial.initiator import OpenSocket
from p2psync._net.lane import LANE_FAULTS, Lane, explain_fault
from p2psync._net.relay.pipe import forward
from p2psync._wire.messages import Failure, Forward, Message, Open

_TOKEN_BYTES = 16
# The other machine has to dial, which takes a few round trips, and perhaps a retransmission.
_PICK_UP_S = 15.0
# While views differ, a route may go round in a circle.
_MAX_HOPS = 8
# Each takes two descriptors.
_MAX_PIPES = 4096


async def open_stream(dialer: Dialer, requests: Sequence[Message], *unanswered: Message) -> socket.socket:
    """A lane's socket, once each request has come back in kind."""

    def exchange(lane: Lane) -> None:
        lane.patience = _PICK_UP_S
        for request in requests:
            lane.send(request)
            if not isinstance(answer := lane.receive_last(), type(request)):
                raise ConnectionError if isinstance(answer, Failure) else reject(answer)
        lane.send(*unanswered)

    try:
        with closed_on_error(await dialer.dial()) as lane:
            await lane.run(functools.partial(exchange, lane))
            return lane.detach()
    except LANE_FAULTS as fault:
        raise UnreachableError(f"the machine in between did not forward it: {explain_fault(fault)}.") from None


class Forwarder:
    """Use it in the trio thread."""

    def __init__(
        self, me: bytes, towards: Callable[[bytes], Link | None], admit: Callable[[socket.socket, str], Awaitable[None]]
    ) -> None:
        """`towards` gives the first link on the way to a member. `admit` serves a stream that ends here."""
        self._me, self._towards, self._admit = me, towards, admit
        self._calls: dict[bytes, trio.MemorySendChannel[socket.socket]] = {}
        self.pipes: set[trio.CancelScope] = set()
        """The streams that pass through here."""
        self.has_forwarded = self._is_closed = False

    async def open(self, member: bytes, hops: int = _MAX_HOPS) -> socket.socket:
        if (link := self._towards(member)) is None or not 0 < hops <= _MAX_HOPS or self._is_closed:
            raise UnreachableError("no machine that this one reaches is in touch with it.")
        if link.dialer is not None:
            return await open_stream(link.dialer, [Open(FORWARDING), Forward(hops, member)])
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._calls[token], arrival = trio.open_memory_channel[socket.socket](0)
        try:
            link.tell(Ring(token, member, hops))
            with trio.move_on_after(_PICK_UP_S):
                return await arrival.receive()
            raise UnreachableError(f"it did not call back within {_PICK_UP_S:g} s.")
        finally:
            self._calls.pop(token, None)

    async def serve(self, lane: Lane) -> None:
        """Its `Forward` has the hops left and a member, or else no hops and the token of a `Ring`."""
        request = await lane.run(lane.receive_last)
        if not isinstance(request, Forward):
            raise ProtocolError(f"the peer sent {type(request).__name__} out of turn.")

        async def answer() -> socket.socket:
            await lane.run(functools.partial(lane.send, Forward()))
            return lane.detach()

        if request.hops:
            await self._carry(answer, request.token, request.hops)
        elif call := self._calls.pop(request.token, None):
            with contextlib.suppress(trio.WouldBlock), closed_on_error(lane.detach()) as sock:
                call.send_nowait(sock)

    async def pick_up(self, dialer: Dialer, ring: Ring) -> None:
        call_back = functools.partial(open_stream, dialer, [Open(FORWARDING)], Forward(0, ring.token))
        with contextlib.suppress(SyncError):  # the caller will try again
            await self._carry(call_back, ring.member, ring.hops)

    async def _carry(self, answer: OpenSocket, member: bytes, hops: int) -> None:
        """Until the stream ends. The caller is answered once the rest of the way is open."""
        if member == self._me:
            return await self._admit(await answer(), "another member")
        if len(self.pipes) >= _MAX_PIPES:
            raise UnreachableError("this machine forwards all that it can.")
        self.pipes.add(scope := trio.CancelScope())
        self.has_forwarded = True
        try:
            with scope, await self.open(member, hops - 1) as further, await answer() as caller:
                await forward(caller, further, None)
        finally:
            self.pipes.remove(scope)

    def close(self) -> None:
        self._is_closed = True
        for scope in self.pipes:
            scope.cancel()
