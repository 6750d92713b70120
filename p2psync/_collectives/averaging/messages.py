"""The heads of the messages that two members send each other over their channel."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary


@dataclass(frozen=True)
class Begun:
    """The sender has begun the round. It says so several times a second, until the receiver has begun too."""

    round: bytes
    again: bool = False
    """It had no room for some of the shares that came before it began, and wants those once more."""


@dataclass(frozen=True)
class Values:
    """For one chunk of a member's span: a share on the way to that member, or the answer on the way back."""

    round: bytes
    layout: bytes
    """A digest of how the sender has cut its tensors into chunks."""
    weight: float
    """The sender's."""
    span: int
    chunk: int


@dataclass(frozen=True)
class Left:
    """The sender will send and take nothing more in this round. It gives a reason if it refuses what it was sent."""

    round: bytes
    reason: str = ""


Head = Begun | Values | Left | Unknown

_VOCABULARY = Vocabulary[Head](Head)
encode = _VOCABULARY.encode
decode = _VOCABULARY.decode
