"""What the lanes of one transfer share, and the asking end of one lane."""

from __future__ import annotations

import abc
import threading

from p2psync._lanes.schedule import LaneState, Schedule
from p2psync._net.lane import Lane


class Board:
    def __init__(self, schedule: Schedule, crowd: int | None = 1) -> None:
        self.schedule = schedule
        self.crowd = crowd
        """How many transfers share the link. None while that may be many, and nothing has told yet."""
        self.changed = threading.Condition()
        """Guards the schedule and the codec choices. Idle lanes wait on it."""


class LaneWorker(abc.ABC):
    def __init__(self, lane: Lane, flow: LaneState, board: Board) -> None:
        self.lane = lane
        self.flow = flow
        self.board = board
        self.retiring = False
        """Set it to have `work` return once the lane owes nothing."""

    @abc.abstractmethod
    async def work(self) -> None:
        """Returns when the pump `is_through`. Raises what breaks the lane."""

    @property
    def is_through(self) -> bool:
        """The lane owes nothing, and either nothing is missing or it has retired. Hold the board's lock."""
        return not self.flow.pending and (self.retiring or not self.board.schedule.missing)

    def interrupt(self) -> None:
        """Make the pump's threads end soon. A lane that owes nothing stays usable."""
        with self.board.changed:
            self.retiring = True
            if self.flow.pending:
                self.lane.abort()
            self.board.changed.notify_all()
