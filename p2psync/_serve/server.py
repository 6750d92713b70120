"""Admitting lanes and answering their requests."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Awaitable, Callable

from p2psync._channel.lane_count import MAX_WITHOUT_BBR
from p2psync._errors import NoStateError
from p2psync._format.manifest import digest
from p2psync._net.keyring import Keyring
from p2psync._net.lane import Lane
from p2psync._net.throttle import Throttle
from p2psync._options import Settings
from p2psync._report import Receiver
from p2psync._serve.admission import Admission
from p2psync._serve.deltas import Deltas
from p2psync._serve.offering import Offering
from p2psync._serve.receivers import Receivers
from p2psync._serve.sending import SMALL_RECORD, ChunkSender, record_buffer
from p2psync._serve.services import Services
from p2psync._serve.tracker import Tracker
from p2psync._store.catalog import Catalog
from p2psync._store.served import ChunkSource, Gone, Seed
from p2psync._store.snapshot import Snapshot
from p2psync._threads import Stop
from p2psync._wire import messages
from p2psync._wire.messages import Data, Describe, Digest, Done, Failure, Gossip, Holdings, Offer, Open, Read
from p2psync._wire.records import MAX_RECORD

# A receiver redials at no loss, so an unused lane need not be kept for long.
_IDLE_S = 120.0
# A peer that has asked for chunks this recently counts when lanes are shared out.
_ACTIVE_S = 5.0
# The lanes that all receivers share where a few fill the link.
_SHARED_WITH_BBR = 48


@dataclasses.dataclass
class _Peer:
    pace: Callable[[int, Stop], int] | None
    read_at: float = float("-inf")
    fetching: set[str] = dataclasses.field(default_factory=set)
    """The states that it has asked for, and has not finished with."""
    has_finished: bool = False

    @property
    def is_done(self) -> bool:
        """Whether its lanes are open only in case it begins another fetch."""
        return self.has_finished and not self.fetching


class Server:
    def __init__(self, catalog: Catalog, keyring: Keyring, seeds: dict[bytes, Seed], settings: Settings) -> None:
        """`seeds` has what running fetches serve, each under its grant."""
        self._catalog = catalog
        self._keyring = keyring
        self._seeds = seeds
        self._settings = settings
        self._throttle = None if settings.upload_limit is None else Throttle(settings.upload_limit)
        self._sender = ChunkSender()
        self._deltas = Deltas(catalog, self._sender.encode)
        self._tracker = Tracker()
        self._receivers = Receivers(settings.stall_timeout)
        self._offering = Offering(catalog, self._tracker if settings.reseed else None, self._receivers)
        self.published = self._offering.published
        """Call it in the trio thread, to wake the followers."""
        self._peers: dict[bytes, _Peer] = {}
        self._fetching: dict[Lane, _Peer] = {}  # the lanes that no service has
        self._admission = Admission(keyring.swarm_key)
        self.services = Services(keyring)
        keyring.on_revoke = self._shut_out

    @property
    def is_idle(self) -> bool:
        return not self._peers

    @property
    def _is_shared(self) -> bool:
        return sum(not peer.is_done for peer in list(self._peers.values())) > 1

    def _is_spare(self, lane: Lane) -> bool:
        return lane in self._fetching and self._fetching[lane].is_done

    def receivers(self, name: str) -> list[Receiver]:
        return self._receivers.report(name, time.monotonic())

    def busy_receivers(self) -> list[str]:
        """The peers that are fetching, or are about to."""

        def serial_of(name: str) -> int | None:
            try:
                return self._catalog.peek(name, None)[1]
            except NoStateError:
                return None

        return self._receivers.busy(serial_of, time.monotonic())

    def pacer(self) -> Callable[[int, Stop], int] | None:
        """One peer's share of `upload_limit`."""
        return self._throttle.pacer() if self._throttle else None

    async def serve(self, lane: Lane) -> None:
        """Answer requests until the lane breaks, which raises."""
        if not self._admission.admit(lane, self._is_spare):
            lane.patience = 0
            lane.send(Failure(messages.BUSY))  # a new socket's buffer is empty, so this cannot block
            return
        try:
            receiver = self._peers.setdefault(lane.peer_key, _Peer(self.pacer()))
            lane.pace, lane.patience = receiver.pace, max(_IDLE_S, self._settings.stall_timeout)
            if self._keyring.honours(lane.key):  # it may have been revoked since the handshake
                service = self.services.granted(lane.key)
                await (service or await self._serve_states(lane, receiver))(lane)
        finally:
            self._fetching.pop(lane, None)
            self._receivers.closed(lane, time.monotonic())
            if not self._admission.leave(lane):
                self._catalog.note_away(lane.peer_key)
                self._peers.pop(lane.peer_key, None)
            if not self._peers:
                self._sender.trim()

    def _shut_out(self, key: bytes) -> None:
        self.services.forget(key)
        for lane in self._admission.lanes_under(key):
            lane.abort()

    async def _serve_states(self, lane: Lane, receiver: _Peer) -> Callable[[Lane], Awaitable[None]]:
        """Returns only if the peer opens a service, which is to have the lane from then on."""
        buffer = record_buffer(SMALL_RECORD)
        self._fetching[lane] = receiver
        may_read = functools.partial(self._keyring.may_read, lane.key)
        while True:
            request = await lane.run(functools.partial(self._answer_at_once, lane, receiver, buffer))
            if isinstance(request, Open):
                service = self.services.opened(request.service, lane)
                await lane.run(functools.partial(lane.send, request if service else Failure(messages.NO_SERVICE)))
                if service:
                    del self._fetching[lane]
                    return service
                continue
            if self._catalog.is_live(request.name) or self._catalog.snapshots(request.name):  # which bounds the set
                receiver.fetching.add(request.name)
            receiver.has_finished = False
            answer, payload = await self._offering.answer(lane, request, may_read)
            if isinstance(answer, Offer):
                encode, alone = self._settings.compression == "on", not self._is_shared
                answer = dataclasses.replace(answer, encode=encode, alone=alone)
            await lane.run(functools.partial(lane.send_with_bytes, answer, payload, buffer))

    def _answer_at_once(self, lane: Lane, receiver: _Peer, buffer: memoryview) -> Describe | Open:
        """The worker thread. Returns the first request that may have to wait, which is trio's business."""
        while True:
            try:
                match lane.receive():
                    case Describe() | Open() as request:
                        return request
                    case Read() | Gossip() | Digest() as request:
                        self._answer(lane, receiver, request, buffer)
                    case Done() as request:
                        if not request.keep:
                            receiver.fetching.discard(request.name)
                            receiver.has_finished = True
                        self._done(lane, request)
                    case _:
                        lane.send(Failure(messages.UNSUPPORTED, "that is not a request"))
            except Gone:
                lane.send(Failure(messages.GONE))

    def _answer(self, lane: Lane, receiver: _Peer, request: Read | Gossip | Digest, buffer: memoryview) -> None:
        source, before = self._source(lane, request), lane.sent
        if isinstance(request, Read):
            receiver.read_at = time.monotonic()
            self._read(lane, source, request, buffer)
        elif isinstance(request, Gossip):
            self._gossip(lane, source, request, buffer)
        else:
            _send_digests(lane, source, request, buffer)
        if not isinstance(source, Seed):
            self._receivers.sent(request.name, lane, time.monotonic(), lane.sent - before)

    def _done(self, lane: Lane, done: Done) -> None:
        name, version, peer, now = done.name, done.version, lane.peer_key, time.monotonic()
        if not self._keyring.may_read(lane.key, name):
            return
        self._catalog.release(name, version, peer, keep=done.keep)
        if done.whole and (done.keep or done.seeding):
            self._tracker.finish(lane.key, version, peer, now, name=name, seeding=done.seeding)
        else:
            self._tracker.leave(lane.key, peer, name)
        if done.keep and self._settings.compression != "off":
            self._deltas.bridge_soon(name, version)
        self._receivers.done(name, lane, now, version, whole=done.whole, follows=done.keep)

    def _source(self, lane: Lane, request: Read | Gossip | Digest) -> ChunkSource:
        """Access is checked for every request, so that it can end."""
        if (seed := self._seeds.get(lane.key)) is not None and seed.version == request.version:
            return seed
        if not self._keyring.may_read(lane.key, request.name):
            raise Gone
        snapshot = self._catalog.find(request.name, request.version)
        if isinstance(request, Read):
            snapshot.lease(lane.peer_key)
        return snapshot

    def _read(self, lane: Lane, source: ChunkSource, request: Read, buffer: memoryview) -> None:
        wants_delta = request.encoded and request.count == 1 and request.base and not (request.length or request.offset)
        if isinstance(source, Seed) and request.first in source.encoded:
            encoded = source.encoded[request.first]
            if wants_delta and encoded.base == request.base:
                return self._sender.send_parts(lane, encoded.parts, Data(0, lanes=self._fair_lanes(lane)), buffer)
            if source.span(request.first, request.count) is None:
                raise Gone
        if isinstance(source, Seed) and not source.is_readable:
            raise Gone
        span = source.span(request.first, request.count)
        if span is None or len(span) > MAX_RECORD:
            return lane.send(Failure(messages.INVALID, "there are no such chunks, or too many"))
        piece = slice(request.offset, request.offset + request.length if request.length else None)
        if min(request.offset, request.length) < 0 or not 0 < len(span[piece]) == (request.length or len(span)):
            return lane.send(Failure(messages.INVALID, "the piece does not lie within its chunk"))
        lane.limit_rate(request.rate)
        data = Data(len(span[piece]), lanes=self._fair_lanes(lane), queue=round(lane.queue * 1e6))
        if not (request.encoded and request.count == 1 and self._settings.compression != "off"):
            return self._sender.send_raw(lane, source, span[piece], data, buffer)
        if wants_delta and isinstance(source, Snapshot):
            started, shared = time.perf_counter(), self._is_shared
            if parts := self._deltas.find(request.name, source, request.first, request.base, shared=shared):
                data = dataclasses.replace(data, cost=round((time.perf_counter() - started) * 1e6))
                return self._sender.send_parts(lane, parts, data, buffer)
        base = None
        if not isinstance(source, Seed) and (found := self._catalog.find_base(request.name, request.base)):
            snapshot, chunk = found
            if len(old := range(snapshot.bounds[chunk], snapshot.bounds[chunk + 1])) == len(span):
                base = snapshot, old[piece]
        self._sender.send_encoded(lane, source, span[piece], base, data, buffer)

    def _fair_lanes(self, lane: Lane) -> int:
        """TCP shares a link by connection, so peers get equal shares of it by having equally many."""
        now = time.monotonic()
        active = sum(now - receiver.read_at < _ACTIVE_S for receiver in list(self._peers.values()))
        return 0 if active <= 1 else max(1, (_SHARED_WITH_BBR if lane.bbr else MAX_WITHOUT_BBR) // active)

    def _gossip(self, lane: Lane, source: ChunkSource, request: Gossip, buffer: memoryview) -> None:
        name, version, peer, now = request.name, request.version, lane.peer_key, time.monotonic()
        if isinstance(source, Seed):
            final = source.final  # first, so that a final list is never one that was still growing
            bitmap = source.bitmap(deltas=request.base == source.base)
            lane.send_with_bytes(Holdings(len(bitmap), final=final), bitmap, buffer)
        elif self._settings.reseed:
            holdings = self._tracker.gossip(lane.key, version, peer, request.ticket, now, name=name, base=request.base)
            if request.seeding:
                self._tracker.finish(lane.key, version, peer, now, name=name, seeding=True)
            lane.send(Holdings() if request.seeding else holdings)
        else:
            lane.send(Holdings())


def _send_digests(lane: Lane, source: ChunkSource, request: Digest, buffer: memoryview) -> None:
    span, pieces = source.span(request.chunk, 1), list(itertools.pairwise(request.cuts))
    if span is None or not pieces or not all(0 <= start < end <= len(span) for start, end in pieces):
        return lane.send(Failure(messages.INVALID, "there is no such chunk, or the cuts do not ascend within it"))
    with source.reading(span) as data:
        hashes = b"".join(digest(data[start:end]) for start, end in pieces)
    lane.send_with_bytes(Data(len(hashes)), hashes, buffer)
