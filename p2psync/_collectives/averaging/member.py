"""One averager's part in its rounds: it sends to every reducer, and reduces its own span."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable

import trio

from p2psync._channel import Slot
from p2psync._collectives.averaging import messages
from p2psync._collectives.averaging.chunks import Round
from p2psync._collectives.averaging.messages import Begun, Left, Values
from p2psync._collectives.averaging.partner import Partner
from p2psync._collectives.averaging.progress import Outcome, Progress, Room
from p2psync._collectives.exchange import FLIGHT_BYTES
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import Lane
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._serve.server import Server
from p2psync._staging import Stager

# A member that is not in the next round, and was last met this long ago, gives up its lanes to those that are.
_FORMER_PARTNER_S = 45.0
# In a larger group, idle lanes would take up the room that the node's other averager needs.
_CROWD = 16
# One averager's part of the lanes that a node admits from its peers.
_LANES = 60
# So many peers are remembered, so many rounds that have yet to begin here, and so many that are over.
_REMEMBERED = 1024
# A member is in one round at a time, though word of its last may come late.
_ROUNDS_AHEAD = 4


class Member:
    """Use it in the trio thread."""

    def __init__(
        self,
        service: str,
        network: Network,
        server: Server,
        stager: Stager,
        settings: Settings,
        is_expecting: Callable[[bytes], bool],
        dialer_for: Callable[[bytes], Dialer],
    ) -> None:
        """Members that begin a round sooner wait for this one while it `is_expecting` that round's id."""
        self._service = service
        self._network, self._server, self._stager, self._settings = network, server, stager, settings
        self._is_expecting, self._dialer_for = is_expecting, dialer_for
        self._lock, self._room = threading.RLock(), Room()
        self._rounds: dict[bytes, Progress] = {}
        self._past: collections.deque[bytes] = collections.deque(maxlen=_REMEMBERED)
        self._partners: dict[bytes, Partner] = {}
        self._grants: dict[bytes, bytes] = {}  # the one that was met last comes last
        server.services.register(service, self._serve, grants_only=True)

    def grant(self, member: bytes) -> bytes:
        """A key that opens no state. Lanes under it speak for this member, whom the caller has authenticated."""
        services = self._server.services
        self._grants[member] = key = self._grants.pop(member, None) or services.grant(self._service, member)
        if len(self._grants) > _REMEMBERED:
            services.revoke(self._grants.pop(former := next(iter(self._grants))))
            self._part_from(former)
        return key

    async def _serve(self, member: bytes, lane: Lane) -> None:
        await self._partner(member).serve(lane)

    def _partner(self, member: bytes) -> Partner:
        if member not in self._partners:
            dialer, pace, spawn = self._dialer_for(member), self._server.pacer(), self._network.spawn
            self._partners[member] = Partner(
                functools.partial(self._accept, member), dialer, self._settings, pace, spawn
            )
            spawn(self._partners[member].run)
        return self._partners[member]

    def _part_from(self, member: bytes) -> None:
        with self._lock:
            is_needed = any(progress.needs(member) for progress in self._rounds.values())
            if member in self._partners and not (is_needed or self._partners[member].channel.in_use):
                self._partners.pop(member).close()

    def _accept(self, member: bytes, partner: Partner, data: bytes, size: int) -> Slot | None:
        """On a lane's thread."""
        if not isinstance(head := messages.decode(data), Begun | Values | Left):
            return None
        with self._lock:
            if self._partners.get(member) is not partner:  # unconfirmed, the message will come again on a new channel
                raise ConnectionAbortedError
            if (progress := self._find(head.round, member)) is not None and progress.admits(member):
                return progress.accept(member, partner, head, size)
        if isinstance(head, Begun):  # which it repeats until it has an answer
            partner.tell(Left(head.round), Left)
        return None

    def _find(self, round_id: bytes, member: bytes) -> Progress | None:
        """None if the round is over here, or will never be. Hold the lock."""
        if round_id not in self._rounds and round_id not in self._past and self._is_expecting(round_id):
            self._rounds[round_id] = Progress(round_id, self._lock, self._room, member)
        if (progress := self._rounds.get(round_id)) is None or not progress.exchange.has_begun:
            self._forget_unexpected()
        return self._rounds.get(round_id)

    def _forget_unexpected(self) -> None:
        """A peer that makes up rounds pushes out only its own."""
        ahead = collections.Counter[bytes]()
        waiting = [pair for pair in self._rounds.items() if not pair[1].exchange.has_begun]
        for later, (round_id, progress) in enumerate(reversed(waiting)):
            ahead[progress.first] += 1
            if later >= _REMEMBERED or ahead[progress.first] > _ROUNDS_AHEAD or not self._is_expecting(round_id):
                self._end(round_id)

    def _end(self, round_id: bytes) -> None:
        with self._lock:
            self._rounds.pop(round_id).close()
            self._past.append(round_id)

    async def average(self, round_: Round, outcome: Outcome) -> None:
        """Cancellation leaves each chunk averaged or untouched. Once this ends, the tensors are not written again.

        `outcome` is filled in however the round ends.
        """
        for member, partner in list(self._partners.items()):
            if member not in round_.spans and trio.current_time() - partner.used_at > _FORMER_PARTNER_S:
                self._part_from(member)
        partners = {member: self._partner(member) for member in round_.spans if member != round_.me}
        reducers = [member for member in partners if round_.spans[member]]
        for member, partner in partners.items():
            channel, crowd = partner.channel, max(len(reducers), 1)
            channel.gives_way, channel.crowd, channel.most = round_.me < member, crowd, max(_LANES // crowd, 1)
            partner.link.allowance = FLIGHT_BYTES // len(partners)
        memory = self._stager.allocate(sum(chunk.nbytes for chunk in round_.spans[round_.me]))
        with self._lock:
            progress = self._rounds.setdefault(round_.id, Progress(round_.id, self._lock, self._room, round_.me))
            progress.begin(round_, partners, memory, outcome)
            self._forget_unexpected()

        async def watch() -> None:
            try:
                await progress.watch(self._settings.stall_timeout)
            finally:
                self._end(round_.id)
            self._thin_out(round_)

        self._network.spawn(watch)
        await progress.run()

    def _thin_out(self, round_: Round) -> None:
        async def part_once_flushed(member: bytes, partner: Partner) -> None:
            with trio.move_on_after(self._settings.stall_timeout):
                await partner.channel.flush()
            self._part_from(member)

        for member in round_.spans.keys() & self._partners.keys() if len(round_.spans) > _CROWD else ():
            self._network.spawn(functools.partial(part_once_flushed, member, self._partners[member]))

    async def close(self, patience: float) -> None:
        """The others get this many seconds to collect the answers of a round that is over here."""
        with trio.move_on_after(patience):
            for progress in list(self._rounds.values()):
                if progress.exchange.has_begun:
                    await progress.over.wait()
        with trio.move_on_after(1):  # for the word that this member has left its last round
            for partner in list(self._partners.values()):
                if partner.channel.lanes:
                    await partner.channel.flush()
        self._server.services.unregister(self._service)
        while self._partners:
            self._partners.popitem()[1].close()
