"""A checkpoint as named states on a node. docs/commands.md specifies the names and what they hold."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from p2psync import Fetched, Node, NoStateError, Progress
from p2psync._checkpoints.layout import Checkpoint, Layout, invalid
from p2psync._node import api
from p2psync._options import DEFAULT_NAME
from p2psync._staging import Streams
from p2psync._store.snapshot import POLL_S, Snapshot
from p2psync._threads import Stop, stoppable

LAYOUT = "p2psync.layout"
OTHERS = "p2psync.others"


class Contents(NamedTuple):
    """What a donor says that it has."""

    layout: Layout | None
    """None from a peer that is not `p2psync serve`."""
    versions: dict[str, bytes]
    """Of the states that belong to this layout, by name. So parts of two checkpoints are never mixed."""


class _Preparing:
    """A `LiveState` that keeps peers waiting for the layout. Finding none, they would take us for a program."""

    step = 0

    def __init__(self) -> None:
        self.over = threading.Event()

    def checkout(self, step: int | None, peer: bytes, stop: Stop, waiting_for: Callable[[str], None]) -> None:
        waiting_for("preparing its checkpoint")
        while not self.over.wait(POLL_S):
            stop.check()


def publish(node: Node, checkpoint: Checkpoint) -> None:
    layout, catalog = checkpoint.layout, node._engine.catalog
    assert layout is not None
    states: dict[str, Any] = {DEFAULT_NAME: checkpoint.weights} if layout.shards else {}
    if layout.others:
        states[_name_of_others(layout)] = checkpoint.others
    catalog.attach(LAYOUT, preparing := _Preparing())
    try:
        snapshots = {name: catalog.publish(name, state, 0, Streams.capture()) for name, state in states.items()}
        for snapshot in snapshots.values():
            _hash(node, snapshot)
        versions = {name: snapshot.version for name, snapshot in snapshots.items()}
        catalog.publish(LAYOUT, {**layout.to_state(), "versions": versions}, 0, Streams.capture())
    finally:
        catalog.detach(LAYOUT)
        preparing.over.set()


def _hash(node: Node, snapshot: Snapshot) -> None:
    node._portal.call(lambda _: stoppable(snapshot.compute_hashes))


def fetch_contents(node: Node, tickets: list[str], progress: Callable[[Progress], None]) -> Contents:
    node._engine.use_cache(None)
    try:
        state = node.fetch(tickets, name=LAYOUT, progress=progress).state
    except NoStateError:
        return Contents(None, {})
    layout, versions = Layout.from_state(state), state.get("versions", {})
    if not (isinstance(versions, dict) and all(type(version) is bytes for version in versions.values())):
        raise invalid("its layout is malformed")
    return Contents(layout, versions)


def fetch_checkpoint(contents: Contents, fetch: Callable[[str, bytes | None], Fetched]) -> Checkpoint:
    """Fetch the states that the layout calls for, each by its name and version. The default one comes last."""
    layout, versions = contents

    def part(name: str) -> Any:
        return fetch(name, versions.get(name)).state

    others = part(_name_of_others(layout)) if layout and layout.others else {}
    return Checkpoint(layout, part(DEFAULT_NAME) if not layout or layout.shards else {}, others)


def fetch_part(
    node: Node, tickets: list[str], name: str, version: bytes | None, progress: Callable[[Progress], None]
) -> Fetched:
    """Raises `NoStateError` if no peer has that version."""
    return api.of(node).fetch(api.Request(peers=tickets, name=name, version=version, progress=progress))


def _name_of_others(layout: Layout) -> str:
    """A folder with no main weights still gives `node.fetch(ticket)` something: its files by path."""
    return OTHERS if layout.shards else DEFAULT_NAME
