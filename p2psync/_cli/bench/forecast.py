"""How long real operations between the two machines would take. No I/O and no clock.

`python -m bench forecast` holds each against the real thing.
"""

from __future__ import annotations

from typing import NamedTuple

from p2psync._cli.bench.findings import Direction, Findings, Limit, Record, lag
from p2psync._cli.bench.load import PACKED
from p2psync._cli.bench.words import Load

# After its first lane, a copy asks for the listing and the manifest, and says that it is done.
_COPY_ROUND_TRIPS = 4
# Reading, hashing and flushing that do not overlap with the transfer, on a solid-state disk.
_FILE_RATE = 1e9
# An all-reduce sends shares and then results, and the lanes that lost a packet hold up its end.
_EXCHANGE_ROUND_TRIPS = 2
# A change is sized to be sent in two round trips, in this time, or in twice the time that it takes to make and merge.
_SENDING_ROUND_TRIPS, _LEAST_SENDING_S = 2, 0.05
SPARSE_BYTES, COARSE_BYTES = 1 / 16, 17 / 16
"""For each weight, in the largest change of a round and in that of the last merge. Asking the method takes torch."""
# What a core takes to look at a weight, to choose and merge a byte of a change, and for a weight in the last merge.
_SCAN_S, _CHOOSING_S, _LAST_MERGE_S = 4e-9, 3.5e-7, 25e-9
# Members agree that the end has come, and on the final model, which they then compare with their own.
_FINISHING_ROUND_TRIPS = 8


class Training(NamedTuple):
    """Seconds between two machines. The first two leave out computing and matchmaking."""

    ddp_step: float
    hivemind_round: float
    averaging_round: float
    """Of `average=True`, with steps that are short beside it."""
    averaging_finish: float


class Forecast(NamedTuple):
    download: float
    upload: float
    """Seconds for a copy, from the command's start."""
    training: Training | None
    """None if the load has no weights to train."""


def forecast(record: Record, found: Findings) -> Forecast:
    def copy(direction: Direction) -> float:
        size = record.load.packed_bytes if packs(direction) else record.load.file_bytes
        moving = lag(record.down.here, found.down.rate, size) + size / direction.rate
        return record.start + _COPY_ROUND_TRIPS * record.round_trip + moving + record.load.file_bytes / _FILE_RATE

    is_packed = packs(found.down) or packs(found.up)
    work = training(record.load, found.both_rate, record.round_trip, is_packed=is_packed)
    return Forecast(copy(found.down), copy(found.up), work if record.load.weights else None)


def packs(direction: Direction) -> bool:
    """Whether the codec would be used. It is not where the processor is the limit already."""
    return direction.limit not in (Limit.CPU_HERE, Limit.CPU_THERE)


def training(load: Load, rate: float, round_trip: float, *, is_packed: bool) -> Training:
    """`rate` is that of each direction while both are busy."""

    def exchange(size: float) -> float:
        return _EXCHANGE_ROUND_TRIPS * round_trip + size / rate

    def work(change: float) -> float:
        return load.weights * _SCAN_S + change * _CHOOSING_S

    change = load.weights * SPARSE_BYTES
    for _ in range(100):  # each round's size follows from the last one's work, until it settles
        change = min(change, rate * max(_SENDING_ROUND_TRIPS * round_trip, _LEAST_SENDING_S, 2 * work(change)))
    one_round = work(change) + exchange(change)
    last_merge = load.weights * _LAST_MERGE_S + exchange(load.weights * COARSE_BYTES)
    return Training(
        ddp_step=exchange(load.packed_gradient_bytes if is_packed else load.weight_bytes),
        hivemind_round=exchange(load.weights * (PACKED["float32"] if is_packed else 4)),
        averaging_round=one_round,
        averaging_finish=one_round + last_merge + _FINISHING_ROUND_TRIPS * round_trip,
    )
