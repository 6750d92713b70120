"""Opening lanes to the node that a ticket names."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._errors import (
    NotAuthorizedError,
    ProtocolError,
    SyncError,
    UnreachableError,
    combine,
    naming,
    ungrouped,
)
from p2psync._net import diagnosis
from p2psync._net.interfaces import host_id
from p2psync._net.lane import LANE_FAULTS, Lane, explain_fault
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S
from p2psync._net.sockets import Handshake
from p2psync._wire import handshake
from p2psync._wire.address import Address
from p2psync._wire.keys import peer_name
from p2psync._wire.ticket import MAX_ADDRESSES, Ticket

# The head start that each address has on the next, as in Happy Eyeballs (RFC 8305).
_STAGGER_S = 0.25
# Nothing said before the handshake ends is authenticated, and one damaged byte looks like a refusal.
_ATTEMPTS = 3
_RETRY_PAUSE_S = 0.05


class Dialer(Protocol):
    """A way to one peer."""

    @property
    def label(self) -> str:
        """Names the peer until a handshake has."""

    async def dial(self) -> Lane:
        """Open one more lane, or raise a `SyncError` that says why not."""

    def has_better_than(self, lane: Lane) -> bool:
        """Whether `dial` would now give a lane on a better path, which should then replace this one."""

    def note_silence(self, lane: Lane) -> None:
        """This lane owes data and brings none, so its path may have died."""

    def close(self) -> None:
        """No more lanes will be asked for."""


async def race(attempts: Sequence[Callable[[], Awaitable[Lane]]]) -> Lane:
    """The first lane to open. Each attempt starts when the one before has failed or had its head start."""
    lanes: list[Lane] = []
    errors: dict[int, SyncError] = {}

    async def run(index: int, failed: trio.Event) -> None:
        try:
            lanes.append(await attempts[index]())
            nursery.cancel_scope.cancel()
        except SyncError as error:
            errors[index] = error
            failed.set()

    try:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for index in range(len(attempts)):
                    nursery.start_soon(run, index, failed := trio.Event())
                    with trio.move_on_after(_STAGGER_S):
                        await failed.wait()
        if not lanes:
            raise combine([errors[index] for index in sorted(errors)], "no address of the peer worked")
        return lanes.pop(0)
    finally:
        for lane in lanes:
            lane.close()


async def _connect(target: Address) -> socket.socket:
    """A non-blocking socket, connected to an IP address."""
    family, _, _, _, where = socket.getaddrinfo(*target, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            sock.connect(where)
        await trio.lowlevel.wait_writable(sock)
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


class TcpDialer:
    """Races a ticket's addresses, with the one that worked last in front."""

    def __init__(self, ticket: Ticket, static: X25519PrivateKey, own_key: bytes, timeout: float) -> None:
        self._ticket = ticket
        self._static = static
        self._key = ticket.key or own_key
        self._timeout = min(timeout, HANDSHAKE_TIMEOUT_S)
        elsewhere = ticket.host not in (None, host_id())
        self._addresses = [a for a in ticket.addresses if not (elsewhere and a.ip and a.ip.is_loopback)]
        self.label = peer_name(ticket.public_key) if ticket.public_key else str(ticket.addresses[0])

    async def dial(self) -> Lane:
        if not self._addresses:
            raise UnreachableError(
                f"the ticket of peer {self.label} has no address that can be dialled from here. "
                "Start that node with listen=, and with announce= if it is behind a port forward."
            )
        return await race([functools.partial(self._dial_address, address) for address in self._addresses])

    def has_better_than(self, lane: Lane) -> bool:
        return False

    def note_silence(self, lane: Lane) -> None:
        """Every address is raced for every lane anyway."""

    def close(self) -> None:
        pass

    async def _dial_address(self, address: Address) -> Lane:
        targets = await self._resolve(address)
        lane = await race([functools.partial(self._dial_target, address, target) for target in targets])
        self._addresses.sort(key=lambda other: other != address)
        return lane

    async def _resolve(self, address: Address) -> list[Address]:
        try:
            with trio.fail_after(self._timeout):
                found = await trio.socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError, trio.TooSlowError) as error:
            reason = getattr(error, "strerror", None) or str(error) or "no answer"
            raise UnreachableError(f"cannot resolve {address.host} ({reason}). Check the host name.") from None
        targets = list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in found))
        if self._ticket.public_key is not None:
            # A peer chose this address, and a cloud's metadata service sits on a link-local one.
            targets = [t for t in targets if t.ip and not (t.ip.is_link_local or t.ip.is_multicast)]
        if not targets:
            raise UnreachableError(f"{address} is link-local or multicast, and is never dialled from a ticket.")
        return targets[:MAX_ADDRESSES]

    async def _dial_target(self, address: Address, target: Address) -> Lane:
        doubts: list[SyncError] = []
        while True:
            sock = None
            try:
                with trio.move_on_after(self._timeout):
                    sock = await _connect(target)
                    if len(doubts) == _ATTEMPTS:  # it never said a word
                        raise diagnosis.foreign(address, await diagnosis.answer_to_tls(sock))
                    attempt = Handshake(sock)
                    try:
                        session = await attempt.run(
                            handshake.initiate(self._static, self._key, self._ticket.public_key)
                        )
                    except _HANDSHAKE_FAULTS as fault:
                        doubts.append(self._explain(address, fault, attempt.heard))
                        if len(doubts) == _ATTEMPTS and attempt.heard:
                            raise doubts[-1] from None
                        await trio.sleep(_RETRY_PAUSE_S)
                        continue
                    lane, sock = Lane(sock, session, path="direct", round_trip=attempt.round_trip), None
                    return lane
                raise diagnosis.silent(address, self._timeout, connected=sock is not None)
            except OSError as error:
                raise diagnosis.not_connected(address, error) from None
            finally:
                if sock is not None:
                    sock.close()

    def _explain(self, address: Address, fault: Exception, heard: bytes) -> SyncError:
        if isinstance(fault, handshake.Refused):
            remedy = (
                "The ticket's key has been replaced: ask for a new ticket."
                if self._ticket.key
                else "Give both nodes the same key (key= or P2PSYNC_KEY), or use the peer's ticket."
            )
            return NotAuthorizedError(f"{address} refused the key. {remedy}")
        if isinstance(fault, handshake.WrongPeer):
            return NotAuthorizedError(
                f"{address} is a p2psync node, but not peer {self.label} that the ticket names. If the peer "
                "was restarted, ask for its new ticket; with identity= a ticket survives restarts."
            )
        if isinstance(fault, ProtocolError):
            return naming(str(address), fault)
        if not heard.startswith(handshake.MAGIC):
            return diagnosis.foreign(address, heard)
        return UnreachableError(
            f"{address} is a p2psync peer, but the handshake failed: {explain_fault(fault)}. Try again."
        )


_HANDSHAKE_FAULTS = (*LANE_FAULTS, handshake.Foreign, handshake.Refused, handshake.WrongPeer, ProtocolError)
