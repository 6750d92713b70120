"""A channel to each other member of the group. Of each two, the one with the higher id dials."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable

import trio

from p2psync._channel import Channel, Slot, new_buffer, turn_away
from p2psync._channel.pool import LanePool
from p2psync._errors import ProtocolError, SyncError, ungrouped
from p2psync._group import Group, Member
from p2psync._net.lane import Lane
from p2psync._node.api import Core
from p2psync._training.averaging import messages
from p2psync._training.averaging.messages import MAX_MESSAGE, SERVICE, Answer, Message, Offer, Status
from p2psync._training.averaging.pace import Delivery
from p2psync._wire.messages import NO_STATE, Attach, Open

logger = logging.getLogger("p2psync")

_HEARTBEAT_S = 0.5
_REDIAL_S = 0.2

Receive = Callable[["Link", Message], object]
"""It is called on the lanes' threads, and may raise `ProtocolError`."""


class Link:
    def __init__(self, core: Core, member: Member, largest_offer: int, receive: Receive) -> None:
        self.member, self._largest_offer, self._receive = member, largest_offer, receive
        self.channel = Channel(self._accept, core.settings, core.server.pacer(), opening=[Open(SERVICE)])
        self.channel.heartbeat = _HEARTBEAT_S
        self.origin = b""
        """Of the channel at the other end, if that dials."""
        self.arriving: set[object] = set()
        self.batches: tuple[bytes, ...] = ()
        """The hashes that it has been sent."""
        self.is_broken = False
        self.delivery: Delivery | None = None
        """Of this member's last offer."""
        self.life = trio.CancelScope()

    @property
    def is_heard(self) -> bool:
        """Data is a sign of life too, so a full link starves nothing."""
        channel = self.channel
        return bool(channel.lanes) and channel.quiet < _HEARTBEAT_S + 2 * channel.silent_after

    def send(self, message: Message, tag: str | None = None) -> None:
        if tag is not None and isinstance(message, Status | Answer):
            self.channel.cancel(tag)
        if isinstance(message, Offer):
            note = None if tag else functools.partial(self._note_delivery, len(message.payload), time.monotonic())
            self.channel.send(message.head, message.payload, tag=tag, on_delivered=note)
        else:
            self.channel.send(b"", messages.encode(message), urgent=True, tag=tag)

    def _note_delivery(self, size: int, sent_at: float) -> None:
        self.delivery = Delivery(size, time.monotonic() - sent_at, self.channel.outbox.round_trip)

    def _accept(self, head: bytes, size: int) -> Slot | None:
        if size > (self._largest_offer if head else MAX_MESSAGE):
            self._drop(ProtocolError("the peer sent a message that is too long."))
            return None
        if head:
            self.arriving.add(head)
        buffer = new_buffer(size)
        return Slot(buffer, functools.partial(self._deliver, head, buffer))

    def _deliver(self, head: bytes, buffer: memoryview) -> None:
        try:
            message = messages.decode(head or buffer)
            if isinstance(message, Offer) != bool(head):
                raise ProtocolError("the peer sent a message in the wrong form.")
            if isinstance(message, Offer):
                message = dataclasses.replace(message, payload=bytes(buffer))
            self._receive(self, message)
        except ProtocolError as error:
            self._drop(error)
        finally:
            self.arriving.discard(head)

    def _drop(self, error: ProtocolError) -> None:
        logger.warning("averaging: a connection to %s is closed: %s", self.member.label, error)
        self.is_broken = True


class Mesh:
    """Use it in the trio thread."""

    def __init__(
        self, core: Core, group: Group, largest_offer: int, receive: Receive, on_reset: Callable[[bytes], object]
    ) -> None:
        """`on_reset` is told of each member whose channel begins or ends. What it was sent before may be lost."""
        self._core, self._group, self._on_reset = core, group, on_reset
        self._new_link = functools.partial(Link, core, largest_offer=largest_offer, receive=receive)
        self.members: dict[bytes, Member] = {}
        """The others, until they are lost."""
        self.links: dict[bytes, Link] = {}

    def review(self) -> None:
        group = self._group
        me, *present = group.present
        self.members |= {member.id: member for member in present}
        for id_, member in list(self.members.items()):
            link = self.links.get(id_)
            if group.is_lost(id_) and not (link and link.is_heard):
                del self.members[id_]
            if link and (link.is_broken or id_ not in self.members):
                self._end(link)
            elif link is None and id_ < me.id and id_ in self.members:
                self._begin(member)
        for link in self.links.values():
            link.channel.crowd = len(self.links)

    async def serve(self, public_key: bytes, lane: Lane) -> None:
        if not isinstance(attach := await lane.run(lane.receive), Attach):
            raise ProtocolError(f"the peer sent {type(attach).__name__} out of turn.")
        self.review()
        callers = [each for each in self.members.values() if each.public_key == public_key]
        member = max(callers, key=lambda each: each.arrival, default=None)
        link = self.links.get(member.id) if member else None
        if link is None or link.origin != attach.origin:
            if member is None or attach.peer or member.id < self._group.me.id:
                return await turn_away(lane, NO_STATE, "it has no such channel now.")
            if link is not None:
                self._end(link)
            link = self._begin(member)
            link.origin = attach.origin
        await link.channel.serve(lane, attach)

    def close(self) -> None:
        for link in list(self.links.values()):
            self._end(link)

    def _begin(self, member: Member) -> Link:
        self.links[member.id] = link = self._new_link(member=member)
        self._on_reset(member.id)
        self._core.network.spawn(functools.partial(self._keep, link))
        return link

    def _end(self, link: Link) -> None:
        link.life.cancel()
        if self.links.get(link.member.id) is link:
            del self.links[link.member.id]
            self._on_reset(link.member.id)

    async def _keep(self, link: Link) -> None:
        try:
            with link.life:
                with contextlib.suppress(SyncError), ungrouped():
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(link.channel.run)
                        if link.member.id < self._group.me.id:
                            with contextlib.closing(self._group.dialer(link.member.id)) as dialer:
                                await LanePool(dialer, link.channel).run(lambda: True)
                await trio.sleep(_REDIAL_S)
        finally:
            self._end(link)
