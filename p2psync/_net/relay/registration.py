"""Staying registered at a relay, and picking up its calls."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable

import trio

from p2psync._backoff import Backoff
from p2psync._errors import SyncError
from p2psync._net.control.rpc_channel import Reply, unsupported
from p2psync._net.dial.redial import redial
from p2psync._net.relay.client import RelayClient
from p2psync._wire.control import Control, Incoming, Ok

logger = logging.getLogger("p2psync")

# After a relay has refused us, as when it is full.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 5.0


class Registration:
    def __init__(self, relay: RelayClient, admit: Callable[[socket.socket], None], keepalive: float) -> None:
        self.relay = relay
        self._admit = admit
        self._keepalive = keepalive
        self.tried = trio.Event()
        self.problem: SyncError | None = None
        """Why the last attempt failed, if it did."""

    async def run(self) -> None:
        backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        while True:
            try:
                channel = await self.relay.register(await redial(self.relay.connect, self._note))
            except SyncError as error:
                self._note(error)
                await trio.sleep(backoff.next())
                continue
            backoff.reset()
            if self.problem is not None:
                logger.info("registered at %s again", self.relay.name)
            self.problem = None
            self.tried.set()
            await channel.run(self._pick_up, keepalive=self._keepalive)

    def _note(self, error: SyncError) -> None:
        if self.problem is None:
            logger.warning("p2psync cannot register at a relay for now. %s", error)
        self.problem = error
        self.tried.set()

    async def _pick_up(self, question: Control, reply: Reply) -> None:
        if not isinstance(question, Incoming):
            raise unsupported()
        self._admit(await self.relay.accept(question))
        reply(Ok())
