"""Lanes between two machines that cannot reach each other, through the first machine, which both have reached.

The first machine joins two connections, and cannot read what passes. To the dialer this is a tunnel: it also serves to
arrange a reversed or punched lane, which then takes its place.
"""

from __future__ import annotations

import functools
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence

import trio

from p2psync._channel.worker import reject
from p2psync._collectives.job.messages import FORWARDING
from p2psync._errors import ProtocolError, SyncError, UnreachableError
from p2psync._net.connection import closed_on_error
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import LANE_FAULTS, Lane, explain_fault
from p2psync._net.relay.pipe import forward
from p2psync._wire.messages import Failure, Forward, Message, Open

_TOKEN_BYTES = 16
# The other machine has to dial, which takes a few round trips, and perhaps a retransmission.
_PICK_UP_S = 15.0


async def call_through(first: Dialer, machine: int) -> socket.socket:
    """A stream to that machine."""
    return await open_stream(first, [Open(FORWARDING), Forward(machine)])


async def pick_up(first: Dialer, token: bytes, admit: Callable[[socket.socket, str], Awaitable[None]]) -> None:
    """Serve the stream that another machine has asked for."""
    try:
        sock = await open_stream(first, [Open(FORWARDING)], Forward(token=token))
    except SyncError:  # the caller will try again
        return
    await admit(sock, "the first machine")


async def open_stream(first: Dialer, requests: Sequence[Message], *unanswered: Message) -> socket.socket:
    """A lane's socket, once each request has come back in kind."""

    def exchange(lane: Lane) -> None:
        lane.patience = _PICK_UP_S
        for request in requests:
            lane.send(request)
            if not isinstance(answer := lane.receive_last(), type(request)):
                raise ConnectionError if isinstance(answer, Failure) else reject(answer)
        lane.send(*unanswered)

    try:
        with closed_on_error(await first.dial()) as lane:
            await lane.run(functools.partial(exchange, lane))
            return lane.detach()
    except LANE_FAULTS as fault:
        raise UnreachableError(f"the first machine did not forward the connection: {explain_fault(fault)}.") from None


class Forwarder:
    """The first machine's part."""

    def __init__(self, ring: Callable[[int, bytes], None]) -> None:
        """`ring` asks a machine to pick up with a token."""
        self._ring = ring
        self._calls: dict[bytes, tuple[trio.MemorySendChannel[Lane], trio.Event]] = {}
        self.pipes: set[trio.CancelScope] = set()

    async def serve(self, lane: Lane) -> None:
        request = await lane.run(lane.receive_last)
        if not isinstance(request, Forward):
            raise ProtocolError(f"the peer sent {type(request).__name__} out of turn.")
        if not request.token:
            await self._connect(lane, request.machine)
        elif call := self._calls.pop(request.token, None):
            call[0].send_nowait(lane)
            await call[1].wait()

    async def _connect(self, caller: Lane, machine: int) -> None:
        token, over = secrets.token_bytes(_TOKEN_BYTES), trio.Event()
        arrive, arrival = trio.open_memory_channel[Lane](1)
        self._calls[token] = arrive, over
        self.pipes.add(scope := trio.move_on_after(_PICK_UP_S))
        try:
            with scope:
                self._ring(machine, token)
                callee = await arrival.receive()
                await caller.run(functools.partial(caller.send, Forward(machine)))
                scope.deadline = float("inf")
                with caller.detach() as one, callee.detach() as other:
                    await forward(one, other, None)
        finally:
            self._calls.pop(token, None)
            self.pipes.remove(scope)
            over.set()

    def close(self) -> None:
        for scope in self.pipes:
            scope.cancel()
