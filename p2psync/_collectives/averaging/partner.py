"""Another member, and the lanes to it, which last from round to round."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterator

import trio

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.health import TICK_S, PeerHealth
from p2psync._channel.pool import LanePool
from p2psync._collectives.averaging import messages
from p2psync._collectives.averaging.chunks import Answer
from p2psync._collectives.averaging.messages import Finished, Head, Mean, Ready, Refusal, Share, Waiting
from p2psync._collectives.averaging.reducer import Reducer, add_share, check_share
from p2psync._collectives.averaging.reducer_round import ReducerRound
from p2psync._collectives.averaging.sending import Sending, left_out
from p2psync._errors import ProtocolError, StalledError, SyncError, ungrouped
from p2psync._net.dial.dialer import Dialer
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._net.lane import Lane
from p2psync._options import Settings
from p2psync._store.served import Gone
from p2psync._threads import Stop, stoppable
from p2psync._wire.messages import Attach

# A reducer may be ready for a few rounds that this member has yet to begin.
_ROUNDS_REMEMBERED = 8


class Partner:
    """Use it in the trio thread. `run` must be running."""

    def __init__(
        self,
        member: bytes,
        reducer: Reducer,
        dialer: Dialer,
        settings: Settings,
        pace: Callable[[int, Stop], int] | None,
        spawn: Callable[[Callable[[], Awaitable[object]]], None],
    ) -> None:
        self._member, self._reducer, self._settings = member, reducer, settings
        self._spawn = spawn
        self.channel = Channel(self._accept, settings, pace, outlives_peer=True)
        self.channel.in_use = False
        self.used_at = trio.current_time()
        self._pool = LanePool(dialer)
        self._counted = (0, 0)
        self._by_path: collections.Counter[str] = collections.Counter()
        self._users = 0
        self._sendings: dict[bytes, Sending] = {}
        self._ready: collections.deque[bytes] = collections.deque(maxlen=_ROUNDS_REMEMBERED)
        self._life = trio.CancelScope()
        self._dialling: trio.CancelScope | None = None

    async def run(self) -> None:
        """Until `close`."""
        with self._life:
            await self.channel.run()

    def close(self) -> None:
        self._life.cancel()
        if self._dialling is not None:
            self._dialling.cancel()
        self._pool.close()

    @property
    def in_use(self) -> bool:
        return self._users > 0

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.used_at = trio.current_time()
            self.channel.in_use &= self.in_use

    @property
    def received(self) -> int:
        return self.channel.traffic.received

    def busiest_path(self) -> str | None:
        """The one that has brought the most since the last call."""
        before, self._by_path = self._by_path, self.channel.traffic.received_by_path()
        return next((path for path, _ in (self._by_path - before).most_common(1)), self.channel.path)

    def count_bytes(self) -> tuple[int, int]:
        """Those sent and those received since the last call."""
        before, self._counted = self._counted, (self.channel.traffic.sent, self.received)
        return self._counted[0] - before[0], self._counted[1] - before[1]

    async def serve(self, lane: Lane) -> None:
        """A lane that the member has dialled, until it breaks."""
        if isinstance(first := await lane.run(lane.receive), Attach):
            await self.channel.serve(lane, first)

    # As its sender

    async def send(self, sending: Sending, crowd: int) -> None:
        """Raises a `SyncError` if the member fails. Chunks that it has not answered then stay as they are."""
        timeout = sending.round.reducer_timeout or self._settings.stall_timeout
        with self.using(), contextlib.closing(sending):
            await self._send_on_channel(sending, crowd, timeout)

    async def _send_on_channel(self, sending: Sending, crowd: int, timeout: float) -> None:
        round_id = sending.round.id
        self.channel.in_use, self.channel.crowd = True, crowd
        self._sendings[round_id] = sending
        if round_id in self._ready:
            sending.note_ready()
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(stoppable, functools.partial(sending.send_shares, self.channel))
                    nursery.start_soon(self._watch, sending, timeout)
                    await sending.over.wait()
                    nursery.cancel_scope.cancel()
            if sending.unanswered:
                error, sending.error = sending.error, None
                raise error or left_out()
        finally:
            del self._sendings[round_id]
            self.channel.cancel(round_id)
            self._tell(Finished(round_id))

    async def _watch(self, sending: Sending, timeout: float) -> None:
        began = trio.current_time()
        while self.channel.quiet < timeout:
            if self._dialling is None:
                self._dialling = trio.CancelScope()
                self._spawn(functools.partial(self._dial, self._dialling))
            if not sending.is_ready:
                if trio.current_time() - began > (sending.round.reducer_timeout or math.inf) + self.channel.quiet:
                    raise left_out()
                self.channel.cancel(sending)  # the last one, if it has found no lane
                self.channel.send(messages.encode(Waiting(sending.round.id)), tag=sending)
            await trio.sleep(TICK_S)
        done = 1 - len(sending.unanswered) / len(sending.chunks)
        raise StalledError(
            f"no data for {timeout:g} s while averaging, at {done:.0%} of its part. "
            f"Peer {self._pool.label} ({self.channel.path}) stopped answering."
        )

    async def _dial(self, scope: trio.CancelScope) -> None:
        """Keep lanes open, also between rounds, until the member is down."""
        health = PeerHealth(math.inf, lambda: self.channel.quiet > COMEBACK_S or not self.in_use)
        try:
            with scope:
                await self._pool.run(self.channel, health, lambda: "while averaging")
        except SyncError as error:
            if not self.channel.lanes:
                for sending in self._sendings.values():
                    sending.fail(error)
        finally:
            self._dialling = None

    # As its reducer

    def invite(self, round_: ReducerRound) -> None:
        """Spare the member the round trip of asking."""
        if self.channel.lanes:
            self._tell(Ready(round_.round.id))

    def dismiss(self, round_: ReducerRound) -> None:
        """The round is over for the member, whatever it has been answered."""
        if self.channel.lanes and not round_.senders[self._member].done:
            self._tell(Refusal(round_.round.id))

    def _tell(self, head: Head) -> None:
        self.channel.send(messages.encode(head))

    def _accept(self, data: bytes, size: int) -> Slot | None:
        """On a lane's thread."""
        match head := messages.decode(data):
            case Waiting(round_id):
                with self._refusing(round_id):
                    if self._reducer.find(round_id, self._member):
                        self._tell(Ready(round_id))
            case Share():
                with self._refusing(head.round):
                    if (round_ := self._reducer.find(head.round, self._member)) is None or size != head.size:
                        raise Gone
                    check_share(round_, self._member, head)
                    return Slot(buffer := new_buffer(size), functools.partial(self._take, round_, head, buffer))
            case Finished(round_id):
                self._reducer.note_done(round_id, self._member)
            case Ready(round_id):
                self._ready.append(round_id)
                if sending := self._sendings.get(round_id):
                    sending.note_ready()
            case Mean() if sending := self._sendings.get(head.round):
                return sending.accept(head, size)
            case Refusal() if sending := self._sendings.get(head.round):
                sending.refuse(head)
        return None

    def _take(self, round_: ReducerRound, share: Share, data: memoryview) -> None:
        with self._refusing(share.round):
            answer = add_share(round_, self._member, share, data)
            round_.reduction.when_final(share.chunk, functools.partial(self._answer, round_, share.chunk, answer))

    def _answer(self, round_: ReducerRound, chunk: int, answer: Answer) -> None:
        element = round_.round.coding.element(round_.chunks[chunk])
        self.channel.send(messages.encode(Mean(round_.round.id, chunk)), round_.answer(chunk, answer), element=element)

    @contextlib.contextmanager
    def _refusing(self, round_id: bytes) -> Iterator[None]:
        try:
            yield
        except Gone:
            self._tell(Refusal(round_id))
        except ProtocolError as error:
            self._tell(Refusal(round_id, str(error)[:1000]))
