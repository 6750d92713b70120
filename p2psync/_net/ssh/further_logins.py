"""More SSH connections to a session's far end, as many and as fast as its server allows."""

from __future__ import annotations

import logging
import socket

import trio

from p2psync._errors import SyncError, ungrouped
from p2psync._net.connection import closed_on_error
from p2psync._net.sockets import send_all
from p2psync._net.ssh.client import Client
from p2psync._net.ssh.frames import NUMBER_BYTES, Gate
from p2psync._net.ssh.login import Login
from p2psync._net.ssh.remote_shell import MARK
from p2psync._net.ssh.session import MOST_LANES

logger = logging.getLogger("p2psync")

# By default a server drops connections while ten have yet to authenticate. Two places are left to its other users.
_AT_ONCE = 8
# Each failed round halves that. So many with no success between them look like a firewall's limit on connections.
_FAILED_ROUNDS = 5
_PAUSE_S, _TIMEOUT_S = 0.2, 45.0


class FurtherLogins:
    def __init__(self, client: Client, gate: Gate, first: Login, nursery: trio.Nursery) -> None:
        self._client, self._gate, self._nursery = client, gate, nursery
        self.is_possible = first.process.asker.is_repeatable and not first.used_hardware
        self.count = 0
        self._forwards = bool(client.config)
        # Failed logins get an address banned. So unless the first needed nothing but a key, one is tried alone.
        self._is_proven = first.authenticated.is_set() and not first.process.asker.asked
        self._turns = trio.CapacityLimiter(_AT_ONCE if self._is_proven else 1)
        self._round = self._failed_rounds = 0

    async def open(self, number: int) -> socket.socket | None:
        """A stream to the gate, or None if there will be none."""
        while True:
            await self._turns.acquire_on_behalf_of(turn := object())
            try:
                if not self.is_possible or self.count >= MOST_LANES:
                    return None
                if sock := await self._try(number, turn):
                    return sock
            except SyncError as error:
                self._give_up(str(error))
            finally:
                self._end_turn(turn)
            await trio.sleep(_PAUSE_S)

    def _end_turn(self, turn: object) -> None:
        if turn in self._turns.statistics().borrowers:
            self._turns.release_on_behalf_of(turn)

    async def _try(self, number: int, turn: object) -> socket.socket | None:
        """If this is cancelled, ssh still logs in before it leaves: servers punish a client that does not."""
        round_, forwards = self._round, self._forwards
        login = Login(self._client.start_further(port=self._gate.port, command="" if forwards else self._gate.pump))
        self.count += 1
        self._nursery.start_soon(self._watch, login)

        async def end_turn_early() -> None:
            await login.authenticated.wait()
            if self._is_proven and self._client.hostname:  # or else that was a jump host
                self._end_turn(turn)

        try:
            with closed_on_error(login.process.sock) as sock, trio.fail_after(_TIMEOUT_S), ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(end_turn_early)
                    await send_all(sock, self._gate.token + number.to_bytes(NUMBER_BYTES))
                    await login.read_past(MARK)
                    nursery.cancel_scope.cancel()
        except (OSError, EOFError, trio.TooSlowError):
            await login.status()
            self._client.end(login.process)
            self._learn(login, round_, forwards)
            return None
        if not self._is_proven:
            self._is_proven, self._turns.total_tokens = True, _AT_ONCE
        self._failed_rounds = 0
        return sock

    async def _watch(self, login: Login) -> None:
        try:
            await login.listen()
            await login.status()
        finally:
            self.count -= 1
            self._client.end(login.process)

    def _learn(self, login: Login, round_: int, forwards: bool) -> None:
        if login.was_denied:
            self._give_up(login.said)
        elif forwards and "forwarding failed" in login.said:
            self._forwards = False
        elif round_ == self._round:
            self._round, self._failed_rounds = round_ + 1, self._failed_rounds + 1
            self._turns.total_tokens = max(1, int(self._turns.total_tokens) // 2)
            if self._failed_rounds >= _FAILED_ROUNDS:
                self._give_up(login.said)

    def _give_up(self, reason: str) -> None:
        logger.debug("no further SSH connections to %s: %s", self._client.host, reason)
        self.is_possible = False
