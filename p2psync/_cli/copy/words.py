"""What `p2psync copy` and its far end say to each other."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.vocabulary import Vocabulary


@dataclass(frozen=True)
class Order:
    source: str
    destination: str
    follow: bool = False
    delete: bool = False
    base: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    sends: bool = False
    """Whether the reader has the source."""
    is_one_account: bool = False
    """Whether the reader sees both paths as the other half does."""


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Going:
    """The fields of a `Progress`."""

    phase: str
    done_bytes: int
    total_bytes: int
    rate: int
    eta: int


@dataclass(frozen=True)
class Wrote:
    sentence: str
    summary: str
    """As JSON."""


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Failed:
    text: str
    may_pass: bool = False
    """The other machine could not be reached."""


@dataclass(frozen=True)
class Unknown:
    pass


Word = Order | Notice | Going | Wrote | Done | Failed | Unknown
WORDS = Vocabulary[Word](Word)
