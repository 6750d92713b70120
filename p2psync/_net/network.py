"""A node's place in the network: its keys, where it listens, and how it reaches others."""

from __future__ import annotations

import functools
import socket
from collections.abc import Awaitable, Callable

import trio

from p2psync._errors import NotAuthorizedError, UnreachableError, combine
from p2psync._net.connection import RELAYED, Connection, closed_on_error
from p2psync._net.context import NetContext
from p2psync._net.control.control_connection import take_callback
from p2psync._net.control.inbound_links import InboundLinks
from p2psync._net.control.standing_link import StandingLink
from p2psync._net.dial.initiator import OpenSocket
from p2psync._net.dial.paths import PathDialer
from p2psync._net.dial.routes import Routes
from p2psync._net.keyring import Keyring
from p2psync._net.lane import Lane
from p2psync._net.listener import Listener, Preface, bind_with_identity
from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat.port_mapping import MappingKeeper, lasting_secret
from p2psync._net.relay.client import RelayClient
from p2psync._net.relay.registration import Registration
from p2psync._net.sockets import shut_down
from p2psync._options import Settings
from p2psync._wire import handshake
from p2psync._wire.address import Address
from p2psync._wire.noise import public_key
from p2psync._wire.ticket import MAX_RELAYS, Ticket, format_ticket

# The longest that a node's start is held up by a relay or a router that does not answer.
_READY_S = 5.0
# Once one relay has registered us, the others get this long.
_STRAGGLER_S = 0.5


class Network:
    def __init__(self, settings: Settings) -> None:
        """Binds the port. Blocks, briefly."""
        self._socket, identity = bind_with_identity(settings.listen, settings.identity)
        self.static = identity.static
        self.keyring = Keyring(settings.key or identity.swarm_key)
        with closed_on_error(self):
            self.local = LocalAddresses(self._socket, settings.announce)
        self._context = context = NetContext(settings, self.static, self.keyring, self.local)
        self.spawn, self.admit, self.carriers = context.spawn, context.admit, context.carriers
        self.inbound = InboundLinks(context)
        self.registrations = [self._registration_at(relay) for relay in context.relays]
        lasting = lasting_secret(self.static, settings.identity)
        self.mapping = MappingKeeper(self.local, lasting) if settings.port_mapping else None
        self._started = trio.Event()
        self._connections: dict[bytes, StandingLink] = {}

    def _registration_at(self, relay: RelayClient) -> Registration:
        admit = functools.partial(self._context.admit, host=relay.name, path=RELAYED)
        return Registration(relay, admit, self._context.keepalive)

    async def add_relay(self, ticket: Ticket) -> None:
        """Register at one more relay, and name it in the tickets from now on. Waits for the first attempt."""
        relay, known = self._context.relay_client(ticket), self._context.relays
        if len(known) < MAX_RELAYS and all(other.name != relay.name for other in known):
            known.append(relay)
            self.registrations.append(registration := self._registration_at(relay))
            self.spawn(registration.run)
            await registration.tried.wait()

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self.local.addresses

    def ticket(self, key: bytes | None) -> Ticket:
        own_key = public_key(self.static)
        relays = tuple(relay.ticket_for(own_key) for relay in self._context.relays)
        chose_loopback = any(r.host is None and any(a.is_loopback for a in r.addresses) for r in relays)
        return Ticket(self.addresses, own_key, key, None if chose_loopback else self.local.host, relays)

    def note_outside_host(self, host: str) -> None:
        """Somebody has seen our connections come from this IP address. Any thread may call this."""
        self.local.note_outside_host(host)

    def dialer(self, ticket: Ticket, *, tunnel: OpenSocket | None = None, patient: bool = False) -> PathDialer:
        """`tunnel` opens a stream whose far end the peer passes to `Listener.admit`.

        A `patient` dialer gives a better path a moment to open before it settles for a detour.
        """
        return PathDialer(self._context, self.inbound, _of_a_node(ticket), tunnel, patient=patient)

    def listener(self, serve: Callable[[Lane], Awaitable[None]]) -> Listener:
        def find_key(selector: bytes) -> bytes | None:
            return self.keyring.find(selector) or self._context.callbacks.find(selector)

        async def dispatch(connection: Connection) -> None:
            role = connection.session.role
            if role == handshake.CALLBACK:
                await take_callback(self._context, connection)
            elif not self.keyring.honours(connection.session.key):
                return
            elif role == handshake.LINK:
                await self.inbound.serve(connection)
            elif role == handshake.LANE:
                await serve(connection.lane())

        return Listener(lambda: handshake.respond(self.static, find_key), dispatch)

    async def run(self, listener: Listener) -> None:
        """Accept connections, stay registered and keep the port mapped, until cancelled."""
        async with trio.open_nursery() as nursery:
            self._context.start(nursery, listener)
            self._started.set()
            if self._socket is not None:
                nursery.start_soon(listener.accept_forever, self._socket)
            if self.mapping is not None:
                nursery.start_soon(self.mapping.run)
            for registration in self.registrations:
                self._context.spawn(registration.run)
            await trio.sleep_forever()

    async def accept_tunnels(self, listener: socket.socket, preface: Preface) -> None:
        """Serve the streams that a local process hands over on this socket, until cancelled."""
        await self._context.listener.accept_forever(listener, preface)

    async def ready(self) -> None:
        """Wait, briefly, until the ticket works. What fails is logged and tried again, unless it never can work."""
        await self._started.wait()
        deadline = trio.current_time() + _READY_S

        async def settle(registration: Registration) -> None:
            await registration.tried.wait()
            if registration.problem is None:
                scope = nursery.cancel_scope
                scope.deadline = min(scope.deadline, trio.current_time() + _STRAGGLER_S)

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.deadline = deadline
            for registration in self.registrations:
                nursery.start_soon(settle, registration)
        if self.mapping is not None:
            with trio.move_on_at(deadline):
                await self.mapping.tried.wait()
        refusals = [r.problem for r in self.registrations if isinstance(r.problem, NotAuthorizedError)]
        if refusals and len(refusals) == len(self.registrations):
            raise NotAuthorizedError(str(combine(refusals, "no relay took this node")))

    async def connect(self, ticket: Ticket, *, offer_ticket: bool = False) -> StandingLink:
        """Open a link to a peer, and keep it open. With `offer_ticket`, the peer is also given our ticket."""
        await self._started.wait()
        offer = format_ticket(self.ticket(self.keyring.swarm_key)) if offer_ticket else ""
        link = StandingLink(self._context, Routes(self._context, _of_a_node(ticket)), offer)
        if earlier := self._connections.get(peer_key := await link.open()):
            earlier.close()
        self._connections[peer_key] = link
        return link

    def close(self) -> None:
        if self._socket is not None:
            shut_down(self._socket)
            self._socket.close()


def _of_a_node(ticket: Ticket) -> Ticket:
    if ticket.is_relay:
        raise UnreachableError(
            "this is a relay's ticket, and a relay holds no state. Give it to the serving node as relay= (--relay), "
            "and use that node's ticket here."
        )
    return ticket
