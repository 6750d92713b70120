"""One averager's part in its rounds: it sends to every reducer, and reduces its own span."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from p2psync._collectives.chunks import Round
from p2psync._collectives.reducer import Reducer
from p2psync._collectives.reducer_round import ReducerRound
from p2psync._collectives.sender import ShareSender
from p2psync._errors import SyncError, naming, ungrouped
from p2psync._net.dial.dialer import Dialer
from p2psync._net.network import Network
from p2psync._serve.server import Server
from p2psync._staging import Stager

# Home routers may forget a mapping that idles for a minute, and a lane through one would then be silently dead.
_IDLE_LANES_S = 45.0
# In a larger group, idle lanes would take up the room that the node's other averager needs.
_CROWD = 16
# Beyond this many peers, the one that was met longest ago is forgotten, and has to be introduced again.
_PEERS_KEPT = 1024


@dataclass
class Outcome:
    paths: dict[bytes, str] = field(default_factory=dict)
    """How each reducer was reached."""
    failures: list[tuple[bytes, str]] = field(default_factory=list)
    """Members, each with the rest of a sentence that says what it has cost the round."""


class Member:
    """Use it in the trio thread."""

    def __init__(
        self,
        network: Network,
        server: Server,
        stager: Stager,
        reducer: Reducer,
        dialer_for: Callable[[bytes], Dialer],
        stall_timeout: float,
    ) -> None:
        self._network, self._server, self._stager = network, server, stager
        self._reducer = reducer
        self._dialer_for = dialer_for
        self._stall_timeout = stall_timeout
        self._senders: dict[bytes, ShareSender] = {}  # in both, the one that was met last comes last
        self._grants: dict[bytes, bytes] = {}

    def grant(self, member: bytes) -> bytes:
        """A key that opens no state. Lanes under it speak for this member, whom the caller has authenticated."""
        self._grants[member] = key = self._grants.pop(member, None) or self._network.keyring.grant("")
        self._server.delegates[key] = functools.partial(self._reducer.serve, member)
        if len(self._grants) > _PEERS_KEPT:
            self._revoke(next(iter(self._grants)))
        return key

    def _revoke(self, member: bytes) -> None:
        key = self._grants.pop(member)
        self._network.keyring.revoke(key)
        del self._server.delegates[key]

    async def average(self, round_: Round) -> Outcome:
        """A member that fails costs the round only its own shares and its own span.

        Cancellation leaves each chunk averaged or untouched. Once this ends, the tensors are not used again.
        """
        outcome = Outcome()
        reducers = [member for member, span in round_.spans.items() if span and member != round_.me]
        self._close_idle_lanes()
        hosting = self._host(round_) if round_.spans[round_.me] else None

        async def send_to(reducer: bytes) -> None:
            sender = self._sender(reducer)
            try:
                await sender.run(round_, reducer, len(reducers))
                outcome.paths[reducer] = sender.pool.path or ""
            except SyncError as error:
                lost = f"left {1 - sender.share_done:.0%} of its part unaveraged: {naming('it', error)}"
                outcome.failures.append((reducer, lost))
                if hosting is not None:
                    hosting.senders[reducer].suspect = True
            if len(round_.spans) > _CROWD:
                sender.pool.close()

        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    for reducer in reducers:
                        nursery.start_soon(send_to, reducer)
            if hosting is not None:
                await hosting.complete.wait()
                async with hosting.judging:
                    outcome.failures += hosting.left_out.items()
        except BaseException:
            if hosting is not None:
                hosting.reduction.abandon()
                self._reducer.close(hosting)
            raise
        return outcome

    def _host(self, round_: Round) -> ReducerRound:
        hosting = ReducerRound(round_, self._stager.allocate)

        async def watch() -> None:
            try:
                await hosting.watch(self._reducer.activity, self._stall_timeout)
            finally:
                self._reducer.close(hosting)

        self._reducer.open(hosting)
        self._network.spawn(watch)
        return hosting

    def _sender(self, reducer: bytes) -> ShareSender:
        sender = self._senders.pop(reducer, None)
        self._senders[reducer] = sender or ShareSender(
            self._dialer_for(reducer), self._stall_timeout, self._server.pacer()
        )
        if len(self._senders) > _PEERS_KEPT:
            self._senders.pop(next(iter(self._senders))).pool.close()
        return self._senders[reducer]

    def _close_idle_lanes(self) -> None:
        for sender in self._senders.values():
            if time.monotonic() - sender.heard_at > _IDLE_LANES_S:
                sender.pool.close()

    async def close(self, patience: float) -> None:
        """The others get this many seconds to collect the answers of a round that is over here."""
        with trio.move_on_after(patience):
            for hosting in list(self._reducer.rounds.values()):
                await hosting.over.wait()
        for member in list(self._grants):
            self._revoke(member)
        self._reducer.hang_up()
        while self._senders:
            self._senders.popitem()[1].pool.close()
