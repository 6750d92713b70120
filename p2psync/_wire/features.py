"""Optional parts of the protocol. A connection has the features that both greetings name: see `Lane.features`."""

from __future__ import annotations

from enum import StrEnum

from p2psync._wire import aegis


class Feature(StrEnum):
    """The values go on the wire, and docs/internals/protocol.md specifies each."""

    AEGIS = "aegis-256x2"
    """Long records are sealed with AEGIS."""
    NUMERIC_DELTAS = "numeric-deltas"
    """Chunks may be encoded with the codec's methods 4 and 5."""
    CHANNELS = "channels"
    """A lane may carry a channel: pieces of messages, both ways."""
    PIECES = "pieces"
    """A `Read` may ask for part of a chunk, and its `Data` tells how far the round trip has grown."""
    FOLLOWING = "following"
    """Chains of deltas, introductions in an `Offer`, and `Digest`."""


def offered() -> frozenset[Feature]:
    """What this process names in its greetings."""
    return frozenset(feature for feature in Feature if feature != Feature.AEGIS or aegis.is_available())
