"""One averager's part in its rounds: it sends to every reducer, and reduces its own span."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from p2psync._channel.health import TICK_S
from p2psync._collectives.averaging.chunks import Round
from p2psync._collectives.averaging.partner import Partner
from p2psync._collectives.averaging.reducer import Reducer
from p2psync._collectives.averaging.reducer_round import ReducerRound
from p2psync._collectives.averaging.sending import Sending
from p2psync._errors import SyncError, naming, ungrouped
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
# Beyond this many peers, the one that was met longest ago is forgotten, and has to be introduced again.
_GRANTS_KEPT = 1024
# Heartbeats and confirmations come to less than this in a tick.
_CHATTER_BYTES = 2000


@dataclass
class MemberOutcome:
    path: str | None = None
    sent_bytes: int = 0
    """On the wire, since the last round with this member."""
    received_bytes: int = 0
    waited: float = 0.0
    """The seconds for which it owed something and sent nothing, or was the last of several to owe anything."""
    failures: list[str] = field(default_factory=list)
    """Each is the rest of a sentence that says what the member has cost the round."""


@dataclass
class Outcome:
    members: dict[bytes, MemberOutcome] = field(default_factory=dict)
    """All but this one."""
    averaged_share: float = 0.0
    """Of this member's values, those that were averaged with another's."""


class Member:
    """Use it in the trio thread."""

    def __init__(
        self,
        service: str,
        network: Network,
        server: Server,
        stager: Stager,
        settings: Settings,
        reducer: Reducer,
        dialer_for: Callable[[bytes], Dialer],
    ) -> None:
        self._service = service
        self._network, self._server, self._stager, self._settings = network, server, stager, settings
        self._reducer = reducer
        self._dialer_for = dialer_for
        self._partners: dict[bytes, Partner] = {}
        self._grants: dict[bytes, bytes] = {}  # the one that was met last comes last
        server.services.register(service, self._serve, grants_only=True)

    def grant(self, member: bytes) -> bytes:
        """A key that opens no state. Lanes under it speak for this member, whom the caller has authenticated."""
        services = self._server.services
        self._grants[member] = key = self._grants.pop(member, None) or services.grant(self._service, member)
        if len(self._grants) > _GRANTS_KEPT:
            services.revoke(self._grants.pop(former := next(iter(self._grants))))
            self._part_from(former)
        return key

    async def _serve(self, member: bytes, lane: Lane) -> None:
        await self._partner(member).serve(lane)

    def _partner(self, member: bytes) -> Partner:
        if member not in self._partners:
            dialer, pace, spawn = self._dialer_for(member), self._server.pacer(), self._network.spawn
            self._partners[member] = Partner(member, self._reducer, dialer, self._settings, pace, spawn)
            spawn(self._partners[member].run)
        return self._partners[member]

    def _part_from(self, member: bytes) -> None:
        if member in self._partners and not self._partners[member].in_use:
            self._partners.pop(member).close()

    async def average(self, round_: Round, outcome: Outcome) -> None:
        """Cancellation leaves each chunk averaged or untouched. Once this ends, the tensors are not written again.

        `outcome` is filled in however the round ends.
        """
        for member, partner in list(self._partners.items()):
            if member not in round_.spans and trio.current_time() - partner.used_at > _FORMER_PARTNER_S:
                self._part_from(member)
        partners = {member: self._partner(member) for member in round_.spans if member != round_.me}
        outcome.members = {member: MemberOutcome() for member in partners}
        reducers = [member for member in partners if round_.spans[member]]
        sendings = {member: Sending(round_, member, len(reducers)) for member in reducers}
        own = self._reduce(round_, partners) if round_.spans[round_.me] else None

        async def send_to(member: bytes, sending: Sending) -> None:
            channel = partners[member].channel
            channel.gives_way, channel.most = round_.me < member, max(_LANES // len(reducers), 1)
            try:
                await partners[member].send(sending, len(reducers))
            except SyncError as error:
                lost = len(sending.unanswered) / len(sending.chunks)
                outcome.members[member].failures.append(
                    f"left {lost:.0%} of its part unaveraged: {naming('it', error)}"
                )
                if own is not None:
                    own.senders[member].suspect = True

        try:
            with ungrouped():
                async with trio.open_nursery() as timing:
                    timing.start_soon(_time_waits, outcome, partners, sendings, own)
                    async with trio.open_nursery() as nursery:
                        for member, sending in sendings.items():
                            nursery.start_soon(send_to, member, sending)
                    if own is not None:
                        await own.complete.wait()
                        async with own.judging:
                            for member, what in own.left_out.items():
                                outcome.members[member].failures.append(what)
                    timing.cancel_scope.cancel()
        except BaseException:
            if own is not None:
                own.reduction.abandon()
                self._reducer.close(own)
            raise
        finally:
            for member, figures in outcome.members.items():
                figures.path = partners[member].busiest_path()
                figures.sent_bytes, figures.received_bytes = partners[member].count_bytes()
            averaged = sum(sending.averaged for sending in sendings.values()) + (own.averaged if own else 0)
            outcome.averaged_share = averaged / max(1, sum(c.numel for span in round_.spans.values() for c in span))
            if own is None:
                self._thin_out(round_)

    def _reduce(self, round_: Round, partners: dict[bytes, Partner]) -> ReducerRound:
        own = ReducerRound(round_, self._stager.allocate)
        self._reducer.open(own)
        uses = contextlib.ExitStack()
        for partner in partners.values():
            uses.enter_context(partner.using())
            partner.invite(own)

        def activity(member: bytes) -> tuple[int, int]:
            return partners[member].received, partners[member].channel.lanes

        async def watch() -> None:
            with uses:
                try:
                    await own.watch(activity, self._settings.stall_timeout)
                finally:
                    self._reducer.close(own)
                    for partner in partners.values():
                        partner.dismiss(own)
            self._thin_out(round_)

        self._network.spawn(watch)
        return own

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
            for own in list(self._reducer.rounds.values()):
                await own.over.wait()
        with trio.move_on_after(1):  # for the word that this member has left its last round
            for partner in list(self._partners.values()):
                if partner.channel.lanes:
                    await partner.channel.flush()
        self._server.services.unregister(self._service)
        while self._partners:
            self._partners.popitem()[1].close()


async def _time_waits(
    outcome: Outcome, partners: dict[bytes, Partner], sendings: dict[bytes, Sending], own: ReducerRound | None
) -> None:
    """A reducer whose answers wait for a third member's shares is not blamed for that."""

    def is_late(member: bytes) -> bool:
        if own is not None:
            return own.reduction.awaits(member)
        return member in sendings and not (sendings[member].is_ready or sendings[member].over.is_set())

    while True:
        before, heard = trio.current_time(), {member: partner.received for member, partner in partners.items()}
        await trio.sleep(TICK_S)
        late = [member for member in partners if is_late(member)]
        for member in late:
            if partners[member].received - heard[member] < _CHATTER_BYTES or len(late) == 1 < len(partners):
                outcome.members[member].waited += trio.current_time() - before
