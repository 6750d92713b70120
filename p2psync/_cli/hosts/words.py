"""What home and a far launcher say to each other over SSH. Home repeats its part after each new login."""

from __future__ import annotations

from dataclasses import dataclass, field

from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary


@dataclass(frozen=True)
class Order:
    """From home: fetch the working folder, and prepare to run this there."""

    folder: str
    command: tuple[str, ...]
    processes: str
    place: int | None
    restarts: int
    allow_drift: bool
    shared: tuple[str, ...]


@dataclass(frozen=True)
class Go:
    """From home: join the job."""

    ticket: str = field(repr=False)


@dataclass(frozen=True)
class Stop:
    """From home, whose own launcher has ended."""


@dataclass(frozen=True)
class Ask:
    """From home, which has shown so many lines of that launcher. The answer is the next `News`."""

    launcher: bytes
    shown: int


@dataclass(frozen=True)
class News:
    launcher: bytes
    """New for each process."""
    first: int
    """The number of the first line."""
    lines: tuple[bytes, ...]
    is_ready: bool
    status: int | None
    """Once it has ended, and these are its last lines."""


Word = Order | Go | Stop | Ask | News | Unknown
WORDS = Vocabulary[Word](Word)
