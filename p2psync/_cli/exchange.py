"""A checkpoint as named states on a node. docs/commands.md specifies the names and what they hold."""

from __future__ import annotations

import secrets
from collections.abc import Callable

from p2psync import Fetched, Node, NoStateError
from p2psync._options import DEFAULT_NAME
from p2psync._state.checkpoints.layout import Checkpoint, Layout
from p2psync._wire.ticket import parse_ticket

LAYOUT = "p2psync.layout"
OTHERS = "p2psync.others"


def publish(node: Node, checkpoint: Checkpoint) -> None:
    layout = checkpoint.layout
    assert layout is not None
    # The salt gives each run's layout its own version, by which a receiver notices a restart.
    node.publish({**layout.to_state(), "salt": secrets.token_bytes(16)}, name=LAYOUT)
    if layout.shards:
        node.publish(checkpoint.weights)
    if layout.others:
        node.publish(checkpoint.others, name=_name_of_others(layout))


def offer_to(node: Node, receiver: str) -> None:
    """Connect to a receiver that waits, and hand it this node's ticket."""
    node._portal.call(lambda _: node._engine.network.connect(parse_ticket(receiver), offer_ticket=True))


def wait_for_offer(node: Node) -> str:
    """The ticket of the first donor to connect."""
    return node._portal.call(lambda _: node._engine.network.guests.first_ticket())


def fetch_layout(node: Node, tickets: list[str]) -> tuple[Layout | None, str | None]:
    """The layout and its version, or two `None`s from a peer that is not `p2psync serve`."""
    node._engine.use_cache(None)
    try:
        got = node.fetch(tickets, name=LAYOUT)
    except NoStateError:
        return None, None
    return Layout.from_state(got.state), got.version


def fetch_contents(layout: Layout | None, fetch: Callable[[str], Fetched]) -> Checkpoint:
    """Fetch the states that the layout calls for, by name. The default one comes last."""
    others = fetch(_name_of_others(layout)).state if layout and layout.others else {}
    weights = fetch(DEFAULT_NAME).state if not layout or layout.shards else {}
    return Checkpoint(layout, weights, others)


def _name_of_others(layout: Layout) -> str:
    """A folder with no main weights still gives `node.fetch(ticket)` something: its files by path."""
    return OTHERS if layout.shards else DEFAULT_NAME
