"""The peers of a fetch, and the choice between those that the caller named."""

from __future__ import annotations

import itertools
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

from p2psync._channel.health import BUSY_TIMEOUTS
from p2psync._errors import NoStateError, NotAuthorizedError, SyncError, combine, ungrouped
from p2psync._fetch.health_table import HealthTable
from p2psync._fetch.line import Client, Lines
from p2psync._fetch.remote_peer import Asker, Described, HowFar, RemotePeer
from p2psync._net.dial.dialer import Dialer
from p2psync._report import Source
from p2psync._wire.ticket import Ticket

logger = logging.getLogger("p2psync")

T = TypeVar("T")

# Once one peer has told its step, the others get this long, so that a dead address costs no timeout.
_STRAGGLER_S = 2.0
# Asking a peer for its step costs it nothing, and also keeps the lane's NAT mappings alive.
POLL_S = 0.1
# A lone peer is asked to answer only when it has news, or after this long.
_LONG_POLL_S = 2.0
_NEIGHBOURS_KEPT = 32


def _at_the_start() -> str:
    return "0 B"


def _step(peer: RemotePeer) -> float:
    return -math.inf if peer.standing.step is None else peer.standing.step


class Peers:
    def __init__(
        self, lines: Lines, dialers: Sequence[Dialer], name: str, stall_timeout: float, asker: Asker | None = None
    ) -> None:
        self.asker, self._lines = asker or Asker(), lines
        self._neighbours: dict[bytes | None, Client] = {}  # by their grants, the one met last comes last
        self.waited_for: set[Client] = set()
        """The neighbours that did not answer in time when they were first ahead of us."""
        self.name = name
        self.unpublished: NoStateError | None = None
        """What the peers last said, while we wait for them to publish."""
        self._warn_at: float | None = None
        self.table = HealthTable(stall_timeout)
        self._stall_timeout = stall_timeout
        self.named = [RemotePeer(Client(lines, dialer), name, self.asker, self.table, named=True) for dialer in dialers]
        self.everyone = list(self.named)
        self._peeking: set[RemotePeer] = set()
        self._peeked = trio.lowlevel.ParkingLot()
        self._earlier_bytes: dict[RemotePeer, Counter[str]] = {}

    def introduce(self, ticket: Ticket, dialer: Callable[[Ticket], Dialer]) -> RemotePeer:
        """Another receiver. Its lanes last from one version to the next."""
        known = self._neighbours.pop(ticket.key, None)
        self._neighbours[ticket.key] = client = known or Client(self._lines, dialer(ticket))
        if len(self._neighbours) > _NEIGHBOURS_KEPT:
            (forgotten := self._neighbours.pop(next(iter(self._neighbours)))).close()
            self.waited_for.discard(forgotten)
        self.everyone.append(peer := RemotePeer(client, self.name, self.asker, self.table, named=False))
        self._earlier_bytes[peer] = client.received_by_path()
        return peer

    @property
    def wire_bytes(self) -> int:
        return sum(self._bytes_by_path(peer).total() for peer in self.everyone)

    def busy_with(self) -> str | None:
        """For people: what a named peer keeps us waiting with, if one does."""
        for peer in self.named:
            if (activity := peer.standing.health.activity) is not None:
                return f"waiting for peer {peer.label}, which is {activity}"
        return None

    def sources(self) -> tuple[Source, ...]:
        sources = []
        for peer in self.everyone:
            if peer.client.path is not None:
                counts, failure = self._bytes_by_path(peer), peer.standing.failure
                path = max(counts, key=counts.__getitem__, default=peer.client.path)
                has_finished = not peer.standing.named and isinstance(failure, NotAuthorizedError)  # its grant lapsed
                error = str(failure) if failure and not has_finished else None
                if not failure and peer.standing.busy_with:
                    error = f"peer {peer.label} was passed over: it was still {peer.standing.busy_with}."
                sources.append(Source(peer=peer.label, wire_bytes=counts.total(), path=path, error=error))
        return tuple(sources)

    async def peek(self, step: int | None = None, position: HowFar = _at_the_start) -> int:
        """The highest step that a peer has, at no cost to any."""
        if (best := await self._survey(self._candidates(), step, position)) is None:
            raise self._failure()
        return int(_step(best))

    async def reserve(self, step: int | None) -> Described:
        """Have a peer take its snapshot of that step, and hold it for us."""
        return await self.lead(step, lambda peer: peer.describe(step, _at_the_start), _at_the_start)

    async def lead(self, step: int | None, ask: Callable[[RemotePeer], Awaitable[T]], position: HowFar) -> T:
        """The answer of the peer with the highest step, the first of those. Raises when all have failed.

        Whatever holds that peer up, another at its step is asked as well after a stall timeout, and the first answer
        wins. One at an older step is asked only after as long as a busy peer is waited for.
        """
        answers: list[T] = []
        asked: list[RemotePeer] = []
        any_step_at = trio.current_time() + BUSY_TIMEOUTS * self._stall_timeout

        async def try_peer(peer: RemotePeer) -> None:
            with peer.failing():
                answers.append(await ask(peer))
                nursery.cancel_scope.cancel()
            asked.remove(peer)
            failed.set()

        with ungrouped():
            async with trio.open_nursery() as nursery:
                while asked or self._candidates():
                    failed, others = trio.Event(), [peer for peer in self._candidates() if peer not in asked]
                    best = others[0] if len(others) == 1 and not asked else await self._survey(others, step, position)
                    rivals = asked if trio.current_time() < any_step_at else []
                    if best and all(_step(best) >= _step(rival) for rival in rivals):
                        asked.append(best)
                        nursery.start_soon(try_peer, best)
                    with trio.move_on_after(self._stall_timeout if asked else 0):
                        await failed.wait()
                    for peer in asked:
                        self.table.kept_waiting(peer.standing)
        if not answers:
            raise self._failure()
        return answers[0]

    async def wait_for(self, is_news: Callable[[RemotePeer, int], bool]) -> RemotePeer:
        """Ask until the peer with the highest step has news. What went before then counts no more: faults or bytes.

        Raises when all have failed. Peers that have nothing published get a stall timeout, or as long as they need.
        """
        patience = math.inf if self.asker.waits else self._stall_timeout
        give_up_at = trio.current_time() + patience
        seconds = min(_LONG_POLL_S, self._stall_timeout / 4) if len(self.named) == 1 else 0
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for turn in itertools.count():
                    again_at = trio.current_time() + (POLL_S if turn else 0)
                    self.table.start_again()
                    self.everyone = list(self.named)
                    self._earlier_bytes = {peer: peer.client.received_by_path() for peer in self.named}
                    if best := await self._poll(nursery, self.named, None, _at_the_start, seconds if turn else 0):
                        self.unpublished = None
                        if is_news(best, int(_step(best))):
                            break
                        give_up_at = trio.current_time() + patience
                    elif not isinstance(failure := self._failure(), NoStateError) or trio.current_time() >= give_up_at:
                        raise failure
                    else:
                        self.note_unpublished(failure)
                    await trio.sleep_until(again_at)
                nursery.cancel_scope.cancel()
        assert best is not None
        return best

    def note_unpublished(self, error: NoStateError) -> None:
        """A long wait is logged once, since a misspelt name would look the same."""
        self.unpublished, now = error.with_traceback(None), trio.current_time()
        if self._warn_at is None:
            self._warn_at = now + self._stall_timeout
        elif now >= self._warn_at:
            self._warn_at = math.inf
            logger.warning("is still waiting: %s", error)

    def release(self, *, keep: bool) -> None:
        for peer in self.named:
            peer.release(keep=keep)

    def close(self, *, done: bool) -> None:
        """Unless we are `done`, the peers keep their versions for a while, in case we resume."""
        if done:
            self.release(keep=False)
        for peer in self.named:
            peer.client.close(warm=peer.is_released)
        for client in self._neighbours.values():
            client.close()
        if (seeder := self.asker.seeder) and not seeder.is_announcing:
            seeder.close()

    def _bytes_by_path(self, peer: RemotePeer) -> Counter[str]:
        return peer.client.received_by_path() - self._earlier_bytes.get(peer, Counter())

    def _candidates(self) -> list[RemotePeer]:
        return [peer for peer in self.named if peer.standing.failure is None]

    def _failure(self) -> SyncError:
        failures = [peer.standing.failure for peer in self.named if peer.standing.failure]
        return combine(failures, "no peer could serve the state")

    async def _survey(self, peers: list[RemotePeer], step: int | None, position: HowFar) -> RemotePeer | None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                best = await self._poll(nursery, peers, step, position)
                nursery.cancel_scope.cancel()
        return best

    async def _poll(
        self,
        nursery: trio.Nursery,
        peers: list[RemotePeer],
        step: int | None,
        position: HowFar,
        again: float | None = None,
    ) -> RemotePeer | None:
        """The first of the peers with the highest step, or None if all fail. Stragglers go on in the nursery.

        If the peers will be asked `again`, to hear that one has no state yet is answer enough. Each may then take
        so many seconds to see whether it gets news.
        """

        async def peek(peer: RemotePeer) -> None:
            try:
                with peer.failing():
                    await peer.peek(step, position, seconds=again or 0)
            finally:
                self._peeking.remove(peer)
                self._peeked.unpark_all()

        def answered() -> list[RemotePeer]:
            return [peer for peer in peers if peer not in self._peeking and peer.standing.failure is None]

        for peer in peers:
            if peer not in self._peeking:
                self._peeking.add(peer)
                nursery.start_soon(peek, peer)
        while not answered() and self._peeking.intersection(peers):
            if again is not None and any(isinstance(peer.standing.failure, NoStateError) for peer in peers):
                break
            await self._peeked.park()
        with trio.move_on_after(_STRAGGLER_S):
            while any(peer in self._peeking and not peer.standing.late for peer in peers):
                await self._peeked.park()
        for peer in self._peeking.intersection(peers):
            self.table.kept_waiting(peer.standing)
        return max(answered(), key=_step, default=None)
