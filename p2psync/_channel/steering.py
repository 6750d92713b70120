"""What a channel measures of its link, and what follows from that for the window and the codec."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from p2psync._channel.dispatch import Dispatcher
from p2psync._channel.health import SILENT_S, TICK_S
from p2psync._channel.outbox import MAX_FLYING
from p2psync._channel.window import Window
from p2psync._channel.worker import Worker
from p2psync._net.connection import DETOURS
from p2psync._net.lane import Lane

# Less than this is gone before another lane could open.
_FEW_BYTES = 128 << 10

# Those of this process that have bulk waiting, and so share the link and the processors.
_sending: set[Steering] = set()


class Steering:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.is_polite = False
        """Whether to send less once a queue grows. Two ends that both send bulk would starve each other."""
        self.rate = 0.0
        self.queue = 0.0
        """By how many seconds the round trip has grown, as far as our own bulk is to blame."""
        self.rested = self.busy_for = 0.0
        """For how long no bulk has moved, and for how long in all some has."""
        self._dispatcher, self._outbox = dispatcher, dispatcher.outbox
        self._window: tuple[bool, Window] | None = None
        self._carried, self._fed_for = 0, 0.0

    @property
    def is_busy(self) -> bool:
        """Whether bulk is moving, in either direction."""
        return self._outbox.backlog > _FEW_BYTES or self._fed_for > 0

    def close(self) -> None:
        _sending.discard(self)

    def tick(self, now: float, passed: float, workers: Sequence[Worker], sent: int, path: str | None) -> None:
        """Hold the dispatcher's lock. `sent` is the running total of the lanes' bytes."""
        dispatcher, outbox = self._dispatcher, self._outbox
        fed = [worker for worker in workers if worker.fed]
        is_fed = sum(worker.fed for worker in fed) > _FEW_BYTES * passed / SILENT_S
        self._fed_for = TICK_S + outbox.latency if is_fed else self._fed_for - passed
        for worker in fed:
            worker.fed = 0
        self.rested = 0.0 if self.is_busy else self.rested + passed
        self.busy_for += passed * self.is_busy
        carried, self._carried = outbox.carried - self._carried, outbox.carried
        self.rate += (carried - self.rate * passed) / SILENT_S

        (_sending.add if outbox.backlog > _FEW_BYTES else _sending.discard)(self)
        if not dispatcher.was_drained:
            dispatcher.coder.observe(carried, passed, lanes=len(workers), crowd=len(_sending | {self}))
        elif carried and outbox.is_near:
            dispatcher.coder.note_burst(sum(worker.load.rate for worker in workers))
        dispatcher.was_drained = not outbox.backlog

        # A sender's sockets see as far as a relay, and the receiver's from there on.
        loaded = [worker.lane for worker in workers if worker.load.sent] if outbox.flying else []
        watched = loaded or [worker.lane for worker in fed if worker.lane.path in DETOURS]
        queue = statistics.median([lane.queue for lane in watched[:: 1 + len(watched) // 8]] or [0.0])
        self.queue = outbox.queue = max(queue, dispatcher.queue_told / 1e6)
        outbox.few = 0 if outbox.is_near or any(lane.pace for lane in loaded[:1]) else len(workers) // 2
        is_steered = self.is_polite and workers and (loaded or self.rested < SILENT_S)
        if window := self._window_for(workers[-1].lane, path in DETOURS) if is_steered else None:
            window.observe(now, outbox.carried, sent, self.queue, outbox.flying)
        else:
            self._window = None
        dispatcher.queue_to_tell = 0 if window and window.is_contested else round(queue * 1e6)
        outbox.limit = min(window.limit if window else math.inf, MAX_FLYING)
        for worker in workers:
            worker.lane.limit_rate(int(window.pace / len(workers)) if window else 0)

    def _window_for(self, lane: Lane, is_detour: bool) -> Window:
        """What was learnt on a detour does not hold for the path that replaces it."""
        if self._window is None or self._window[0] != is_detour:
            self._window = is_detour, Window(lane.round_trip, bbr=lane.bbr and not is_detour)
        return self._window[1]
