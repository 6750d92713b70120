"""A member's side in its node's loop: it keeps in touch with the group, and has a worker do the member's jobs."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Sequence

import trio

from p2psync._backoff import Backoff
from p2psync._errors import Blame, SyncError, UnreachableError
from p2psync._group import MAX_MEMBERS, Group, Size, Way
from p2psync._node import api
from p2psync._tasks import Nap, until
from p2psync._threads import Stopped, stoppable
from p2psync._training.averaging.member import Member
from p2psync._training.averaging.mesh import Link, Mesh
from p2psync._training.averaging.messages import SERVICE, TRAINING, Batches, Message

logger = logging.getLogger("p2psync")

_TICK_S = 0.1


class Presence:
    """Use it in the trio thread, but for `awaited`."""

    def __init__(self, core: api.Core, member: Member) -> None:
        self._core, self._member, self._has_company = core, member, False
        self._left, self._nap, self._reviewed = trio.Event(), Nap(), trio.lowlevel.ParkingLot()

    async def enter(self, ways: Sequence[Way] | None) -> None:
        """With no ways, it founds a group."""
        core, member = self._core, self._member
        try:
            self._group = group = Group(
                *(core.network, core.server, core.settings, core.admit_tunnel, logger.debug),
                ways=ways,
                size=Size(1, MAX_MEMBERS),
                is_lasting=True,
            )
        except ValueError:
            raise ValueError(
                "this node is in a group already. Give each TrainingSync that averages a node of its own"
            ) from None
        self._key = core.grant(member.name)
        member.begin(group.me.id, self._key, self._nap.ender(), is_founder=ways is None)
        method = member.shared.method
        largest = max(method.largest_message, method.last_message_size)
        self._mesh = Mesh(core, group, largest, self._receive, member.forget)
        self._services = contextlib.ExitStack()
        self._services.enter_context(group.serving(SERVICE, self._mesh.serve))
        core.close_hooks.add(self.leave)
        core.network.spawn(group.run)
        try:
            with trio.move_on_after(2 * core.settings.stall_timeout) as scope:
                await group.attend()
            if scope.cancelled_caught:
                raise UnreachableError("the peer has left its group. Get the ticket of a member that still trains.")
        except BaseException:
            await self.leave()
            raise
        core.serve_live(member.name, member.shared)
        self._review()
        core.network.spawn(functools.partial(until, self._left, self._keep_reviewing, self._keep_working))

    async def leave(self) -> None:
        if not self._left.is_set():
            self._left.set()
            self._core.close_hooks.discard(self.leave)
            self._core.catalog.unpublish(self._member.name)
            self._core.revoke(self._key)
            with self._services, trio.CancelScope(shield=True):
                await self._group.leave()
                self._mesh.close()

    def awaited(self) -> list[str]:
        """The names of the members that are still training."""
        return [member.label for id_ in self._member.awaited() if (member := self._mesh.members.get(id_))]

    def _receive(self, link: Link, message: Message) -> None:
        """On a lane's thread."""
        if isinstance(message, Batches):
            self._member.witness.compare(link.member.id, link.member.label, message.hashes)
        else:
            self._member.receive(link.member.id, message)

    async def _keep_reviewing(self) -> None:
        while True:
            await self._nap.take(_TICK_S)
            self._review()

    def _review(self) -> None:
        mesh, member = self._mesh, self._member
        mesh.review()
        heard = {id_: link for id_, link in mesh.links.items() if link.is_heard}
        for to, message, replaces in member.review(set(mesh.members), heard):
            if link := mesh.links.get(to):
                link.send(message, replaces)
        for link in heard.values():
            if link.batches is not (hashes := member.witness.hashes):
                link.batches = hashes
                link.send(Batches(hashes))
        self._has_company |= bool(member.rounds.peers)
        if self._has_company and not mesh.members and member.rounds.status.stage <= TRAINING:
            self._has_company = False
            logger.warning("averaging: this member is alone now. It trains on, and takes back any member that returns.")
        self._reviewed.unpark_all()

    async def _keep_working(self) -> None:
        backoff, failed = Backoff(_TICK_S, self._core.settings.stall_timeout), b""
        try:
            while True:
                sources, is_final, job = self._member.next_work()
                if sources:
                    source = sources[(sources.index(failed) + 1) % len(sources) if failed in sources else 0]
                    if not await self._fetch_from(source, is_final=is_final):
                        failed = source
                        await trio.sleep(backoff.next())
                elif job is not None:
                    await stoppable(job)
                else:
                    await self._reviewed.park()
                    continue
                self._review()
        except Exception as error:  # such as a device out of memory. The training thread raises it
            self._member.fault = error
            await self.leave()

    async def _fetch_from(self, source: bytes, *, is_final: bool) -> bool:
        rounds = self._member.rounds
        if (status := rounds.peers.get(source)) is None:
            return False
        if rounds.why_lacking and not is_final:
            logger.warning("averaging: %s. It fetches their state, and trains on meanwhile.", rounds.why_lacking)
            rounds.why_lacking = ""
        try:
            with contextlib.closing(self._group.dialer(source, status.key)) as dialer:
                await stoppable(functools.partial(self._member.fetch, source, dialer, is_final))
        except (SyncError, Stopped) as error:
            if isinstance(error, SyncError) and error.blame is Blame.LOCAL and not error.transient:
                raise
            logger.info("averaging: could not fetch the shared state, and will try again: %s", error)
            return False
        return True
