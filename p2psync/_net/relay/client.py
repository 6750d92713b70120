"""Asking things of one relay."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from collections.abc import Callable
from typing import NamedTuple

import trio

from p2psync._backoff import Backoff
from p2psync._errors import NotAuthorizedError, UnreachableError
from p2psync._net.connection import Connection, closed_on_error
from p2psync._net.control.rpc_channel import M, RpcChannel
from p2psync._net.dial.dialer import KeyRefusedError, labelled
from p2psync._net.dial.direct import Direct
from p2psync._net.dial.initiator import Call, Initiator
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._text import printable
from p2psync._wire.address import Address
from p2psync._wire.control import Accept, Control, Dial, Incoming, Observe, Observed, Probe, Probed, Register
from p2psync._wire.handshake import RELAY
from p2psync._wire.keys import dial_token
from p2psync._wire.ticket import Ticket

# Longer than the relay takes over any request, so that its own account of a failure arrives.
_ANSWER_S = 20.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 1.0


class Observation(NamedTuple):
    """Where a connection came from, as the relay saw it."""

    address: Address
    connection: Connection

    def close(self) -> None:
        self.connection.close()


class RelayClient:
    """Its ticket holds the relay's secret, or else a token that only allows `dial` and `observe`."""

    def __init__(self, initiator: Initiator, note_observed: Callable[[Address, Address], None]) -> None:
        self.name = f"relay {initiator.label}"
        self._ticket = initiator.ticket
        self._patience = initiator.timeout
        self._direct = Direct(initiator)
        self._note_observed = note_observed

    def ticket_for(self, public_key: bytes) -> Ticket:
        """What a node's ticket says about this relay."""
        assert self._ticket.key is not None
        return dataclasses.replace(self._ticket, key=dial_token(self._ticket.key, public_key), is_relay=False)

    async def connect(self, *, small_segments: bool = True, source_port: int = 0) -> Connection:
        with labelled(self.name):
            return await self._direct.open(Call(RELAY, None, small_segments, source_port))

    async def register(self, connection: Connection) -> RpcChannel:
        channel = RpcChannel(connection, self.name)
        await self._ask(channel, Register(), Observed)
        return channel

    async def dial(self, *, small_segments: bool) -> socket.socket:
        """A socket whose far end is the node that the token names. A relay that is down or full is tried again."""
        backoff, began = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), trio.current_time()
        answering_since = began
        while True:
            try:
                return await self._join(Dial(small_segments), small_segments)
            except KeyRefusedError:
                # The relay knows a token only while its node is registered, and the node may be on its way back.
                if trio.current_time() - answering_since >= COMEBACK_S:
                    raise UnreachableError(
                        f"{self.name} answers, but the peer is not registered there. Check that the peer is "
                        "running and can reach the relay. If it was restarted, ask for its new ticket."
                    ) from None
            except NotAuthorizedError as error:  # not the peer's verdict, and so no reason to give up on it
                raise UnreachableError(str(error)) from None
            except UnreachableError as error:
                answering_since = trio.current_time()
                if answering_since - began >= self._patience:
                    error.transient = True
                    raise
            await trio.sleep(backoff.next())

    async def accept(self, incoming: Incoming) -> socket.socket:
        return await self._join(Accept(incoming.call), incoming.small_segments)

    async def observe(self, source_port: int) -> Observation:
        try:
            connection = await self.connect(source_port=source_port)
        except NotAuthorizedError as error:  # another relay may still do
            raise UnreachableError(str(error)) from None
        observed = await self._ask(RpcChannel(connection, self.name), Observe(), Observed)
        return Observation(observed.address, connection)

    async def probe(self, port: int, peer: bytes) -> str | None:
        """Have the relay dial our own outside host. None if that node answered, and otherwise what happened."""
        with contextlib.closing(await self.connect()) as connection:
            probed = await self._ask(RpcChannel(connection, self.name), Probe(port, peer), Probed)
        return printable(probed.problem, 400) or None

    async def _join(self, request: Control, small_segments: bool) -> socket.socket:
        connection = await self.connect(small_segments=small_segments)
        await self._ask(RpcChannel(connection, self.name), request, Observed)
        return connection.detach()

    async def _ask(self, channel: RpcChannel, question: Control, expected: type[M]) -> M:
        """Closes the connection if it fails."""
        with closed_on_error(channel.connection):
            with trio.move_on_after(_ANSWER_S):
                answer = await channel.exchange(question, expected)
                if isinstance(answer, Observed):
                    self._note_observed(Address(*channel.connection.sock.getsockname()[:2]), answer.address)
                return answer
            raise UnreachableError(f"{self.name} did not answer within {_ANSWER_S:g} s. It may be frozen.")
