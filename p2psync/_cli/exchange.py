"""A checkpoint as named states on a node. docs/commands.md specifies the names and what they hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from p2psync import Fetched, Node, NoStateError, Progress
from p2psync._checkpoints.layout import Checkpoint, Layout, invalid
from p2psync._node import api
from p2psync._options import DEFAULT_NAME
from p2psync._staging import Streams
from p2psync._threads import stoppable

LAYOUT = "p2psync.layout"
OTHERS = "p2psync.others"


class Contents(NamedTuple):
    """What a donor says that it has."""

    layout: Layout | None
    """None from a peer that is not `p2psync serve`."""
    versions: dict[str, bytes]
    """Of the states that belong to this layout, by name. So parts of two checkpoints are never mixed."""


def publish(node: Node, checkpoint: Checkpoint) -> None:
    layout, catalog = checkpoint.layout, api.of(node).catalog
    assert layout is not None
    states: dict[str, Any] = {DEFAULT_NAME: checkpoint.weights} if layout.shards else {}
    if layout.others:
        states[_name_of_others(layout)] = checkpoint.others
    # A peer that found no layout would take us for a program.
    with catalog.preparing(LAYOUT, "preparing its checkpoint"):
        snapshots = {name: catalog.publish(name, state, 0, Streams.capture()) for name, state in states.items()}
        for snapshot in snapshots.values():
            api.of(node).run(functools.partial(stoppable, snapshot.compute_hashes))
        versions = {name: snapshot.version for name, snapshot in snapshots.items()}
        catalog.publish(LAYOUT, {**layout.to_state(), "versions": versions}, 0, Streams.capture())


def fetch_contents(node: Node, tickets: list[str], progress: Callable[[Progress], None]) -> Contents:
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
    node: Node,
    tickets: list[str],
    name: str,
    version: bytes | None,
    cache_dir: Path,
    progress: Callable[[Progress], None],
) -> Fetched:
    """Raises `NoStateError` if no peer has that version."""
    return api.of(node).fetch(
        api.Request(peers=tickets, name=name, version=version, cache_dir=cache_dir, progress=progress)
    )


def _name_of_others(layout: Layout) -> str:
    """A folder with no main weights still gives `node.fetch(ticket)` something: its files by path."""
    return OTHERS if layout.shards else DEFAULT_NAME
