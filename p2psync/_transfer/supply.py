"""Pulling chunks from one peer, over as many lanes as pay."""

from __future__ import annotations

import functools
import mmap
import threading
import time
from collections.abc import Callable

import trio

from p2psync._errors import NotAuthorizedError, ProtocolError, SyncError, UnreachableError, ungrouped
from p2psync._net.lane import LANE_FAULTS, Lane, receive_buffer_size
from p2psync._state.assembly import Assembly, WrongChunk
from p2psync._transfer.donor import REDIAL_PAUSE_S, TICK_S, Described, Donor, reject
from p2psync._transfer.lane_count import LaneCount
from p2psync._transfer.schedule import Flow, Holder, Request, Schedule
from p2psync._wire.messages import Data, Read
from p2psync._wire.records import MAX_RECORD

# While a peer is silent a fresh lane is tried this often, because TCP's own retries back off to minutes.
_RESCUE_S = 1.0
# Room for lanes that are silent, on their way out or still dialling, beside those that are wanted.
_SPARE_LANES = 16
# A lane's handshake is not worth less than this many chunks.
_CHUNKS_PER_LANE = 2


class Board:
    """The assembly and the schedule that all lanes of a fetch share."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly = assembly
        self.schedule = Schedule(assembly.selection.bounds, assembly.missing())
        self.changed = threading.Condition()
        """Guards the schedule. Idle lanes wait on it."""


class Supply:
    def __init__(self, donor: Donor, described: Described, board: Board, can_give_up: Callable[[], bool]) -> None:
        """`can_give_up` says whether a peer that cannot be redialled has a stand-in, and need not be waited for."""
        self._donor = donor
        self._described = described
        self._board = board
        self._can_give_up = can_give_up
        numbers = {chunk_hash: number for number, chunk_hash in enumerate(described.manifest.hashes)}
        selection = board.assembly.selection
        if described.manifest.version == selection.manifest.version:
            self._holder = Holder(dict(enumerate(selection.remote)))
        else:
            self._holder = Holder({i: numbers[h] for i, h in enumerate(selection.hashes) if h in numbers})
        self._flows: dict[Lane, Flow] = {}
        self._retiring: set[Lane] = set()
        self._silent: set[Lane] = set()
        self._workers = 0

    async def run(self) -> None:
        """Returns when nothing is missing any more, whoever brought it."""
        schedule = self._board.schedule
        with self._board.changed:
            schedule.add_holder(self._holder)
        try:
            async with self._donor.watched("downloading", self._expecting):
                with ungrouped():
                    async with trio.open_nursery() as nursery:
                        await self._manage(nursery)
        finally:
            with self._board.changed:
                schedule.remove_holder(self._holder)

    def _useful(self) -> int:
        return (self._board.schedule.missing & self._holder.chunks).bit_count()

    def _expecting(self) -> bool:
        return any(flow.pending for flow in self._flows.values()) if self._flows else self._useful() > 0

    async def _manage(self, nursery: trio.Nursery) -> None:
        donor, described = self._donor, self._described
        count = LaneCount(time.monotonic(), described.round_trip, bbr=described.offer.bbr)
        rescue_at = 0.0
        while True:
            now = time.monotonic()
            count.observe(now, donor.wire_bytes)
            self._mark_silent_lanes(now)
            sound = [lane for lane in self._flows if lane not in self._silent]
            best = [lane for lane in sound if not donor.dialer.has_better_than(lane)]
            # Lanes on a worse path carry on until one on the better path is open.
            self._retiring = set(sound) - set(best[: count.target] or sound)
            wanted = min(count.target, -(-self._useful() // _CHUNKS_PER_LANE))
            starts = wanted - len(best) - (self._workers - len(self._flows))
            if sound or starts > 0:
                rescue_at = now + _RESCUE_S + 5 * described.round_trip
            elif wanted and now >= rescue_at:
                rescue_at, starts = now + _RESCUE_S, 1
            for _ in range(min(starts, count.target + _SPARE_LANES - self._workers)):
                self._workers += 1
                nursery.start_soon(self._work, nursery.cancel_scope)
            await trio.sleep(TICK_S)

    def _mark_silent_lanes(self, now: float) -> None:
        with self._board.changed:
            for lane, flow in self._flows.items():
                flow.hear(lane.received, now)
            silent = {lane for lane, flow in self._flows.items() if flow.is_silent(now)}
        for lane in silent - self._silent:
            self._donor.dialer.note_silence(lane)
        self._silent = silent

    async def _work(self, everything: trio.CancelScope) -> None:
        """The life of one lane. If it breaks, `_manage` starts another."""
        donor = self._donor
        try:
            async with donor.lane() as lane:
                await self._use(lane)
            if not self._board.schedule.missing:
                everything.cancel()
        except (*LANE_FAULTS, UnreachableError, NotAuthorizedError) as fault:
            final = isinstance(fault, NotAuthorizedError) or (isinstance(fault, SyncError) and self._can_give_up())
            if final and not donor.open_lanes:
                raise
            donor.note_fault(fault)
            # While other lanes work there is no hurry, and the peer may have refused this one as too many.
            await trio.sleep(_RESCUE_S if self._flows else REDIAL_PAUSE_S)
        finally:
            self._workers -= 1

    async def _use(self, lane: Lane) -> None:
        board = self._board
        with board.changed:
            self._flows[lane] = flow = board.schedule.open_flow(self._holder, lane.round_trip, time.monotonic())
        try:
            await lane.run(functools.partial(self._pump, lane, flow))
        finally:
            del self._flows[lane]
            with board.changed:
                board.schedule.close_flow(flow)
                board.changed.notify_all()
        if board.schedule.missing or flow.pending:
            self._donor.discard(lane)

    def _pump(self, lane: Lane, flow: Flow) -> None:
        """The worker thread. Returns when nothing is missing, or when the lane is not needed."""
        board, schedule = self._board, self._board.schedule
        name, version = self._donor.name, self._described.offer.version
        lane.patience = self._donor.stall_timeout + 1
        # Only the part that is used becomes resident.
        sealed = memoryview(mmap.mmap(-1, receive_buffer_size(MAX_RECORD), flags=mmap.MAP_PRIVATE))
        spare = memoryview(mmap.mmap(-1, MAX_RECORD, flags=mmap.MAP_PRIVATE))
        while not lane.aborted.is_set():
            with board.changed:
                retiring = lane in self._retiring
                if not schedule.missing or (retiring and not flow.pending):
                    board.changed.notify_all()
                    return
                requests = [] if retiring else schedule.top_up(flow, time.monotonic())
                if not flow.pending:
                    board.changed.wait(TICK_S)
                    continue
            if requests:
                lane.send(*(Read(name, version, r.remote, len(r.chunks)) for r in requests))
            self._receive(lane, flow, flow.pending[0], sealed, spare)
        raise ConnectionAbortedError

    def _receive(self, lane: Lane, flow: Flow, request: Request, sealed: memoryview, spare: memoryview) -> None:
        board = self._board
        answer = lane.receive()
        if not isinstance(answer, Data):
            reject(answer)
        if answer.size != request.size:
            raise ProtocolError(f"the peer sent {answer.size:,} bytes where {request.size:,} were asked for.")
        records = lane.receive_payload(request.size, sealed)
        with board.changed:
            first = board.schedule.claim(flow)
        window = board.assembly.store.window(request.chunks, spare) if first else spare
        lane.decrypt(records, window)
        if first:
            try:
                board.assembly.accept(request.chunks, window)
            except WrongChunk:
                # The record was authentic, so asking this peer again would only bring the same bytes.
                raise ProtocolError(
                    "the peer sent a chunk that does not match the manifest. Its memory may be faulty: "
                    "have it publish again, or fetch from another peer."
                ) from None
        self._donor.note_progress()
        with board.changed:
            board.schedule.answered(flow, time.monotonic())
