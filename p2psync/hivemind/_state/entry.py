"""A joiner's way into the run: from its load to the first epoch that it ends together with the others."""

from __future__ import annotations

import dataclasses
from typing import Any

from p2psync._report import Report, Source
from p2psync.hivemind._log import logger

# If this many deltas in a row come too late, the link is too slow for the run's pace.
_FURTHER_LOADS = 3


class Entry:
    def __init__(self, tracker: Any, *, enabled: bool) -> None:
        self._tracker = tracker
        self._enabled = enabled
        self._loads_left: int | None = None
        self.has_averaged = False
        """Whether its last epoch ended in a round with another peer."""

    @property
    def is_open(self) -> bool:
        return self._loads_left is not None

    def begin(self, *, whole: bool) -> None:
        """After a load. One that could not even get the newest statistics has no chance to be in step."""
        self.has_averaged = False
        if not (self._enabled and whole):
            self.end()
        elif not self.is_open:
            self._loads_left = _FURTHER_LOADS

    def end(self) -> None:
        self._loads_left = None

    def may_load_again(self) -> bool:
        if self._loads_left == 0:
            logger.warning(
                "The run ends its epochs faster than this peer can fetch them, so it joins with optimizer statistics "
                "that lack a step. A larger target_batch_size would leave it time"
            )
        self._loads_left = self._loads_left - 1 if self._loads_left else None
        return self.is_open

    def lag(self, epoch: int) -> int:
        """How far the others are beyond this epoch now, or -1 if there are none. Call it with the tracker paused.

        It also brings the tracker up to date, whose stale count of samples could end the next epoch at once.
        """
        tracker = self._tracker
        found = tracker.dht.get(tracker.training_progress_key, latest=True)
        records = found.value if found is not None and isinstance(found.value, dict) else {}
        tracker.global_progress = tracker._parse_swarm_progress_data(records)
        reports, me = [record.value for record in records.values() if record.value], tracker.dht.peer_id.to_bytes()
        others = [int(report["epoch"]) for report in reports if report["peer_id"] != me and not report["client_mode"]]
        return max(others, default=epoch - 1) - epoch


def combined(first: Report, delta: Report) -> Report:
    """The report of a load, and of the delta that followed it."""
    sources: dict[str, Source] = {}
    for source in (*first.sources, *delta.sources):
        known = sources.get(source.peer)
        sources[source.peer] = (
            dataclasses.replace(known, wire_bytes=known.wire_bytes + source.wire_bytes) if known else source
        )
    return dataclasses.replace(
        delta,
        wire_bytes=first.wire_bytes + delta.wire_bytes,
        reused_bytes=first.reused_bytes,
        seconds=first.seconds + delta.seconds,
        sources=tuple(sources.values()),
    )
