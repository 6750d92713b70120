"""What a user of the lane pool provides: a transfer, and a worker for each of its lanes."""

from __future__ import annotations

import abc
from typing import NoReturn

from p2psync._channel.health import Busy
from p2psync._errors import Gone, NoStateError, ProtocolError
from p2psync._net.lane import Lane
from p2psync._text import printable
from p2psync._wire import messages
from p2psync._wire.messages import Failure, Message

# A lane that brings nothing for this long, beyond a few round trips, is not merely retransmitting.
_SILENT_S = 1.0


class Transfer(abc.ABC):
    """A piece of work for the lanes to one peer. The pool calls it in the trio thread."""

    bbr: bool | None = None
    """Whether the end that sends the bulk runs BBR. None if that is this end."""

    @property
    @abc.abstractmethod
    def is_finished(self) -> bool: ...

    @property
    def is_alone(self) -> bool:
        """Whether no other transfer is known to share its link."""
        return True

    @property
    def queue(self) -> float | None:
        """By how many seconds the round trip has grown, if the peer tells. Otherwise this end's sockets are asked."""
        return None

    def most_lanes(self, target: int) -> int:
        """How many lanes it may have, if `target` would fill the link. The pool retires the rest."""
        return target

    def expect(self, lanes: int) -> None:  # noqa: B027
        """The pool has so many lanes for it, or is opening them."""

    @abc.abstractmethod
    def useful_lanes(self) -> int:
        """How many lanes the work that is left is worth opening. While that is 0, the peer may be out of reach."""

    @abc.abstractmethod
    def worker(self, lane: Lane) -> LaneWorker: ...


class LaneWorker(abc.ABC):
    """Drives one lane for a transfer."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.retiring = False
        self._heard, self._heard_at = -1, 0.0

    @abc.abstractmethod
    async def work(self) -> None:
        """Return when nothing is owed, and either the transfer is finished or the worker is retiring.

        Raise what breaks the lane, and the pool opens another. What the lane owed must then be asked for again.
        """

    @property
    @abc.abstractmethod
    def is_owed(self) -> bool:
        """Whether the peer should be sending on this lane, be it only heartbeats."""

    def retire(self) -> None:
        """Take on nothing more."""
        self.retiring = True

    def is_silent(self, now: float) -> bool:
        """The pool asks several times a second, and opens a lane beside those that are."""
        if not self.is_owed or self.lane.received != self._heard:
            self._heard, self._heard_at = self.lane.received, now
        return now - self._heard_at > _SILENT_S + 4 * self.lane.round_trip


def reject(message: Message) -> NoReturn:
    """Raise what an answer means, when it is not the one that was hoped for."""
    if not isinstance(message, Failure):
        raise ProtocolError(f"the peer sent {type(message).__name__} out of turn.")
    text = printable(message.text, 400)
    if message.code == messages.GONE:
        raise Gone
    if message.code == messages.BUSY:
        raise Busy("it is serving all the peers that it can")
    if message.code == messages.NO_STATE:
        raise NoStateError(f"the peer cannot serve that state: {text}")
    raise ProtocolError(f"the peer refused a request ({printable(message.code, 40)}): {text}")
