"""Chunks from one peer: ordering them, and verifying and storing each answer on the lane that completes it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from p2psync._channel import Slot, new_buffer
from p2psync._channel.lane_count import MAX_WITHOUT_BBR
from p2psync._channel.worker import reject
from p2psync._codec import CodecError
from p2psync._errors import Blame, Gone, ProtocolError, SyncError, shortage
from p2psync._fetch.errand import Errand, Restarted
from p2psync._fetch.remote_peer import HowFar, RemotePeer
from p2psync._fetch.schedule import Schedule, Source, mask_of
from p2psync._format.manifest import CHUNK_BYTES
from p2psync._store.assembly import Assembly, Base, Encoded, WrongChunk
from p2psync._store.history import MAX_CHAIN
from p2psync._store.snapshot import BaseAt
from p2psync._wire.messages import Data, Message, Read

# In one answer. Large ones cost less for each byte, but unless they go straight to their place, each needs a buffer.
_CHUNKS_IN_PLACE, _CHUNKS_APART = 16, 4


@dataclass(eq=False)
class _Order:
    chunks: range
    bases: Sequence[Sequence[Base]]
    unanswered: int


@dataclass(eq=False)
class _Answer:
    source: Source
    chunks: range
    slot: Slot


class Intake:
    """What the transfers of one version share. Only one answer at a time may write to a chunk's place."""

    def __init__(self, schedule: Schedule, assembly: Assembly, base_at: BaseAt | None = None) -> None:
        self.schedule, self.assembly, self._base_at = schedule, assembly, base_at
        self.baseless: set[int] = set()
        """The chunks whose base has turned out to be wrong."""
        self.lock = threading.Lock()
        """For the schedule and the writers."""
        self.writers: dict[int, _Answer] = {}
        self.overtaking = threading.Lock()
        self.errands: set[Errand] = set()

    @property
    def unverified(self) -> int:
        """The bytes that have arrived of chunks that are not whole yet."""
        return sum(errand.arrived for errand in self.errands)

    def bases_of(self, chunk: int) -> list[Base]:
        """An earlier version's chunk comes first, since it is the nearer if the donor still has it."""
        if chunk in self.baseless:
            return []
        bases, selection = [self.assembly.bases.get(chunk)], self.assembly.selection
        if self._base_at is not None:
            number = selection.remote[chunk]
            bases.append(self._base_at(range(*selection.manifest.bounds[number : number + 2])))
        return list(filter(None, bases))

    def update(self, source: Source, chunks: int) -> None:
        with self.lock:
            self.schedule.update_source(source, chunks)
        source.wake()

    def release(self, answer: _Answer) -> None:
        """Hold the lock."""
        self.schedule.settle(answer.source, answer.chunks)
        for chunk in answer.chunks:
            if self.writers.get(chunk) is answer:
                del self.writers[chunk]


class ChunkTransfer:
    def __init__(self, peer: RemotePeer, version: bytes, intake: Intake, source: Source) -> None:
        self.peer, self.source, self._version = peer, source, version
        self._intake, self._schedule, self._assembly = intake, intake.schedule, intake.assembly
        self._orders: dict[int, _Order] = {}
        self._wire, self._raw = 1, 64  # until answers show how far deltas shrink
        self._fair_lanes, self._has_ordered_alone = 0, False
        self._most = _CHUNKS_IN_PLACE if self._assembly.has_places else _CHUNKS_APART

    async def receive(self, position: HowFar) -> None:
        """Returns when nothing is missing any more, whoever brought it."""
        intake, schedule, source = self._intake, self._schedule, self.source
        health = self.peer.standing.health
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._leave)  # once the errand has stopped its answers
            asking = self.peer.client.errand(health, lambda: f"while downloading, at {position()}")
            self._errand = errand = await stack.enter_async_context(asking)
            source.wake = errand.wake
            intake.errands.add(errand)
            try:
                while schedule.missing:
                    with contextlib.suppress(Restarted):
                        self._join()
                        while schedule.missing:
                            self._order()
                            self._review()
                            await errand.wait()
            finally:
                intake.errands.remove(errand)
                errand.channel.demand, source.wake = 0, lambda: None

    def _join(self) -> None:
        self._leave()
        with self._intake.lock:
            self._schedule.add_source(self.source)

    def _leave(self) -> None:
        """Its answers must have stopped."""
        intake = self._intake
        with intake.lock:
            intake.writers = {chunk: it for chunk, it in intake.writers.items() if it.source is not self.source}
            self._orders.clear()
            if self.source in self._schedule.sources:
                self._schedule.remove_source(self.source)

    def _review(self) -> None:
        """Cancel what others have brought, and tell the channel how many lanes this is worth."""
        schedule, source, channel = self._schedule, self.source, self._errand.channel
        if self._has_ordered_alone and not schedule.has_one_source:  # the work is to be shared out anew
            self._has_ordered_alone = False
            self._errand.restart()
        with self._intake.lock:
            needless = [it for it in self._orders.items() if not mask_of(it[1].chunks) & source.owed & schedule.missing]
            for number, order in needless:
                del self._orders[number]
                schedule.settle(source, order.chunks)
            held, missing = (schedule.missing & source.chunks).bit_count(), schedule.missing.bit_count()
            useful = schedule.left * held // (missing or 1)
        if self.peer.asker.following and self._assembly.bases:  # an update is mostly deltas, and far shorter
            useful = int(useful * self._wire / self._raw)
        for number, _ in needless:
            self._errand.end(number, cancel=True)
        # While the crowd is unknown, others might be asking for the same chunks.
        most = (self._fair_lanes or MAX_WITHOUT_BBR) if schedule.crowd else 1
        is_more = useful > 2 * (channel.demand or 0) or most > channel.most
        channel.is_eager = False
        channel.demand, channel.most, channel.crowd = useful, most, max(schedule.crowd or 1, len(schedule.sources))
        source.round_trip, source.is_silent = self.peer.client.round_trip, channel.quiet > channel.silent_after
        if is_more:
            channel.wake()

    def _order(self) -> None:
        with self._intake.lock:
            runs = self._schedule.top_up(self.source, time.monotonic())
            self._has_ordered_alone |= self._schedule.has_one_source
        wants_deltas = self._errand.channel.coder.mode != "off"
        # A fetch that fails loses its unfinished answers, so they stay small beside what it has verified.
        most = min(self._most, _CHUNKS_APART + self._assembly.fetched_bytes // (4 * CHUNK_BYTES))
        for run in runs:
            bases = [self._intake.bases_of(chunk) if wants_deltas else [] for chunk in run]
            hashes = tuple(b"".join(base.hash for base in named) for named in bases) if any(bases) else ()
            # Receivers that trade chunks fill each other's links in both directions, so giving way would starve them.
            is_polite = (self._schedule.crowd or 1) == 1
            read = Read(self.peer.name, self._version, self.source.remote[run.start], len(run), hashes, is_polite, most)
            order = _Order(run, bases, mask_of(run))
            number = self._errand.send(read, functools.partial(self._hear, order))
            with self._intake.lock:
                self._orders[number] = order

    def _hear(self, order: _Order, number: int, data: Message, size: int) -> Slot | None:
        if not isinstance(data, Data):
            reject(data)
        intake, schedule = self._intake, self._schedule
        at = data.first - self.source.remote[order.chunks.start]
        chunks = order.chunks[max(at, 0) : max(at + data.count, 0)]
        mask = mask_of(chunks)
        if not 0 < len(chunks) == data.count <= self._most or mask & ~order.unanswered:
            raise ProtocolError("the peer sent chunks that were not asked for.")
        _check_size(data, size, [schedule.size_of(range(chunk, chunk + 1)) for chunk in chunks])
        order.unanswered &= ~mask
        self._wire, self._raw = self._wire + size, self._raw + schedule.size_of(chunks)
        if not order.unanswered:
            self._errand.end(number)
        self._fair_lanes = max(0, data.lanes)
        with intake.lock:
            if not mask & schedule.missing:
                schedule.settle(self.source, chunks)
                return None
            is_first = not mask & ~schedule.missing and intake.writers.keys().isdisjoint(chunks)
            in_place = is_first and not data.deltas
            buffer = self._assembly.window(chunks) if in_place else new_buffer(size)
            answer = _Answer(self.source, chunks, Slot(buffer, tuple))
            if is_first:
                intake.writers.update(dict.fromkeys(chunks, answer))
        named = order.bases[at : at + data.count]
        bases = [next(iter(each[data.second >> place & 1 :]), None) for place, each in enumerate(named)]
        answer.slot.on_filled = functools.partial(self._take, answer, data, bases, is_first=is_first)
        return answer.slot

    def _take(self, answer: _Answer, data: Data, bases: Sequence[Base | None], *, is_first: bool) -> None:
        intake, schedule, chunks, payload = self._intake, self._schedule, answer.chunks, answer.slot.buffer
        try:
            with contextlib.nullcontext() if is_first else self._overtaking(answer):
                if is_first and not (data.deltas or self._assembly.room_for_encoded > 0):
                    self._store(chunks, payload)
                else:
                    sizes = data.deltas or [(schedule.size_of(range(chunk, chunk + 1)),) for chunk in chunks]
                    for chunk, base, parts in zip(chunks, bases, _split(payload, sizes), strict=True):
                        if schedule.missing >> chunk & 1:
                            self._take_one(chunk, base, parts, in_place=is_first and not data.deltas)
        except (WrongChunk, CodecError):  # the records were authentic, so asking again would bring the same bytes
            raise ProtocolError(
                "the peer sent a chunk that does not match the manifest. Its memory may be faulty: "
                "have it publish again, or fetch from another peer."
            ) from None
        except (OSError, SyncError) as error:
            raise _our_fault(error) from None
        with intake.lock:
            intake.release(answer)
            self.source.note_arrival(schedule.size_of(chunks), time.monotonic())
            schedule.crowd = schedule.crowd or 1
        self.peer.standing.health.note_progress()
        if schedule.missing:
            self._order()
        else:
            self._errand.wake()

    @contextlib.contextmanager
    def _overtaking(self, answer: _Answer) -> Iterator[None]:
        """This answer is whole before another peer's that began earlier, so that one is dropped."""
        intake = self._intake
        with intake.overtaking:
            with intake.lock:
                rivals = {intake.writers[chunk] for chunk in answer.chunks if chunk in intake.writers}
                intake.writers.update(dict.fromkeys(answer.chunks, answer))
            for rival in rivals:
                rival.slot.close()
                with intake.lock:
                    intake.release(rival)
            try:
                yield
            finally:
                with intake.lock:
                    intake.release(answer)

    def _take_one(self, chunk: int, base: Base | None, parts: list[memoryview], *, in_place: bool) -> None:
        chunks = range(chunk, chunk + 1)
        window = parts[0] if in_place else self._assembly.window(chunks)
        if len(parts[0]) == len(window):
            if not in_place:
                window[:] = parts[0]
            self._store(chunks, window)
        elif base is None:
            raise CodecError
        else:
            try:
                base.load(old := new_buffer(len(window)))
                for number, link in enumerate(parts):
                    if number:
                        old[:] = window
                    self._errand.channel.coder.decode(link, window, old)
                self._store(chunks, window)
            except (WrongChunk, CodecError, Gone):  # our base may have changed, so it is asked for again without
                self._intake.baseless.add(chunk)
                return
        if base is not None and self._assembly.room_for_encoded > 0:
            self._assembly.keep_encoded(chunk, Encoded(base.hash, tuple(map(bytes, parts))))

    def _store(self, chunks: range, window: memoryview) -> None:
        self._assembly.accept(chunks, window)
        with self._intake.lock:
            self._schedule.store(chunks)


def _check_size(data: Data, size: int, sizes: Sequence[int]) -> None:
    if not data.deltas:
        is_right = size == sum(sizes)
    else:
        is_right = len(data.deltas) == len(sizes) and size == sum(map(sum, data.deltas))
        chains = zip(data.deltas, sizes, strict=False)
        is_right &= all(0 < len(it) <= MAX_CHAIN and min(it) > 0 and sum(it) < most for it, most in chains)
    if not is_right:
        raise ProtocolError(f"the peer sent {size:,} bytes where {sum(sizes):,} were asked for.")


def _split(payload: memoryview, sizes: Sequence[Sequence[int]]) -> Iterator[list[memoryview]]:
    ends = itertools.pairwise(itertools.accumulate(itertools.chain(*sizes), initial=0))
    return ([payload[start:end] for start, end in itertools.islice(ends, len(chain))] for chain in sizes)


def _our_fault(error: OSError | SyncError) -> SyncError:
    """Keeping a chunk involves no peer, and neither another lane nor another peer would do better."""
    if isinstance(error, OSError):
        error = shortage(error) or SyncError(f"cannot keep what has arrived: {error}. Check this machine's disk.")
    error.blame, error.transient = Blame.LOCAL, False
    return error
