"""What the two ends of a measurement say to each other."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.vocabulary import Vocabulary

BULK, TALK = "bench.bulk/1", "bench.talk/1"
"""The services. Talk has a lane of its own, so that its delay is the link's and not that of a full lane."""
MAX_WORD = 1024

REST, DOWN, UP, BOTH, OVER = "rest", "down", "up", "both", "over"
"""The legs of a measurement, as the probe sees them."""


class _Counts:
    def __post_init__(self) -> None:
        if not all(0 <= value < 2**63 for value in vars(self).values() if isinstance(value, int | float)):
            raise ValueError("a number is out of range")


@dataclass(frozen=True)
class Ask(_Counts):
    """The probe repeats it several times a second. The answer is a `Reading`, or `Busy`."""

    number: int
    leg: str


@dataclass(frozen=True)
class Reading(_Counts):
    """One end's running totals. Times are in microseconds."""

    number: int
    clock: int
    received: int
    sent: int
    cpu: int
    """What the process has used."""
    cores: int
    idle_ticks: int
    all_ticks: int
    """Of those cores, whoever uses them. 0 if the system does not tell."""
    segments: int
    resent: int
    """By all the machine's TCP connections, since those of ssh are not ours to ask. 0 if the system does not tell."""
    bbr: bool | None
    host: bytes


@dataclass(frozen=True)
class Load(_Counts):
    """What is to be moved. The responder tells the one that it was given."""

    file_bytes: int
    packed_bytes: int
    """What the codec leaves of the files."""
    weights: int
    weight_bytes: int
    packed_gradient_bytes: int


@dataclass(frozen=True)
class PlainPort(_Counts):
    """Where the responder offers one plain TCP stream."""

    port: int
    token: bytes


@dataclass(frozen=True)
class Busy:
    """Another probe is measuring."""


@dataclass(frozen=True)
class Spoilt:
    """The responder's last word: the probe's bytes have not arrived as they should."""


@dataclass(frozen=True)
class Unknown:
    pass


Word = Ask | Reading | Load | PlainPort | Busy | Spoilt | Unknown
WORDS = Vocabulary[Word](Word)
