"""Optional parts of the protocol. A connection has the features that both greetings name: see `Lane.features`."""

from __future__ import annotations

from enum import StrEnum


class Feature(StrEnum):
    """The values go on the wire, and docs/protocol.md specifies each."""


def offered() -> frozenset[Feature]:
    """What this process names in its greetings."""
    return frozenset(Feature)
