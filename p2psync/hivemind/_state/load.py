"""One pass over the donors in the DHT, in hivemind's order of priority, until one has served its state."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import trio
from hivemind.p2p import PeerID

from p2psync._delivery.received import Received
from p2psync._display import LOG_INTERVAL_S, describe
from p2psync._errors import Blame, LimitExceededError, NoStateError, StalledError, StateMismatchError, SyncError
from p2psync._node.api import TICK_S, Patience, Phase, Request
from p2psync._report import Progress, Report
from p2psync._signals import uninterrupted
from p2psync._staging import Streams
from p2psync._text import format_bytes
from p2psync._wire.keys import peer_name
from p2psync._wire.ticket import Ticket
from p2psync.hivemind._libp2p.daemon import UnknownProtocol
from p2psync.hivemind._libp2p.endpoint import Endpoint
from p2psync.hivemind._libp2p.introduction import PROTOCOL
from p2psync.hivemind._log import logger
from p2psync.hivemind._state.envelope import Unwrapping
from p2psync.hivemind._state.sharing import TOLERATED_LAG, state_name
from p2psync.hivemind._state.stock_download import StockDownload

# An introduction costs a peer nothing, so enough are asked to find the p2psync peers in a stock swarm.
_INTRODUCTIONS = 32
# Once one donor has answered, the others get this long before the load starts without them.
_STRAGGLER_S = 1.0
# Each donor of a fetch pauses to copy its state, and peers seldom hold the same bits after averaging.
_DONORS_PER_FETCH = 3
# A donor that says it is busy is believed for this many stall timeouts: by default two of hivemind's longest rounds.
_BUSY_STALLS = 4
# In these phases only arriving data shows that the donor is alive.
_AWAITING_DATA = (Phase.CONNECTING, Phase.DOWNLOADING, Phase.CATCHING_UP)


class Abandoned(Exception):
    """Nobody waits for the load any more."""


def _is_lasting(failure: SyncError) -> bool:
    return isinstance(failure, StateMismatchError | LimitExceededError) and not failure.transient


class LoadAttempt:
    def __init__(
        self,
        averager: Any,
        endpoint: Endpoint,
        streams: Streams,
        timeout: float | None,
        is_wanted: Callable[[], bool],
    ) -> None:
        """`timeout` bounds the time in which no data arrives. `streams` are the caller's."""
        self._averager = averager
        self._endpoint = endpoint
        self._streams = streams
        self._schema = averager._schema(endpoint.core.stager, streams)
        self._timeout = math.inf if timeout is None else timeout
        self._is_wanted = is_wanted
        self._protocol = self._handle_name(PROTOCOL)
        self._began = self._alive_at = time.monotonic()
        self._log_at = self._began + LOG_INTERVAL_S
        self._names: dict[str, str] = {}  # p2psync's names for the peers, and hivemind's
        self._doing = "looking for donors in the DHT"
        self._busy_since: float | None = None
        self._result: object = None
        self.report: Report | None = None
        self.failures: list[SyncError] = []
        self.most_bytes = 0
        """The furthest that any transfer got."""

    def run(self) -> object:
        """What the schema makes of the state, or None. Raises if no donor's state is one that this peer can take."""
        try:
            if self._try_donors():
                return self._result
        except SyncError as error:
            if not (error.blame is Blame.LOCAL and error.transient):
                raise
            logger.error("Cannot load the state of %s for now: %s", self._averager.prefix, error)
            return None
        if not self.failures:
            logger.info("No other peer shares its state under %s", self._averager.prefix)
            return None
        message = f"No donor could serve the state of {self._averager.prefix}:{self._reasons()}"
        offers = [f for f in self.failures if not isinstance(f, NoStateError)]  # a peer that is behind is no donor
        if offers and all(map(_is_lasting, offers)):
            raise type(offers[0])(message)
        logger.error("%s", message)
        return None

    def _try_donors(self) -> bool:
        for waiting in self._tiers():
            while waiting:
                tickets, stock, waiting = self._introduce(waiting)
                peers = list(tickets)
                for start in range(0, len(peers), _DONORS_PER_FETCH):
                    if self._fetch({peer: tickets[peer] for peer in peers[start : start + _DONORS_PER_FETCH]}):
                        return True
                if any(map(self._download_from_stock, stock)):
                    return True
        return False

    @property
    def is_worth_repeating(self) -> bool:
        return not all(_is_lasting(failure) or isinstance(failure, NoStateError) for failure in self.failures)

    def _finish(self, result: object, report: Report) -> None:
        """Make the report that the user sees, once the state is applied."""
        sources = tuple(
            dataclasses.replace(
                source, peer=self._renamed(source.peer), error=source.error and self._renamed(source.error)
            )
            for source in report.sources
        )
        report = dataclasses.replace(report, sources=sources, seconds=time.monotonic() - self._began)
        self._result, self.report = result, report
        for source in sources:
            self._endpoint.note_path(source.peer, source.path)
        logger.info(
            "Finished downloading state in %.3fs from %s: %s, of which %s travelled, at %s/s",
            report.seconds,
            " and ".join(f"{source.peer} ({source.path})" for source in sources),
            format_bytes(report.total_bytes),
            format_bytes(report.wire_bytes),
            format_bytes(report.wire_bytes / report.seconds),
        )
        if report.statistics_step != report.step:
            logger.warning(
                "The download outlasted an epoch, so it caught up on the parameters alone: they are from epoch %d, "
                "and the optimizer statistics from epoch %d. Optimizer(catch_up=False) turns this off",
                report.step,
                report.statistics_step,
            )

    def check_wanted(self) -> None:
        if not self._is_wanted():
            raise Abandoned

    def _handle_name(self, method: str) -> str:
        return str(self._averager._get_handle_name(self._averager.prefix, method))

    def _tiers(self) -> Iterator[list[PeerID]]:
        """The donors of each priority, from the highest down, each group in random order."""
        dht = self._averager.dht
        lookup = dht.get(f"{self._averager.prefix}.all_averagers", latest=True, return_future=True)
        while True:
            try:
                found = lookup.result(TICK_S)
                break
            except futures.TimeoutError:
                self._tick()
                if not dht.is_alive():
                    raise SyncError("cannot look for donors, because the DHT was shut down.") from None
        records = found.value if found is not None and isinstance(found.value, dict) else {}
        priorities = {
            PeerID(subkey): record.value
            for subkey, record in records.items()
            if isinstance(subkey, bytes) and isinstance(getattr(record, "value", None), int | float)
        }
        priorities.pop(dht.peer_id, None)
        peers = sorted(priorities, key=lambda peer: (-priorities[peer], random.SystemRandom().random()))
        return (list(tier) for _, tier in itertools.groupby(peers, priorities.__getitem__))

    def _introduce(self, peers: list[PeerID]) -> tuple[dict[PeerID, Ticket], list[PeerID], list[PeerID]]:
        """Sort peers into those that gave a ticket, those that run stock hivemind, and those yet to be heard."""
        answers: dict[PeerID, Ticket | SyncError] = {}

        async def ask(peer: PeerID, everyone: trio.CancelScope) -> None:
            try:
                answers[peer] = await self._endpoint.introduce(peer, self._protocol)
            except SyncError as error:
                answers[peer] = error
            if isinstance(answers[peer], Ticket | UnknownProtocol):
                everyone.deadline = min(everyone.deadline, trio.current_time() + _STRAGGLER_S)

        async def ask_all() -> None:
            async with trio.open_nursery() as nursery:
                for peer in peers[:_INTRODUCTIONS]:
                    nursery.start_soon(ask, peer, nursery.cancel_scope)

        self._doing = f"waiting for an answer from peer {', '.join(map(str, peers[:_INTRODUCTIONS]))}"
        self._endpoint.run(ask_all, self._tick)
        tickets, stock = {}, []
        for peer, answer in answers.items():  # the quickest to answer come first
            if isinstance(answer, Ticket):
                tickets[peer] = answer
            elif isinstance(answer, UnknownProtocol):
                stock.append(peer)
            else:
                self._note_failure(answer, peer)
        return tickets, stock, [peer for peer in peers if peer not in answers]

    def _fetch(self, tickets: dict[PeerID, Ticket]) -> bool:
        self._names |= {peer_name(ticket.public_key or b""): str(peer) for peer, ticket in tickets.items()}
        self._announce(*tickets)
        request = Request(
            peers=[self._endpoint.dialer(peer, self._protocol, ticket) for peer, ticket in tickets.items()],
            destination=(destination := Unwrapping(self._schema, self._streams)),
            name=state_name(self._protocol),
            catch_up="parameters" if self._averager._catches_up else False,
            tolerance=TOLERATED_LAG,
            keep_base=self._averager._keeps_base,
            watch=self._watch,
        )
        try:
            with self._endpoint.core.prepare(request) as prepared, self._schema.committing(Patience(self.check_wanted)):
                fetched = prepared.commit()
        except SyncError as error:
            # One error stands for all of these donors, and may be a mismatch although only some are.
            partly = isinstance(error, StateMismatchError) and len(tickets) > max(destination.refusals, 1)
            kind = SyncError if partly else type(error)
            self._note_failure(kind(self._renamed(str(error)), blame=error.blame, transient=error.transient))
            return False
        self._finish(fetched.state, fetched.report)
        return True

    def _download_from_stock(self, peer: PeerID) -> bool:
        self._announce(peer)
        try:
            download = StockDownload(self._endpoint, peer, self._handle_name, self._schema, self._watch)
            metadata, tensors, report = download.run()
            self._schema.check(metadata, None, [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors])
            commit = self._schema.plan(metadata, tensors, None).prepare(
                Received((), self._endpoint.core.stager, self._streams)
            )
            with self._schema.committing(Patience(self.check_wanted)), uninterrupted():
                result = commit()
        except SyncError as error:
            self._note_failure(error, peer)
            return False
        self._finish(result, report)
        return True

    def _announce(self, *peers: PeerID) -> None:
        self._doing = f"waiting for data from peer {', '.join(map(str, peers))}"
        logger.info("Downloading parameters from peer %s", ", ".join(map(str, peers)))

    def _note_failure(self, error: SyncError, peer: PeerID | None = None) -> None:
        self.check_wanted()  # if the averager was shut down, the donor is not to blame
        error.peer = peer and str(peer)
        self.failures.append(error)
        if error.blame is Blame.LOCAL:  # no other donor would do better, and each would pause for nothing
            raise error
        logger.info("Could not download state: %s", error)

    def _reasons(self) -> str:
        return "".join("\n  - " + str(failure).replace("\n", "\n    ") for failure in self.failures)

    def _renamed(self, text: str) -> str:
        for name, peer in self._names.items():
            text = text.replace(name, peer)
        return text

    def _watch(self, phase: Phase, progress: Progress) -> None:
        self.most_bytes = max(self.most_bytes, progress.done_bytes)
        now = time.monotonic()
        self._busy_since = (self._busy_since or now) if phase is Phase.PEER_BUSY else None
        if self._busy_since is not None:
            if now - self._busy_since > (limit := _BUSY_STALLS * self._endpoint.settings.stall_timeout):
                raise StalledError(f"gave up after {limit:g} s of {progress.phase}.")
        elif progress.rate or phase not in _AWAITING_DATA:
            self._alive_at = now
        self._tick(progress)

    def _tick(self, progress: Progress | None = None) -> None:
        self.check_wanted()
        now = time.monotonic()
        if now - self._alive_at > self._timeout:
            raise TimeoutError(f"nothing arrived for {self._timeout:g} s while {self._doing}.{self._reasons()}")
        if now >= self._log_at:
            self._log_at = now + LOG_INTERVAL_S
            logger.info("Loading state: %s", self._renamed(describe(progress)) if progress else self._doing)
