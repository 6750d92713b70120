"""A link: a channel between two nodes, over which they arrange reversed and punched lanes."""

from __future__ import annotations

import contextlib
import functools
import math
import socket
from collections.abc import Callable, Iterator

import trio

from p2psync._errors import NotAuthorizedError, SyncError, UnreachableError, ungrouped
from p2psync._net.connection import DETOURS, DIRECT, PUNCHED, RELAYED, REVERSED, Connection, closed_on_error
from p2psync._net.context import NetContext
from p2psync._net.control.rpc_channel import Reply, RpcChannel, unsupported
from p2psync._net.dial.initiator import Call
from p2psync._net.dial.routes import Routes
from p2psync._net.interfaces import NO_HOST, host_id
from p2psync._net.nat.punch import Hole, targets_among
from p2psync._wire import handshake
from p2psync._wire.address import Address
from p2psync._wire.control import Callback, Control, Hello, Ok, Punch, Receipt
from p2psync._wire.keys import peer_name
from p2psync._wire.ticket import Ticket

# Its messages are short, so a link may as well be safe from path-MTU black holes from the start.
LINK_CALL = Call(handshake.LINK, small_segments=True)
# The other side has one timeout for each of its steps, and its account of a failure is worth waiting for.
_TIMEOUTS_PER_REQUEST = 2
# As many lanes as a fetch starts with. Further requests wait their turn.
_REQUESTS_PER_GRANTEE = 4


class ControlConnection:
    """The receiver asks and the donor answers. Either of them may have opened it."""

    def __init__(
        self, context: NetContext, channel: RpcChannel, hello: Hello, routes: Routes | None, *, obliging: bool
    ) -> None:
        """`routes` are those by which we dialled the peer. None if it dialled us. `obliging` lets it ask for lanes."""
        self._context = context
        self._channel = channel
        self._dialled = routes is not None
        self._obliging = obliging
        self.hello = hello
        self.peer_key = channel.connection.session.peer_key
        self.is_detour = channel.connection.path in DETOURS
        # A grant goes to strangers, who must not use us to explore this host or its network.
        self._trusted = self._dialled or channel.connection.session.key == context.keyring.swarm_key
        host = hello.host if self._trusted else NO_HOST
        if routes is not None and routes.initiator.ticket.host is not None:
            host = routes.initiator.ticket.host
        self.ticket = Ticket(hello.addresses, self.peer_key, host=host)
        """Where the peer says that it can be dialled now."""
        self.on_receipt: Callable[[Receipt], None] = lambda _: None
        self._turns = trio.CapacityLimiter(math.inf if self._trusted else _REQUESTS_PER_GRANTEE)
        self._routes = routes or Routes(context, self.ticket)

    @classmethod
    async def open(
        cls, context: NetContext, connection: Connection, routes: Routes, *, standing: bool = False, ticket: str = ""
    ) -> ControlConnection:
        channel = _channel(connection)
        with closed_on_error(connection), _patience(context, channel):
            hello = await channel.exchange(_hello(context, standing=standing, ticket=ticket), Hello)
        if hello.seen and hello.seen.ip and hello.seen.ip.is_global and connection.path == DIRECT:
            context.local.note_outside_host(hello.seen.host)
        return cls(context, channel, hello, routes, obliging=standing)

    @classmethod
    async def accept(cls, context: NetContext, connection: Connection) -> ControlConnection:
        channel = _channel(connection)
        with _patience(context, channel):
            hello, reply = await channel.question()
        if not isinstance(hello, Hello):
            raise unsupported()
        seen = Address(*connection.sock.getpeername()[:2]).unmapped() if connection.path == DIRECT else None
        reply(_hello(context, seen=seen))
        return cls(context, channel, hello, None, obliging=True)

    @property
    def closed(self) -> bool:
        return self._channel.closed

    def close(self) -> None:
        self._channel.close()

    async def run(self) -> None:
        """Answer the peer until the link ends, or the grant that opened it."""
        answer = self._answer if self._obliging else None
        with ungrouped():
            async with trio.open_nursery() as nursery:
                if not self._trusted:
                    nursery.start_soon(self._end_with_grant)
                await self._channel.run(answer, keepalive=self._context.keepalive if self._dialled else None)
                nursery.cancel_scope.cancel()

    @property
    def _revoked(self) -> bool:
        return not (self._trusted or self._context.keyring.honours(self._channel.connection.session.key))

    async def _end_with_grant(self) -> None:
        while not self._revoked:
            await trio.sleep(self._context.keepalive)
        self.close()

    async def callback(self, *, relayed: bool, small_segments: bool) -> socket.socket:
        """Have the peer dial us."""
        with self._context.callbacks.expecting() as expected, _patience(self._context, self._channel):
            await self._channel.ask(Callback(expected.key, relayed, small_segments), Ok)
            return await expected.arrival()

    async def punch(self, *, small_segments: bool) -> socket.socket:
        with self._hole() as hole, _patience(self._context, self._channel):
            ours = await self._candidates(hole)
            theirs = await self._channel.ask(Punch(ours, small_segments), Punch)
            return await hole.first(targets_among(theirs.addresses), small_segments=small_segments)

    async def send_receipt(self, receipt: Receipt) -> None:
        await self._channel.ask(receipt, Ok)

    async def _answer(self, question: Control, reply: Reply) -> None:
        if self._revoked:
            raise NotAuthorizedError("the key has been revoked.")
        async with self._turns, self._context.requests if self._trusted else self._context.grantee_requests:
            if isinstance(question, Callback):
                await self._call_back(question, reply)
            elif isinstance(question, Punch):
                await self._punch_back(question, reply)
            elif isinstance(question, Receipt):
                self.on_receipt(question)
                reply(Ok())
            else:
                raise unsupported()

    async def _call_back(self, request: Callback, reply: Reply) -> None:
        routes = self._routes.detours if request.relayed else [self._routes.direct]
        call = Call(handshake.CALLBACK, request.key, request.small_segments)
        try:
            connection = await self._routes.first_of(routes, call)
        except SyncError:
            if self._trusted:
                raise
            raise UnreachableError("it reached this node at none of its addresses.") from None
        with closed_on_error(connection), _patience(self._context, self._channel):
            # Several of the addresses may have answered. This tells the peer which connection we keep.
            await _channel(connection).exchange(Ok(), Ok)
        self._admit(RELAYED if request.relayed else REVERSED)(connection.detach())
        reply(Ok())

    async def _punch_back(self, request: Punch, reply: Reply) -> None:
        targets = targets_among(request.addresses)
        with self._hole() as hole:
            ours = await self._candidates(hole)
            round_trip = await self._channel.round_trip()
            reply(Punch(ours))
            # The peer dials when the answer reaches it. Each SYN must leave its NAT before the other arrives.
            await trio.sleep(round_trip / 2)
            await hole.every(targets, self._admit(PUNCHED), small_segments=request.small_segments)

    @contextlib.contextmanager
    def _hole(self) -> Iterator[Hole]:
        if self.hello.host == host_id():
            raise UnreachableError("both peers are on one host, with no NAT between them. Give either one listen=.")
        try:
            hole = Hole()
        except OSError as error:
            raise UnreachableError(f"cannot open a port: {error.strerror}.") from None
        with contextlib.closing(hole):
            yield hole

    async def _candidates(self, hole: Hole) -> tuple[Address, ...]:
        relays = [*self._routes.relays, *self._context.relays]
        return await hole.candidates(relays, self._context.local.outside_hosts)

    def _admit(self, path: str) -> Callable[[socket.socket], None]:
        return functools.partial(self._context.admit, host=self._channel.name, path=path)


async def take_callback(context: NetContext, connection: Connection) -> None:
    """Hand a connection that a peer made at our request to whoever asked for it."""
    channel = _channel(connection)
    with _patience(context, channel):
        _, reply = await channel.question()
    if expected := context.callbacks.claim(connection.session.key):
        reply(Ok())
        expected.deliver(connection)


def _hello(context: NetContext, *, standing: bool = False, ticket: str = "", seen: Address | None = None) -> Hello:
    return Hello(context.local.guesses, host_id(), standing, ticket, context.local.changes_ports, seen)


def _channel(connection: Connection) -> RpcChannel:
    return RpcChannel(connection, f"peer {peer_name(connection.session.peer_key)}")


@contextlib.contextmanager
def _patience(context: NetContext, channel: RpcChannel) -> Iterator[None]:
    seconds = _TIMEOUTS_PER_REQUEST * context.timeout
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise UnreachableError(f"{channel.name} did not answer within {seconds:g} s. It may be frozen.")
