"""The relay: it introduces nodes, and forwards what they say without being able to read it."""

from __future__ import annotations

import collections
import contextlib
import secrets
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import trio
from blake3 import blake3

from p2psync._errors import LimitExceededError, NotAuthorizedError, SyncError, UnreachableError
from p2psync._net.connection import Connection
from p2psync._net.control.rendezvous import Rendezvous
from p2psync._net.control.rpc_channel import ChannelLost, Reply, RpcChannel, refusal, unsupported
from p2psync._net.dial.dialer import KeyRefusedError
from p2psync._net.dial.direct import Direct
from p2psync._net.dial.initiator import Call, Initiator
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, Listener, OtherProtocol, bind_with_identity
from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat.port_mapping import MappingKeeper, lasting_secret
from p2psync._net.relay.limits import Limits
from p2psync._net.relay.pipe import forward
from p2psync._net.throttle import Throttle
from p2psync._wire import handshake
from p2psync._wire.address import Address
from p2psync._wire.control import Accept, Control, Dial, Incoming, Observe, Observed, Ok, Probe, Probed, Register
from p2psync._wire.keys import KEY_BYTES, dial_token, peer_name, relay_secret, selector
from p2psync._wire.noise import public_key
from p2psync._wire.ticket import Ticket

# A node whose router has forgotten its mapping needs two keepalives to notice, and then registers again.
PICK_UP_S = 15.0
_RING_AGAIN_S = 0.1
# Enough for the punch that an observation is made for.
_OBSERVATION_S = 15.0
_PROBE_TIMEOUT_S = 3.0
# Probes take turns, so the relay is no use as a port scanner.
_PROBE_PAUSE_S = 0.1
_MAX_PROBES = 8
# Connections made with one key that have yet to say what they want. That takes an honest one a round trip.
MAX_UNDECIDED = 128
# A fetch over a lossy link asks for a hundred lanes. Beyond these, it gets them only from the first half of each limit.
FIRST_PIPES = 16


@contextlib.contextmanager
def _counted(counter: collections.Counter[bytes], key: bytes) -> Iterator[None]:
    counter[key] += 1
    try:
        yield
    finally:
        counter[key] -= 1
        if not counter[key]:
            del counter[key]


class Relay:
    def __init__(
        self, listen: Address, announce: Sequence[Address], identity: Path | None, limits: Limits, *, maps: bool = False
    ) -> None:
        """Binds the port. Blocks, briefly. The caller runs `mapping`, which `maps` asks for."""
        sock, keys = bind_with_identity(listen, identity)
        assert sock is not None
        self._socket = sock
        self._static, self._secret = keys.static, relay_secret(keys.swarm_key)
        self._limits = limits
        self._throttle = None if limits.upload_limit is None else Throttle(limits.upload_limit)
        self._peers: dict[bytes, RpcChannel] = {}
        self._tokens: dict[bytes, bytes] = {}  # the node that a token's selector names
        self._calls = Rendezvous()
        self._busy: collections.Counter[bytes] = collections.Counter()  # requests in hand, by the node they concern
        self._pipes: collections.Counter[bytes] = collections.Counter()  # by the caller
        self._undecided: collections.Counter[bytes] = collections.Counter()
        self._probes = trio.CapacityLimiter(_MAX_PROBES)
        self.local = LocalAddresses(sock, announce)
        self.mapping = MappingKeeper(self.local, lasting_secret(keys.static, identity)) if maps else None

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.local.addresses, public_key(self._static), self._secret, self.local.host, is_relay=True)

    def derive_key(self, purpose: str) -> bytes:
        """A secret that lasts as long as the relay's identity, and that its ticket does not reveal."""
        return blake3(self._static.private_bytes_raw(), derive_key_context=purpose).digest()

    async def run(self, other: OtherProtocol | None = None) -> None:
        """Until cancelled. The connections of an `other` protocol count as forwarded ones."""

        async def counted(sock: socket.socket, host: str) -> None:
            assert other is not None
            with self._slot(host.encode()):
                await other.serve(sock, host)

        listener = Listener(
            lambda: handshake.respond(self._static, self._find_key, handshake.RELAY),
            self._serve,
            other and other._replace(serve=counted),
        )
        with self._socket:
            await listener.accept_forever(self._socket)

    def _find_key(self, key_selector: bytes) -> bytes | None:
        if peer := self._tokens.get(key_selector):
            return dial_token(self._secret, peer)
        return self._secret if secrets.compare_digest(key_selector, selector(self._secret)) else None

    async def _serve(self, connection: Connection) -> None:
        channel = RpcChannel(connection, f"peer {peer_name(connection.session.peer_key)}")
        key = connection.session.key
        if self._undecided[key] >= MAX_UNDECIDED:
            return
        with _counted(self._undecided, key), trio.move_on_after(HANDSHAKE_TIMEOUT_S) as waiting:
            request, reply = await channel.question()
        if waiting.cancelled_caught:
            return
        try:
            await self._answer(channel, request, reply)
        except SyncError as error:
            reply(refusal(error))

    async def _answer(self, channel: RpcChannel, request: Control, reply: Reply) -> None:
        connection, session = channel.connection, channel.connection.session
        origin = Address(*connection.sock.getpeername()[:2]).unmapped()
        is_member = secrets.compare_digest(session.key, self._secret)
        concerned = session.peer_key if is_member else self._tokens.get(selector(session.key))
        if concerned is None:
            raise UnreachableError("the peer has just left. Try again.")
        match request:
            case Register() if is_member:
                await self._register(channel, reply, origin)
            case Accept(call) if is_member:
                if (expected := self._calls.claim(call)) is None:
                    raise UnreachableError("the caller has hung up.")
                reply(Observed(origin))
                expected.deliver(connection)
            case Probe(port, peer) if is_member:
                with self._slot(concerned):
                    reply(Probed(await self._probe(origin._replace(port=port), peer)))
            case Dial(small_segments) if not is_member:
                with self._pipe(concerned, session.peer_key), await self._ring(concerned, small_segments) as callee:
                    reply(Observed(origin))
                    await forward(connection.sock, callee, self._throttle)
            case Observe():
                with self._slot(concerned), trio.move_on_after(_OBSERVATION_S):
                    reply(Observed(origin))
                    await trio.lowlevel.wait_readable(connection.sock)
            case Register() | Accept() | Probe() | Dial():
                raise NotAuthorizedError("the key does not allow that. A node's ticket only lets you dial that node.")
            case _:
                raise unsupported()

    @contextlib.contextmanager
    def _pipe(self, peer: bytes, caller: bytes) -> Iterator[None]:
        with self._slot(peer, is_further=self._pipes[caller] >= FIRST_PIPES), _counted(self._pipes, caller):
            yield

    def _slot(self, peer: bytes, *, is_further: bool = False) -> contextlib.AbstractContextManager[None]:
        most = self._limits.connections // (2 if is_further else 1)
        if self._busy.total() >= most or self._busy[peer] >= max(most // 2, 1):
            raise LimitExceededError("it carries all the connections that it may. Raise its --max-connections.")
        return _counted(self._busy, peer)

    async def _register(self, channel: RpcChannel, reply: Reply, origin: Address) -> None:
        peer = channel.connection.session.peer_key
        if stale := self._peers.get(peer):
            stale.close()
        elif len(self._peers) >= self._limits.peers:
            raise LimitExceededError("it holds all the peers that it may. Raise its --max-peers.")
        token = selector(dial_token(self._secret, peer))
        self._peers[peer], self._tokens[token] = channel, peer
        reply(Observed(origin))
        try:
            await channel.run(None)
        finally:
            if self._peers.get(peer) is channel:
                del self._peers[peer], self._tokens[token]

    async def _ring(self, peer: bytes, small_segments: bool) -> socket.socket:
        """Have a node open its half of a pipe. If it registers anew meanwhile, it is rung there."""
        with self._calls.expecting() as expected, trio.move_on_after(PICK_UP_S):
            while not expected.arrived:
                if channel := self._peers.get(peer):
                    with contextlib.suppress(ChannelLost):
                        await channel.ask(Incoming(expected.key, small_segments), Ok)
                        break
                await trio.sleep(_RING_AGAIN_S)
            return await expected.arrival()
        raise UnreachableError(
            f"peer {peer_name(peer)} did not pick up within {PICK_UP_S:g} s. It is frozen, or has lost its network."
        )

    async def _probe(self, target: Address, peer: bytes) -> str:
        """Why that node does not answer there, if it does not. Refusing a random key proves who it is."""
        if not 0 < target.port <= 65535 or len(peer) != KEY_BYTES:
            raise unsupported()
        initiator = Initiator(Ticket((target,), peer), self._static, secrets.token_bytes(KEY_BYTES), _PROBE_TIMEOUT_S)
        async with self._probes:
            await trio.sleep(_PROBE_PAUSE_S)
            try:
                (await Direct(initiator).open(Call())).close()
            except KeyRefusedError:
                pass
            except SyncError as error:
                return str(error)
        return ""
