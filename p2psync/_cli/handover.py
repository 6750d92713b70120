"""How `serve --to` and `fetch --listen` find each other, and part."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import trio

from p2psync import Node, SyncError
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._wire.ticket import parse_ticket

# A receiver has no lane open for a moment between two states of a checkpoint.
_IDLE_S = 1.0


def offer_to(node: Node, receiver: str) -> trio.Event:
    """Connect to a receiver that waits, and hand it this node's ticket. The event is set when it has finished."""
    return node._portal.call(lambda _: node._engine.network.connect(parse_ticket(receiver), offer_ticket=True))


def wait_for_offer(node: Node) -> str:
    """The ticket of the first donor to connect."""
    return node._portal.call(lambda _: node._engine.network.guests.first_ticket())


def say_finished(node: Node, donor: str) -> None:
    """A donor that does not hear it serves on, which does no harm."""

    async def say(_: object) -> None:
        with trio.move_on_after(COMEBACK_S), contextlib.suppress(SyncError):
            await (await node._engine.network.guests.wait_for(parse_ticket(donor).public_key)).say_finished()

    node._portal.call(say)


def wait_until_finished(node: Node, receivers: Sequence[trio.Event]) -> None:
    """Those who came with the printed ticket are waited for too. With no receivers, wait until interrupted."""

    async def wait(_: object) -> None:
        for finished in receivers or [trio.Event()]:
            await finished.wait()
        idle_since = trio.current_time()
        while trio.current_time() < idle_since + _IDLE_S:
            await trio.sleep(_IDLE_S / 50)
            if not node._engine.server.is_idle:
                idle_since = trio.current_time()

    node._portal.call(wait)
