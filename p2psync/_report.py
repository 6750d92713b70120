"""What a node tells its caller about transfers, while they run and when they end."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any


class Phase(enum.Enum):
    """What a fetch is doing, for the code that acts on it. `Progress.phase` is made from it, for people."""

    CONNECTING = "connecting"
    PEER_BUSY = "waiting for a peer that is busy"
    UNPUBLISHED = "waiting for the peer to publish"
    UP_TO_DATE = "waiting for a newer version"
    CHECKING = "checking what is already here"
    DOWNLOADING = "downloading"
    CATCHING_UP = "catching up"
    APPLYING = "applying"


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a running fetch stands."""

    phase: str
    """For people to read: `"connecting"`, `"downloading"`, `"applying"`, or what the fetch waits for."""
    done_bytes: int
    total_bytes: int
    """Zero until the manifest has arrived."""
    rate: float
    """Bytes a second on the wire, over the last few seconds."""
    eta: float | None
    """Seconds left, if that can be told."""
    peers: tuple[str, ...]
    """The peers that data is coming from."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """One peer's part in a fetch."""

    peer: str
    wire_bytes: int
    path: str
    """The one that carried the most: `"direct"`, `"reversed"`, `"punched"`, `"relayed"`, `"tunnel"` or `"ssh"`."""
    error: str | None = None
    """Why it dropped out, if it did."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a fetch cost."""

    total_bytes: int
    """The size of the tensors and arrays fetched, counting tied ones once."""
    wire_bytes: int
    """Bytes received, the manifest and framing included."""
    reused_bytes: int
    """The part of `total_bytes` that was already here and did not travel."""
    seconds: float
    sources: tuple[Source, ...]
    step: int
    """The step of the state."""
    statistics_step: int
    """The step of the optimizer's statistics. Only `catch_up="parameters"` can make it differ from `step`."""


@dataclass(frozen=True, kw_only=True)
class Receiver:
    """A peer that fetches from this node, as `Node.receivers` sees it."""

    peer: str
    step: int | None
    """The step of the last version that it has received whole."""
    fetching: int | None
    """The step that it is fetching now."""
    wire_bytes: int
    """What this node has sent it of this state, over all versions."""
    path: str
    """How it is connected, as in `Source.path`."""


@dataclass(frozen=True, kw_only=True)
class Fetched:
    """One verified version of a state."""

    state: Any = field(repr=False)
    step: int
    version: str
    """The hash of the manifest, in hex. Equal versions hold equal bits."""
    report: Report
