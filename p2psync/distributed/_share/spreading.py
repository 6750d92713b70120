"""Keeping up with the other machines' copies of a shared folder, in the background."""

from __future__ import annotations

import functools
import secrets

import trio

from p2psync._errors import Blame, NoStateError, SyncError, UnreachableError
from p2psync._group import Member
from p2psync._tasks import race
from p2psync._threads import Stop
from p2psync.distributed._share import messages, talk
from p2psync.distributed._share.formation import Formation
from p2psync.distributed._share.index import WRITER_BYTES, Index, Version, covers
from p2psync.distributed._share.messages import BATCH, Status, Watch
from p2psync.distributed._share.state import Other, State
from p2psync.distributed._share.transfer import Transfers

_RETRY_S, _TRIES = 0.3, 10


class Spreading:
    """A machine *merges* the index of one with the same history. It *adopts* the job's, in place of another history."""

    def __init__(self, state: State, transfers: Transfers, watch: Watch) -> None:
        self._state, self._transfers, self._watch = state, transfers, watch
        self._patience = 2 * transfers.stall_timeout
        self.formation: Formation | None = None
        """While a generation begins."""
        self.is_following = False
        """While it waits for a place."""

    async def run(self) -> None:
        state, group, scopes = self._state, self._state.group, dict[bytes, trio.CancelScope]()

        async def keep_up(member: Member, other: Other, scope: trio.CancelScope) -> None:
            with scope:
                await race(functools.partial(self._hear, member, other), functools.partial(self._pull, member, other))

        async with trio.open_nursery() as nursery:
            while True:
                present = {member.id: member for member in group.present[1:]}
                for id_ in present.keys() - scopes.keys():
                    state.others[id_], scopes[id_] = Other(), trio.CancelScope()
                    nursery.start_soon(keep_up, present[id_], state.others[id_], scopes[id_])
                for id_ in filter(group.is_lost, scopes.keys() - present.keys()):
                    scopes.pop(id_).cancel()
                    del state.others[id_]
                    self._transfers.forget(id_)
                    state.note_problems()
                state.note_change()
                await group.changed()

    async def _hear(self, member: Member, other: Other) -> None:
        def note(status: Status, index: Index) -> None:
            other.status, other.index = status, index
            if other.going and all(map(index.has_seen, other.going)):
                other.going = ()
                self._transfers.note_served(member.id)
            if covers(self._state.index.seen, index.seen):
                self._note_success(other)
            self._state.note_change()

        while True:
            try:
                async with talk.watching(self._state.group, member.id, self._watch) as other.watcher:
                    await other.watcher.run(note)
            except NoStateError as error:
                other.mismatch = "" if other.status else str(error)
            except SyncError as error:
                self._note_failure(member, other, error)
            await trio.sleep(_RETRY_S)

    def _note_failure(self, member: Member, other: Other, error: SyncError) -> None:
        """A machine that has died is the group's to notice. This is for one that is there and gives nothing."""
        now = trio.current_time()
        other.failures, other.failing_since = other.failures + 1, other.failing_since if other.failures else now
        if member.id not in {it.id for it in self._state.group.present}:
            other.failures = 0
        elif error.blame is Blame.LOCAL and not (error.transient or isinstance(error, UnreachableError)):
            other.problem = str(error)
        elif other.failures >= _TRIES and now - other.failing_since > self._patience:
            other.problem = f"the files of {member.label} do not come: {error}"
        self._state.note_problems()

    def _note_success(self, other: Other) -> None:
        other.failures, other.problem = 0, ""
        self._state.note_problems()

    @property
    def line_at_work(self) -> bytes | None:
        working = (member for member in self._state.group.present if member.has_begun)
        eldest = max(working, key=lambda member: (member.standing, member.generation), default=None)
        return eldest.generation if eldest else None

    def _is_to_merge(self, status: Status) -> bool:
        """Before the first generation no folder has a history, and its keeper merges them all."""
        generation, formation = self._state.generation, self.formation
        if status.line != self._state.status.line:
            return False
        is_keeper = generation and formation and formation.keeper == generation.place
        return bool(status.line or (generation and is_keeper and status.starts == generation.id))

    def _is_to_adopt(self, member: Member, status: Status) -> bool:
        if status.line == self._state.status.line:
            return False
        if (generation := self._state.generation) is not None and self.formation is not None:
            return member.id == generation.members[self.formation.keeper].id and status.line == generation.id
        return self.is_following and status.line == self.line_at_work

    async def _pull(self, member: Member, other: Other) -> None:
        state = self._state
        while True:
            status = other.status
            is_news = status is not None and (status is not other.taken or status.line != state.status.line)
            if not (status and is_news and (self._is_to_merge(status) or self._is_to_adopt(member, status))):
                await state.changed()
                continue
            try:
                await self._take(member, other, status, other.index)
            except SyncError as error:
                self._note_failure(member, other, error)
                await trio.sleep(_RETRY_S)
            else:
                self._note_success(other)

    async def _take(self, member: Member, other: Other, status: Status, index: Index) -> None:
        """Fetch what that index has, and then put all of it in place at once."""
        state, replica = self._state, self._state.replica
        while not (self._is_to_merge(status) and covers(state.index.seen, index.seen)):
            async with state.disk:
                adopts = self._is_to_adopt(member, status)
                if not (adopts or self._is_to_merge(status)):
                    return
                goal = index if adopts else await state.on_disk(lambda _: replica.index.merged(index))
                other.coming = [it for id_, it in goal.versions.items() if id_ not in state.index.versions]
                if not (lacking := await state.on_disk(functools.partial(replica.lacks, goal))):
                    await self._put_in_place(goal, status if adopts else None)
                    other.coming, other.taken = (), status
                    return await state.review()
            await self._fetch(member, other, lacking)
        other.coming, other.taken = (), status
        state.note_change()

    async def _fetch(self, member: Member, other: Other, lacking: list[Version]) -> None:
        """What is on its way from another machine does not come from this one too."""
        state = self._state
        on_the_way = {digest for it in state.others.values() for digest in it.fetching}
        if not (wanted := list({it.path: it for it in lacking if it.digest not in on_the_way}.values())):
            while any(lacking[0].digest in it.fetching for it in state.others.values()):
                await state.changed()
            return
        other.fetching = {version.digest for version in wanted}
        try:
            for start in range(0, len(wanted), BATCH):
                assert other.watcher is not None  # it has brought the index
                offered = await other.watcher.ask(batch := wanted[start:][:BATCH])
                files = await self._transfers.fetch(state.group, member.id, offered, batch, state.index.view)
                async with state.disk:
                    await state.on_disk(functools.partial(state.replica.keep_all, files))
                self._note_success(other)
        finally:
            other.fetching = set()
            state.note_change()

    async def _put_in_place(self, index: Index, adopted: Status | None) -> None:
        """In an adoption, what this machine alone has had is set aside, and so are the remains of a save."""
        state, replica = self._state, self._state.replica
        if adopted is None:
            return await state.on_disk(lambda _: replica.take(index))
        remains = set(map(messages.decode_id, adopted.remains))

        def adopt(_: Stop) -> None:
            if not covers(index.seen, replica.index.seen):  # its numbers must not be given twice
                replica.writer = secrets.token_bytes(WRITER_BYTES)
            replica.take(index, lambda version: version.id in remains or not index.has_seen(version))

        try:
            await state.on_disk(adopt)
        finally:
            if replica.index is index:
                state.enter(adopted.line, adopted.number, adopted.ranks, adopted.remains)
