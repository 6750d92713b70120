"""What the readings of a measurement show: rates, loss, and what limits each direction. No I/O and no clock."""

from __future__ import annotations

import enum
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from p2psync._cli.bench.words import Load, Reading
from p2psync._errors import StalledError
from p2psync._net.connection import DETOURS

T = TypeVar("T")

# A leg may end early once it has moved its load three times, and has lasted long enough for a rate to settle.
_LOADS, _LEAST_LOAD, _LEAST_S, _LEAST_ROUND_TRIPS = 3, 32 << 20, 0.3, 100
# The other end must have taken part for this share of a leg's planned time.
_FOLLOWED = 0.7
_SEGMENT_BYTES = 1448
# A process that uses this share of its cores has none to spare, and nor has a machine that uses this share of them.
_PROCESS_FULL, _MACHINE_FULL = 0.75, 0.9
# A process that wants more gets at least this much of a core, also on a full machine.
_WANTING = 0.15
# Python's part of the work runs on one core at a time, however many there are.
_ONE_CORE = 0.9
# A round trip that grows by this much under load has met a queue, so the link is full.
_QUEUE_S = 0.006
# Less loss does not slow down many connections. With BBR, it takes far more.
_HARMFUL_LOSS, _HARMFUL_WITH_BBR = 0.0003, 0.05


@dataclass
class Leg:
    """Both ends' readings while bytes went one way, or both."""

    here: list[Reading] = field(default_factory=list)
    there: list[Reading] = field(default_factory=list)
    delays: list[float] = field(default_factory=list)
    """The round trip of each reading from there."""

    @property
    def moved(self) -> int:
        return sum(end[-1].received - end[0].received for end in (self.here, self.there) if end)


class Record(NamedTuple):
    """All that a probe has noted."""

    load: Load
    path: str
    is_local: bool
    start: float
    """The seconds from the command's start to the first lane, a login included."""
    round_trip: float
    plain_rate: float | None
    down: Leg
    up: Leg
    both: Leg


class Limit(enum.StrEnum):
    LINK = "link"
    LOSS = "loss"
    CPU_HERE = "local_cpu"
    CPU_THERE = "remote_cpu"


class Strain(NamedTuple):
    """How busy one end was."""

    used: float
    """By the process, in cores."""
    cores: int
    machine: float = 0.0
    """The share of those cores that all programs used."""


class Direction(NamedTuple):
    rate: float
    loss: float | None
    """The share of packets that were sent again. None if that could not be checked."""
    limit: Limit | None
    """None if the signs do not tell."""


class Findings(NamedTuple):
    down: Direction
    up: Direction
    both_rate: float
    """Each way, while both are busy."""
    bbr_here: bool | None
    bbr_there: bool | None


def enough_bytes(size: int) -> int:
    return _LOADS * min(max(size, _LEAST_LOAD), 1 << 50)


def has_enough(moved: int, seconds: float, size: int, round_trip: float) -> bool:
    return moved >= enough_bytes(size) and seconds >= max(_LEAST_S, _LEAST_ROUND_TRIPS * round_trip)


def is_over(leg: Leg, seconds: float, planned: float) -> bool:
    """On a full line the other end may hear of a leg seconds late. It then goes on, for up to twice its time."""
    followed = _seconds(leg.there[0], leg.there[-1]) if leg.there else 0.0
    return seconds >= (1 if followed >= _FOLLOWED * planned else 2) * planned


def limit(here: Strain, there: Strain, queue: float, loss: float | None, *, bbr: bool) -> Limit | None:
    """`queue` is by how many seconds the round trip grew. `bbr` is whether the whole way is sent with it."""
    ends = {Limit.CPU_HERE: here, Limit.CPU_THERE: there}
    busier = max(ends, key=lambda end: ends[end].used / ends[end].cores)
    if ends[busier].used >= _PROCESS_FULL * ends[busier].cores:
        return busier
    if queue >= _QUEUE_S:
        return Limit.LINK
    if loss is not None and loss >= (_HARMFUL_WITH_BBR if bbr else _HARMFUL_LOSS):
        return Limit.LOSS
    fuller = max(ends, key=lambda end: ends[end].machine)
    if ends[fuller].machine >= _MACHINE_FULL and ends[fuller].used >= _WANTING:
        return fuller
    return None if loss is None or max(here.used, there.used) >= _ONE_CORE else Limit.LINK


def examine(record: Record) -> Findings:
    """Raises `StalledError` if a direction carried nothing."""
    down, up, both = record.down, record.up, record.both
    at_once = _rate(both.here), _rate(both.there)
    # Logins may still have been under way in an earlier leg.
    rates = max(_rate(down.here), at_once[0]), max(_rate(up.there), at_once[1])
    if min(at_once) <= 0:
        raise StalledError("the link has stopped carrying data during the measurement. Run it again.")
    downward, upward = _direction(record, down, down.there, rates[0]), _direction(record, up, up.here, rates[1])
    return Findings(downward, upward, min(at_once), both.here[-1].bbr, both.there[-1].bbr)


def lag(readings: Sequence[Reading], rate: float, size: float) -> float:
    """How much later than at the full rate the first `size` bytes came, to the end that took these readings."""
    first = readings[0]
    last = next((each for each in readings if each.received - first.received >= size), readings[-1])
    return max(0.0, _seconds(first, last) - (last.received - first.received) / rate)


def _direction(record: Record, leg: Leg, sender: Sequence[Reading], rate: float) -> Direction:
    loss, queue = _loss(sender), statistics.median(_settled(leg.delays)) - record.round_trip
    if record.is_local:
        return Direction(rate, loss, Limit.CPU_HERE)
    bbr = bool(sender[-1].bbr) and record.path not in DETOURS
    return Direction(rate, loss, limit(_strain(leg.here), _strain(leg.there), queue, loss, bbr=bbr))


def _settled(samples: Sequence[T]) -> Sequence[T]:
    """The last three eighths or so. They are taken more often at first, so that is over half of the time."""
    return samples[-max(2, len(samples) * 3 // 8) :]


def _stretch(readings: Sequence[Reading]) -> tuple[Reading, Reading]:
    """The ends of the settled part. Asks that were held up are answered all at once, so the time counts too."""
    middle, last = (readings[0].clock + readings[-1].clock) // 2, readings[-1]
    earlier = readings[: len(readings) - len(_settled(readings)) + 1]
    return next((each for each in reversed(earlier) if each.clock <= middle), readings[0]), last


def _seconds(first: Reading, last: Reading) -> float:
    return max(last.clock - first.clock, 1) / 1e6


def _rate(readings: Sequence[Reading]) -> float:
    first, last = _stretch(readings)
    return (last.received - first.received) / _seconds(first, last)


def _loss(readings: Sequence[Reading]) -> float | None:
    """The kernel's count of segments also has those of other programs, and those on loopback, between us and sshd."""
    first, last = _stretch(readings)
    segments = min(last.segments - first.segments, (last.sent - first.sent) / _SEGMENT_BYTES)
    resent = max(last.resent - first.resent, 0)
    return resent / (segments + resent) if segments > 0 else None


def _strain(readings: Sequence[Reading]) -> Strain:
    first, last = _stretch(readings)
    ticks = last.all_ticks - first.all_ticks
    machine = 1 - (last.idle_ticks - first.idle_ticks) / ticks if ticks > 0 else 0.0
    return Strain((last.cpu - first.cpu) / 1e6 / _seconds(first, last), max(last.cores, 1), machine)
