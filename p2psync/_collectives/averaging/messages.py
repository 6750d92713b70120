"""The heads of the messages that two members send each other over their channel."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary


@dataclass(frozen=True)
class Waiting:
    """The sender has shares for this round. It says so several times a second, until the reducer is `Ready`."""

    round: bytes


@dataclass(frozen=True)
class Ready:
    """The reducer takes shares."""

    round: bytes


@dataclass(frozen=True)
class Share:
    """A member's values for one chunk of an averaging round, as a payload of `size` bytes."""

    round: bytes
    layout: bytes
    """A digest of how the member has cut its tensors into chunks."""
    chunk: int
    weight: float
    size: int


@dataclass(frozen=True)
class Mean:
    """Answers a `Share`. The payload is empty if no member had any weight."""

    round: bytes
    chunk: int


@dataclass(frozen=True)
class Refusal:
    """The reducer takes no more of this sender's shares. With no reason, the round has gone on without it."""

    round: bytes
    reason: str = ""


@dataclass(frozen=True)
class Finished:
    """The sender has left the round."""

    round: bytes


Head = Waiting | Ready | Share | Mean | Refusal | Finished | Unknown

_VOCABULARY = Vocabulary[Head](Head)
encode = _VOCABULARY.encode
decode = _VOCABULARY.decode
