"""A link that this node keeps open to a peer, so that the peer can fetch from it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

import trio

from p2psync._errors import NotAuthorizedError, SyncError
from p2psync._net.connection import Connection
from p2psync._net.context import NetContext
from p2psync._net.control.control_connection import LINK_CALL, ControlConnection
from p2psync._net.dial.redial import redial
from p2psync._net.dial.routes import Routes
from p2psync._wire.control import Receipt

logger = logging.getLogger("p2psync")


class StandingLink:
    """Use it in the trio thread. Any thread may read its attributes."""

    def __init__(self, context: NetContext, routes: Routes, offer: str) -> None:
        """`offer` is a ticket to hand to the peer, which then answers with receipts."""
        self._context, self._routes, self._offer = context, routes, offer
        self._scope = trio.CancelScope()
        self.close: Callable[[], None] = self._scope.cancel
        self.label = routes.initiator.label
        self.receipt = Receipt()
        """The peer's latest."""
        self.lost_at: float | None = None
        """Since when the link has been down, by trio's clock."""
        self.error: SyncError | None = None
        """Why it cannot be opened again."""

    async def open(self) -> bytes:
        """Returns the peer's public key. From then on the link is opened again whenever it breaks."""
        link = await self._greet(await self._dial())
        self._context.spawn(lambda: self._keep(link))
        return link.peer_key

    async def _dial(self) -> Connection:
        return await self._routes.first_of([self._routes.direct, *self._routes.detours], LINK_CALL)

    async def _greet(self, connection: Connection) -> ControlConnection:
        link = await ControlConnection.open(self._context, connection, self._routes, standing=True, ticket=self._offer)
        if self._offer:
            link.on_receipt = self._note_receipt
        self.lost_at = self.error = None
        return link

    async def _keep(self, link: ControlConnection) -> None:
        with self._scope:
            await link.run()
            while not self.receipt.last:
                self.lost_at = self.lost_at or trio.current_time()
                with contextlib.suppress(SyncError):
                    await (await self._greet(await redial(self._dial, self._note_failure))).run()

    def _note_receipt(self, receipt: Receipt) -> None:
        self.receipt = receipt

    def _note_failure(self, error: SyncError) -> None:
        if isinstance(self.error, NotAuthorizedError):  # unlike an outage, this will not pass by itself
            return
        is_news = isinstance(error, NotAuthorizedError) and not self._offer
        level = logging.WARNING if is_news else logging.DEBUG
        logger.log(level, "cannot connect to peer %s again: %s", self.label, error)
        self.error = error
