"""How `serve --to` and `fetch --listen` find each other, and part."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import trio

from p2psync import Node
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._node import api

# A receiver has no lane open for a moment between two states of a checkpoint.
_IDLE_S = 1.0
_LINGER_S = 10.0


def offer_to(node: Node, receiver: str) -> trio.Event:
    """Connect to a receiver that waits, and hand it this node's ticket. The event is set when it has finished."""
    return api.of(node).run(lambda: api.of(node).connect(receiver, offer_ticket=True))


def wait_for_offer(node: Node) -> str:
    """The ticket of the first donor to connect."""
    return api.of(node).run(api.of(node).first_offer)


def say_finished(node: Node, donor: str) -> None:
    """A donor that does not hear it serves on, which does no harm."""

    async def say() -> None:
        with trio.move_on_after(COMEBACK_S):
            await api.of(node).say_finished(donor)

    api.of(node).run(say)


def wait_until_finished(node: Node, receivers: Sequence[trio.Event], tick: Callable[[], object] | None = None) -> None:
    """Those who came with the printed ticket are waited for too. With no receivers, wait until interrupted."""

    async def wait() -> None:
        for finished in receivers or [trio.Event()]:
            await finished.wait()
        await _until_idle(node)

    api.of(node).run(wait, tick)


def linger(node: Node) -> None:
    """Give those who are fetching the time to hear why it has ended."""

    async def wait() -> None:
        with trio.move_on_after(_LINGER_S):
            await _until_idle(node)

    api.of(node).run(wait)


async def _until_idle(node: Node) -> None:
    idle_since = trio.current_time()
    while trio.current_time() < idle_since + _IDLE_S:
        await trio.sleep(_IDLE_S / 50)
        if not api.of(node).is_idle:
            idle_since = trio.current_time()
