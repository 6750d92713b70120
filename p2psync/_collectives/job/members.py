"""The other machines of one generation: connecting to them, and telling which of them are only busy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable

import trio

from p2psync._channel import turn_away
from p2psync._channel.health import TICK_S
from p2psync._collectives.job import pulse
from p2psync._collectives.job.messages import Busy, Ready
from p2psync._collectives.job.peer import Peer
from p2psync._collectives.job.roster import Roster
from p2psync._errors import ProtocolError, ungrouped
from p2psync._group import FOUNDER, Group
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import Lane
from p2psync._tasks import until
from p2psync._wire import messages
from p2psync._wire.messages import Attach


class Members:
    """Use it in the trio thread. Any thread may read `places`."""

    def __init__(self, group: Group, roster: Roster, make_peer: Callable[[str], Peer]) -> None:
        """`make_peer` is given the service's name. That has the generation in it, so no lane ends up in another."""
        self._group, self._roster = group, roster
        generation = roster.generation
        self._service, self._pulse = (f"{name}/1/{generation.id.hex()}" for name in ("job", "job-pulse"))
        self.places: dict[int, Peer] = {}
        self._by_key: dict[bytes, Peer] = {}
        for place, member in enumerate(generation.members):
            if place != roster.place:
                self.places[place] = self._by_key[member.public_key] = peer = make_peer(self._service)
                peer.place, peer.label, peer.channel.crowd = place, roster.label(place), len(generation.members) - 1
        self._unbriefed, self._closed = set(self.places.values()), trio.Event()

    @property
    def are_ready(self) -> bool:
        """Whether each has said so, and has heard the same from this machine."""
        return not self._unbriefed and all(peer.is_ready for peer in self.places.values())

    async def run(self, store_port: int) -> None:
        """Until cancelled, which closes the channels."""
        with contextlib.ExitStack() as stack, ungrouped():
            stack.callback(self._closed.set)
            stack.enter_context(self._group.serving(self._service, self._serve))
            stack.enter_context(self._group.serving(self._pulse, self._serve_pulse))
            async with trio.open_nursery() as nursery:
                for peer in self.places.values():
                    self._connect(peer, nursery.start_soon, store_port)
                await trio.sleep_forever()

    def _connect(self, peer: Peer, start: Callable[[Callable[[], Awaitable[object]]], object], store_port: int) -> None:
        """Of two machines, the later one dials. The dialer finds out whether the other has to call back.

        The pulse comes before the word that this machine is ready, as a rank may hold the GIL from its first line.
        """

        @functools.cache
        def brief() -> None:
            peer.tell(Ready(store_port), functools.partial(self._unbriefed.discard, peer))

        async def beat(dialer: Dialer) -> None:
            while not peer.channel.has_peer:
                await trio.sleep(TICK_S / 20)
            await pulse.dial(peer, dialer, self._pulse, self.note_busy, brief)

        members, own = self._roster.generation.members, self._roster.place
        is_later = (members[own].arrival != FOUNDER, own) > (members[peer.place].arrival != FOUNDER, peer.place)
        dialer = self._group.dialer(members[peer.place].id) if is_later else None
        start(functools.partial(peer.run, dialer))
        if dialer and self._roster.note.needs_pulse:
            start(functools.partial(beat, dialer))
        else:
            brief()

    async def _serve(self, key: bytes, lane: Lane) -> None:
        if not isinstance(attach := await lane.run(lane.receive), Attach):
            raise ProtocolError(f"the peer sent {type(attach).__name__} out of turn.")
        if peer := self._by_key.get(key):
            await peer.channel.serve(lane, attach)
        else:
            await turn_away(lane, messages.NO_STATE, "the caller is not in this job.")

    async def _serve_pulse(self, key: bytes, lane: Lane) -> None:
        if peer := self._by_key.get(key):
            with lane.detach() as sock:
                await until(self._closed, functools.partial(pulse.exchange, sock, lambda: self.note_busy(peer)))

    def note_busy(self, peer: Peer) -> None:
        """Only a rank without a launcher holds its node up, and there machine 0 is the one that forwards.

        While that is held up, so are its tunnels and its word of who else is.
        """
        for other in self.places.values():
            if other is peer or peer.place == 0:
                other.channel.quiet = 0.0
            elif self._roster.place == 0:
                other.tell(Busy(peer.place))
