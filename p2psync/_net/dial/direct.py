"""Dialling the addresses in a ticket."""

from __future__ import annotations

import contextlib
import functools
import socket

import trio

from p2psync._errors import SyncError, UnreachableError
from p2psync._net.connection import DIRECT, Connection
from p2psync._net.dial import diagnosis
from p2psync._net.dial.dialer import race
from p2psync._net.dial.initiator import Call, Initiator, Mute
from p2psync._net.interfaces import may_dial
from p2psync._net.sockets import connect, connected, resolve, round_trips, start_connecting, tune
from p2psync._wire.address import Address
from p2psync._wire.ticket import MAX_ADDRESSES


class Direct:
    """Races a ticket's addresses, with the one that worked last in front."""

    def __init__(self, initiator: Initiator) -> None:
        self._initiator = initiator
        self._addresses = list(initiator.ticket.addresses)
        self._spares: dict[Address, list[socket.socket]] = {}

    def close(self) -> None:
        while self._spares:
            for sock in self._spares.popitem()[1]:
                sock.close()

    async def open(self, call: Call) -> Connection:
        same_host = self._initiator.may_dial_loopback
        addresses = [address for address in self._addresses if same_host or not address.is_loopback]
        if not addresses:
            raise UnreachableError(
                f"the ticket of peer {self._initiator.label} has no address that can be dialled from here. "
                "Start that node with listen=, and with announce= if it is behind a port forward."
            )
        return await race([functools.partial(self._open_address, a, call, same_host) for a in addresses])

    async def _open_address(self, address: Address, call: Call, same_host: bool) -> Connection:
        targets = await self._resolve(address)
        if self._initiator.ticket.public_key is not None:  # so a peer chose this address, and not the user
            targets = [target for target in targets if may_dial(target, same_host=same_host)]
        if not targets:
            raise UnreachableError(
                f"{address} is link-local or multicast, or leads back to this host, and is never dialled from a ticket."
            )
        if call.source_port:  # it is there to learn what an IPv4 NAT makes of that port
            targets = [target for target in targets if target.ip and target.ip.version == 4]
        connection = await race([functools.partial(self._open_target, address, t, call) for t in targets])
        self._addresses.sort(key=lambda other: other != address)
        return connection

    async def _resolve(self, address: Address) -> list[Address]:
        try:
            with trio.fail_after(self._initiator.timeout):
                return (await resolve(address))[:MAX_ADDRESSES]
        except (OSError, UnicodeError, trio.TooSlowError) as error:
            reason = getattr(error, "strerror", None) or str(error) or "no answer"
            raise UnreachableError(f"cannot resolve {address.host} ({reason}). Check the host name.") from None

    def _connect_ahead(self, target: Address, count: int) -> None:
        """They are connected by the time that the first has proved who answers, and say nothing until then."""
        spares = self._spares.setdefault(target, [])
        with contextlib.suppress(OSError, SyncError):  # they are dialled later, and say then what is lacking
            spares.extend(start_connecting(target) for _ in range(count))

    async def _open_target(self, address: Address, target: Address, call: Call) -> Connection:
        async def open_socket() -> socket.socket:
            spares = None if call.small_segments or call.source_port else self._spares.get(target)
            try:
                with trio.move_on_after(self._initiator.timeout):
                    if spares:
                        return await connected(spares.pop(0), even_if_reset=True)
                    sock = await connect(
                        target, small_segments=call.small_segments, source_port=call.source_port, even_if_reset=True
                    )
                    if call.spares and not self._spares:
                        self._connect_ahead(target, call.spares(round_trips(sock)[1], tune(sock)))
                    return sock
            except OSError as error:
                raise diagnosis.not_connected(address, error) from None
            raise diagnosis.silent(address, self._initiator.timeout, connected=False)

        try:
            return await self._initiator.call(open_socket, address, DIRECT, call)
        except Mute:
            with await open_socket() as sock:
                raise diagnosis.foreign(address, await diagnosis.answer_to_tls(sock)) from None
