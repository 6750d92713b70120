"""One round's shares on their way to one reducer, and its answers on their way back."""

from __future__ import annotations

import functools
import threading

import trio

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.health import TICK_S
from p2psync._collectives.averaging import messages
from p2psync._collectives.averaging.chunks import Round
from p2psync._collectives.averaging.messages import Mean, Refusal, Share
from p2psync._collectives.averaging.reducer import check_size
from p2psync._errors import NoStateError, ProtocolError, SyncError
from p2psync._text import printable
from p2psync._threads import Stop

# So many bytes of shares, to all reducers together, may be unanswered. That fills a gigabit link, and bounds what a
# reducer keeps while another member is late.
_WINDOW_BYTES = 64 << 20
_LEAST_WINDOW_CHUNKS = 4
# Shares are queued this far ahead. The means queue behind them, and so keep the link busy while the last shares arrive.
_AHEAD_S = 0.4


def left_out() -> SyncError:
    return NoStateError("the peer has left the round, or has gone on without this one.")


class Sending:
    """Any thread may use it."""

    def __init__(self, round_: Round, reducer: bytes, crowd: int) -> None:
        """Make it in the trio thread."""
        self.round = round_
        self.chunks = round_.spans[reducer]
        self.unanswered = set(range(len(self.chunks)))
        self.averaged = 0
        """How many values have been."""
        self.is_ready = False
        self.error: SyncError | None = None
        self.over = trio.Event()
        self._end = functools.partial(trio.lowlevel.current_trio_token().run_sync_soon, self.over.set)
        self._window = max(_WINDOW_BYTES // crowd // max(chunk.nbytes for chunk in self.chunks), _LEAST_WINDOW_CHUNKS)
        self._changed = threading.Condition()
        self._is_closed = False

    def note_ready(self) -> None:
        with self._changed:
            self.is_ready = True
            self._changed.notify()

    def send_shares(self, channel: Channel, stop: Stop) -> None:
        round_ = self.round
        for index, chunk in enumerate(self.chunks):
            with self._changed:
                while not (self.is_ready and index - (len(self.chunks) - len(self.unanswered)) < self._window):
                    stop.check()
                    self._changed.wait(TICK_S)
            channel.wait_for_room(_AHEAD_S, stop)
            stop.check()
            data = round_.coding.share(chunk, round_.weight)
            head = messages.encode(Share(round_.id, round_.layout, index, round_.weight, len(data)))
            channel.send(head, data, element=round_.coding.element(chunk), tag=round_.id)

    def accept(self, mean: Mean, size: int) -> Slot | None:
        try:
            if not 0 <= mean.chunk < len(self.chunks):
                raise ProtocolError("the peer answered for a chunk that is not in its part.")
            check_size(size, self.round.coding.limit(self.chunks[mean.chunk]))
        except ProtocolError as error:
            self.fail(error)
            return None
        buffer = new_buffer(size)
        return Slot(buffer, functools.partial(self.apply, mean.chunk, buffer))

    def apply(self, index: int, answer: memoryview) -> None:
        with self._changed:
            if self._is_closed or index not in self.unanswered:
                return
            if answer:
                try:
                    self.round.coding.apply(self.chunks[index], answer, self.round.alpha)
                except ProtocolError as error:
                    return self.fail(error)
                self.averaged += self.chunks[index].numel
            self.unanswered.remove(index)
            self._changed.notify()
            if not self.unanswered:
                self._end()

    def refuse(self, refusal: Refusal) -> None:
        reason = printable(refusal.reason, 400)
        self.fail(ProtocolError(f"the peer refused a share: {reason}") if reason else left_out())

    def fail(self, error: SyncError) -> None:
        self.error = self.error or error
        self._end()

    def close(self) -> None:
        """Once this returns, no answer is applied."""
        with self._changed:
            self._is_closed = True
