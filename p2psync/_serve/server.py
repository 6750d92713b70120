"""Admitting lanes, and passing each receiver's requests to whom they concern."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from p2psync._channel.channel import Pace, turn_away
from p2psync._channel.health import TICK_S
from p2psync._channel.lane_count import MAX_WITH_BBR, MAX_WITHOUT_BBR
from p2psync._errors import NoStateError, ProtocolError
from p2psync._format.manifest import digest
from p2psync._net.keyring import Keyring
from p2psync._net.lane import Lane
from p2psync._net.throttle import Throttle
from p2psync._options import Settings
from p2psync._report import Receiver
from p2psync._serve.admission import MAX_LANES, Admission
from p2psync._serve.deltas import Deltas
from p2psync._serve.offering import Offering
from p2psync._serve.reading import Reading
from p2psync._serve.receivers import Receivers
from p2psync._serve.services import Services
from p2psync._serve.session import Session
from p2psync._serve.tracker import Tracker
from p2psync._store.catalog import Catalog
from p2psync._store.served import ChunkSource, Gone, Seed
from p2psync._store.snapshot import Snapshot
from p2psync._wire import messages
from p2psync._wire.messages import (
    Attach,
    Data,
    Describe,
    Digest,
    Done,
    Failure,
    Gossip,
    Holdings,
    Message,
    Offer,
    Open,
    Read,
)

# A receiver redials at no loss, so a lane that has said nothing for this long need not be kept.
_IDLE_S = 120.0
# A peer that has been sent chunks this recently counts when lanes are shared out.
_ACTIVE_S = 5.0


@dataclasses.dataclass
class _Peer:
    pace: Pace | None
    read_at: float = float("-inf")
    fetching: set[str] = dataclasses.field(default_factory=set)
    """The states that it has asked for, and has not finished with."""
    has_finished: bool = False
    dones: deque[int] = dataclasses.field(default_factory=lambda: deque(maxlen=8))
    """The serials of its last."""

    @property
    def is_done(self) -> bool:
        """Whether its lanes are open only in case it begins another fetch."""
        return self.has_finished and not self.fetching


class Server:
    def __init__(
        self,
        catalog: Catalog,
        keyring: Keyring,
        seeds: dict[bytes, Seed],
        settings: Settings,
        spawn: Callable[[Callable[[], Awaitable[object]]], None],
    ) -> None:
        """`seeds` has what running fetches serve, each under its grant."""
        self._catalog, self._keyring, self._seeds, self._settings, self._spawn = (
            catalog,
            keyring,
            seeds,
            settings,
            spawn,
        )
        self._throttle = None if settings.upload_limit is None else Throttle(settings.upload_limit)
        self._deltas = Deltas(catalog)
        self._tracker = Tracker()
        self._receivers = Receivers(settings.stall_timeout)
        self._offering = Offering(catalog, self._tracker if settings.reseed else None, self._receivers)
        self.published = self._offering.published
        """Call it in the trio thread, to wake the followers."""
        self._peers: dict[bytes, _Peer] = {}
        self._sessions: dict[tuple[bytes, bytes, bytes], Session] = {}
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

    def pacer(self) -> Pace | None:
        """One peer's share of `upload_limit`."""
        return self._throttle.pacer() if self._throttle else None

    async def serve(self, lane: Lane) -> None:
        """Until the lane breaks, which raises."""
        if not self._admission.admit(lane, self._is_spare):
            lane.patience = 0
            lane.send(Failure(messages.BUSY))  # a new socket's buffer is empty, so this cannot block
            return
        try:
            peer = self._peers.setdefault(lane.peer_key, _Peer(self.pacer()))
            lane.pace, lane.patience = peer.pace, max(_IDLE_S, self._settings.stall_timeout)
            if self._keyring.honours(lane.key):  # it may have been revoked since the handshake
                await (self.services.granted(lane.key) or await self._choose_service(lane))(lane)
        finally:
            self._fetching.pop(lane, None)
            if not self._admission.leave(lane):
                self._catalog.note_away(lane.peer_key)
                self._peers.pop(lane.peer_key, None)
            if not self._peers:
                self._deltas.trim()

    def _shut_out(self, key: bytes) -> None:
        self.services.forget(key)
        for lane in self._admission.lanes_under(key):
            lane.abort()

    async def _choose_service(self, lane: Lane) -> Callable[[Lane], Awaitable[None]]:
        """A lane that names none is for states."""
        if isinstance(first := await lane.run(lane.receive), Open):
            if (service := self.services.opened(first.service, lane)) is None:
                return functools.partial(turn_away, code=messages.NO_SERVICE, reason="")
            await lane.run(functools.partial(lane.send, first))
            return service
        if not isinstance(first, Attach):
            raise ProtocolError(f"the peer sent {type(first).__name__} out of turn.")
        self._fetching[lane] = peer = self._peers[lane.peer_key]
        place = lane.key, lane.peer_key, first.origin
        if (session := self._sessions.get(place)) is None or session.is_over:
            self._sessions[place] = session = Session(lane, self._settings, peer.pace, self._answer)
            self._spawn(functools.partial(self._keep, place, session))
        return functools.partial(session.serve, attach=first)

    async def _keep(self, place: tuple[bytes, bytes, bytes], session: Session) -> None:
        try:
            await session.run(lambda: len(self._sessions) <= MAX_LANES)
        finally:
            self._receivers.closed(session, time.monotonic())
            if self._sessions.get(place) is session:
                del self._sessions[place]

    def _answer(self, session: Session, number: int, request: Message) -> None:
        """On a lane's thread. Raises `Gone`."""
        peer = self._peers.get(session.peer_key) or _Peer(None)
        match request:
            case Describe():
                if request.done and isinstance(done := messages.decode(request.done), Done):
                    session.done_at = max(session.done_at, number)
                    self._done(session, peer, done)
                if self._catalog.is_live(request.name) or self._catalog.snapshots(request.name):  # which bounds the set
                    peer.fetching.add(request.name)
                peer.has_finished = False
                session.wait(number, functools.partial(self._offer, session, number, request))
            case Done():
                session.done_at = max(session.done_at, number)
                self._done(session, peer, request)
            case Read():
                if number > session.done_at:
                    self._read(session, peer, number, request)
            case Gossip() if request.wait > 0 and session.key in self._seeds:
                session.wait(number, functools.partial(self._gossip_on_news, session, number, request))
            case Gossip():
                self._gossip(session, number, request)
            case Digest():
                job = functools.partial(_send_digests, session, number, self._source(session, request), request)
                session.defer(number, job, alone=False)
            case _:
                session.refuse(number, messages.UNSUPPORTED, "that is not a request")

    async def _offer(self, session: Session, number: int, request: Describe) -> None:
        may_read = functools.partial(self._keyring.may_read, session.key)
        answer, payload = await self._offering.answer(session, number, request, may_read)
        if isinstance(answer, Offer):
            answer = dataclasses.replace(answer, alone=not self._is_shared)
        session.reply(number, answer, payload, urgent=True)

    def _done(self, session: Session, peer: _Peer, done: Done) -> None:
        name, version, peer_key, now = done.name, done.version, session.peer_key, time.monotonic()
        if done.serial in peer.dones or not self._keyring.may_read(session.key, name):
            return
        peer.dones.append(done.serial)
        if not done.keep:
            peer.fetching.discard(name)
            peer.has_finished = True
        self._catalog.release(name, version, peer_key, keep=done.keep)
        if done.whole and (done.keep or done.seeding):
            self._tracker.finish(session.key, version, peer_key, now, name=name, seeding=done.seeding)
        else:
            self._tracker.leave(session.key, peer_key, name)
        if done.keep and self._settings.compression != "off":
            self._deltas.bridge_soon(name, version)
        self._receivers.done(name, session, now, version, whole=done.whole, follows=done.keep)

    def _source(self, session: Session, request: Read | Gossip | Digest) -> ChunkSource:
        """Access is checked for every request, so that it can end."""
        if (seed := self._seeds.get(session.key)) is not None and seed.version == request.version:
            return seed
        if not self._keyring.may_read(session.key, request.name):
            raise Gone
        return self._catalog.find(request.name, request.version)

    def _read(self, session: Session, peer: _Peer, number: int, request: Read) -> None:
        def note_progress() -> None:
            peer.read_at = time.monotonic()
            if isinstance(source, Snapshot) and number > session.done_at:
                source.leases.renew(session.peer_key, peer.read_at)

        source, session.channel.steering.is_polite = self._source(session, request), request.polite
        note_progress()
        if not isinstance(source, Seed):
            self._receivers.reading(request.name, session, peer.read_at)
        # TCP shares a link by connection, so peers get equal shares of it by having equally many.
        active = sum(peer.read_at - other.read_at < _ACTIVE_S for other in list(self._peers.values()))
        shared = 3 * MAX_WITH_BBR if any(worker.lane.bbr for worker in session.channel.workers[:1]) else MAX_WITHOUT_BBR
        fair_lanes = max(1, shared // active) if active > 1 else 0
        reading = Reading(
            session,
            number,
            request,
            source,
            self._deltas,
            fair_lanes=fair_lanes,
            is_shared=self._is_shared,
            on_progress=note_progress,
        )
        reading.start()

    async def _gossip_on_news(self, session: Session, number: int, request: Gossip) -> None:
        def serial() -> int:
            seed = self._seeds.get(session.key)
            return seed.serial if seed and seed.version == request.version else 0

        with trio.move_on_after(min(request.wait / 1000, _ACTIVE_S)):
            while serial() == request.serial:
                await trio.sleep(TICK_S / 2)
        try:
            self._gossip(session, number, request)
        except Gone:
            session.refuse(number, messages.GONE)

    def _gossip(self, session: Session, number: int, request: Gossip) -> None:
        name, version, peer, now = request.name, request.version, session.peer_key, time.monotonic()
        source, holdings = self._source(session, request), Holdings()
        if isinstance(source, Seed):
            serial, final = (
                source.serial,
                source.final,
            )  # first, so that a final list is never one that was still growing
            bitmap = source.bitmap(deltas=request.base == source.base)
            return session.reply(number, Holdings(final=final, serial=serial), bitmap, urgent=True)
        if self._settings.reseed:
            holdings = self._tracker.gossip(
                session.key, version, peer, request.ticket, now, name=name, base=request.base
            )
            if request.seeding:
                self._tracker.finish(session.key, version, peer, now, name=name, seeding=True)
        session.reply(number, Holdings() if request.seeding else holdings)


def _send_digests(session: Session, number: int, source: ChunkSource, request: Digest) -> None:
    span, pieces = source.span(request.chunk, 1), list(itertools.pairwise(request.cuts))
    if span is None or not pieces or not all(0 <= start < end <= len(span) for start, end in pieces):
        return session.refuse(number, messages.INVALID, "there is no such chunk, or the cuts do not ascend within it")
    with source.reading(span) as data:
        session.reply(number, Data(), b"".join(digest(data[start:end]) for start, end in pieces))
