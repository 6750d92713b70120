"""One shared folder on one machine, through the turns of a job."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection

import trio

from p2psync._checkpoints import names
from p2psync._errors import SyncError, UnreachableError
from p2psync._group import Generation, Member
from p2psync._tasks import race
from p2psync._text import printable
from p2psync._threads import Stop
from p2psync.distributed._share import messages
from p2psync.distributed._share.formation import Formation, form
from p2psync.distributed._share.guard import Guard, worth_guarding
from p2psync.distributed._share.index import Version, covers, parents
from p2psync.distributed._share.ledger import late_parts
from p2psync.distributed._share.messages import Status, Watch
from p2psync.distributed._share.replica import Changes
from p2psync.distributed._share.spreading import Spreading
from p2psync.distributed._share.state import State
from p2psync.distributed._share.steps import Steps
from p2psync.distributed._share.transfer import Transfers

# The folder is scanned this often, or so that scanning takes no more than this share of one core.
_SOONEST_LOOK_S, _LATEST_LOOK_S, _LOOKING_SHARE = 0.5, 10.0, 0.002
_HASTE = 10
# Another machine's word that one of its ranks has resumed is waited for this long.
_WORD_S = 3.0


class NotResumed(SyncError):
    """No restart would cure it."""


class SharedFolder:
    """Use it in the trio thread. `run` must be running."""

    def __init__(
        self,
        state: State,
        transfers: Transfers,
        watch: Watch,
        steps_after: Callable[[int], Steps],
        is_resumed: Callable[[], bool],
    ) -> None:
        """`is_resumed` speaks of all shared folders."""
        self.state, self.transfers, self._replica = state, transfers, state.replica
        self._spreading = Spreading(state, transfers, watch)
        self._steps_after, self._is_resumed = steps_after, is_resumed
        self.on_refusal: Callable[[NotResumed], object] = lambda _: None
        self._guard: Guard | None = None
        self._is_sound, self._scan_s = False, 0.0

    async def run(self) -> None:
        await race(self._spreading.run, self._keep_looking)

    # What the ranks do

    async def _keep_looking(self) -> None:
        state = self.state
        while True:
            await self._rest()
            try:
                if state.has_ranks:
                    await self.look()
                else:
                    async with state.disk:
                        await state.review()
                state.problem = ""
            except SyncError as error:
                state.problem = "" if isinstance(error, NotResumed) else str(error)
            state.note_problems()

    async def _rest(self) -> None:
        """Less while a save waits for each machine's word that it is over."""
        rest = min(max(_SOONEST_LOOK_S, self._scan_s / _LOOKING_SHARE), _LATEST_LOOK_S)
        with trio.move_on_after(rest):
            await trio.sleep(rest / _HASTE)
            while not (self.state.unsettled and self.state.has_ranks):
                await self.state.changed()

    async def look(self, *, deletes: bool = False, even_open: bool = False) -> None:
        """Take in what has been done to the folder. Unless it `deletes`, the last whole checkpoint stays."""
        state = self.state

        def scan(_: Stop) -> Changes:
            began, changes = time.thread_time(), self._replica.changes()
            self._scan_s = time.thread_time() - began
            return changes

        async with state.disk:
            step, changes = self._steps().now, await state.on_disk(scan)
            await self._heed_guard(changes)
            if changes.deleted and not deletes:
                changes.deleted.difference_update(state.ledger.held_back(changes.deleted))
            if changes.written or changes.deleted or self._replica.is_behind:
                commit = functools.partial(self._replica.commit, changes, self._steps(), even_open=even_open)
                await state.on_disk(commit)
            is_saving = bool(changes.written) and self._replica.is_saving
            is_told = state.unsettled and not is_saving  # between checkpoints there is nothing to say
            state.tell(is_saving=is_saving, step=max(step, state.status.step) if is_told else state.status.step)
            await state.review()

    def _steps(self) -> Steps:
        return self._steps_after(self.state.ledger.first_step) if self.state.has_ranks else Steps()

    async def flush(self) -> None:
        """Returns once every member has what was closed here."""
        await self.look(deletes=True)
        state, writer = self.state, self._replica.writer
        own = {writer: state.index.seen.get(writer, 0)}
        await state.wait(lambda: all(covers(state.heard(member).seen, own) for member in state.fellows))

    # A restart that does not resume

    def is_resumed(self) -> bool:
        """Whether a rank of any machine has read one of this folder's checkpoints since it started."""
        state = self.state
        if self._guard and not state.status.has_resumed and self._guard.has_been_read():
            state.tell(has_resumed=True)
        return any(status.has_resumed for status in (state.status, *state.in_line))

    def _is_guarding(self) -> bool:
        if self._guard is not None and self._is_resumed():
            self._end_guard()
        return self._guard is not None

    def _end_guard(self) -> None:
        if self._guard is not None:
            self._guard.close()
            self._guard = None

    async def _heed_guard(self, changes: Changes) -> None:
        guard = self._guard if self._is_guarding() else None
        if guard and (touched := guard.touched([*changes.written, *changes.deleted])):
            with trio.move_on_after(_WORD_S):
                while self._is_guarding():
                    await self.state.changed()
                return
            refusal = NotResumed(
                f"the script has begun again from nothing: it went to overwrite or delete {names.listed(touched[:3])} "
                f"in {printable(self._replica.root)}, and has read no checkpoint that the job had saved. They are all "
                "kept. Make the script resume from the last one, and start the job again."
            )
            self.on_refusal(refusal)
            raise refusal

    # Beginning

    async def follow(self) -> None:
        """Take the folder of a job that is at work, and keep up with it from then on."""
        state, spreading = self.state, self._spreading
        state.generation = None
        await self.look(even_open=True)
        spreading.is_following = True
        state.tell(ended=())
        while not any(it.taken.line == state.status.line == spreading.line_at_work for it in state.others.values()):
            state.check([member for member in state.group.present[1:] if member.has_begun])
            await state.changed()

    async def start(self, generation: Generation, ranks: int) -> None:
        """Returns once every member has the same folder, with no part of a checkpoint in it."""
        state, spreading = self.state, self._spreading
        spreading.is_following, state.generation = False, generation
        await self.look(even_open=True)
        await self._claim(generation)
        await state.wait(lambda: all(state.heard(member).starts == generation.id for member in state.fellows))
        claims = [state.status if it.id == state.group.me.id else state.heard(it) for it in generation.members]
        spreading.formation = formation = form(claims)
        state.note_change()
        try:
            if formation.keeper == generation.place:
                await self._gather(generation, formation, [claims[place] for place in formation.heirs], ranks)
            await state.wait(
                lambda: all(it.line == generation.id for it in (state.status, *map(state.heard, state.fellows)))
            )
        finally:
            spreading.formation = None
        async with state.disk:
            await state.on_disk(self._let_ranks_in)
        state.has_ranks, self._is_sound = True, False

    async def _claim(self, generation: Generation) -> None:
        state, vault = self.state, self._replica.vault
        async with state.disk:
            kept = await state.on_disk(lambda _: [it for it in state.whole if all(map(vault.get, it.core.values()))])
        state.tell(
            starts=generation.id,
            ended=(),
            is_awaiting=False,
            standing=state.group.me.standing,
            had_line=state.status.line,
            had_number=state.status.number,
            had_whole=max((it.save.finished for it in kept), default=0),
            had_bytes=sum(it.size for it in state.index.versions.values()),
            unfinished_since=self._replica.places.unfinished_since,
        )

    async def _gather(self, generation: Generation, formation: Formation, heirs: list[Status], ranks: int) -> None:
        state = self.state
        await state.wait(lambda: all(covers(state.index.seen, claim.seen) for claim in heirs))
        async with state.disk:
            await state.review()
            remains, is_done = list[Version](), False
            before = self._replica.index
            try:
                if formation.unfinished_since or not formation.is_first:
                    remains = await state.on_disk(lambda _: self._go_back(formation.unfinished_since))
                is_done = True
            finally:  # the others must not merge what has been taken back, as they might have more of it
                if is_done or self._replica.index is not before:
                    ids = tuple(messages.encode_id(version.id) for version in remains)
                    state.enter(generation.id, generation.number, ranks, ids)

    def _go_back(self, since: int = 0) -> list[Version]:
        """Blocks. Returns the remains."""
        replica, ledger = self._replica, self.state.ledger
        ledger.review(replica.index.view, self.state.status.passed, time.monotonic(), is_writing=True)
        remains, restored = ledger.rollback(lambda version: bool(replica.vault.get(version)), since)
        if remains or restored:
            index = replica.index.changed(replica.writer, list(remains.values()), restored.values())
            replica.take(index, set(remains.values()).__contains__)
        return list(remains.values())

    def _let_ranks_in(self, _: Stop) -> None:
        self._replica.places.note_start()
        self._end_guard()
        if newest := max(self.state.whole, key=lambda it: it.save.finished, default=None):
            self._replica.say(f"The last whole checkpoint is {self.state.show(newest)}.")
        if files := worth_guarding(self.state.whole):
            self._guard = Guard(self._replica.root, files)

    # Ending

    async def finish(self) -> None:
        """Every rank has exited with 0. Returns once this machine has it all, and no other needs it."""
        state, is_lost = self.state, self.state.group.is_lost
        await self.look(deletes=True, even_open=True)
        state.has_ranks = False
        self._end_guard()
        while late := self._part(state.fellows):
            state.check(late)
            for member in late:
                if is_lost(member.id) and member.id not in state.status.ended:
                    raise UnreachableError(f"{member.label} has gone before its last files had spread.")
            if all(is_lost(member.id) for member in late):
                break
            await state.changed()
        async with state.disk:
            await state.on_disk(self._drop_late_parts)
        self._is_sound = True

    def _drop_late_parts(self, _: Stop) -> None:
        replica = self._replica
        if late := late_parts(replica.index.view):
            replica.take(replica.index.changed(replica.writer, late, []))

    def _part(self, members: Collection[Member]) -> list[Member]:
        """Say whose last writes this machine has. Returns those that have more to give, or more to take."""
        state, me = self.state, self.state.group.me.id
        taken = {id_: it.taken for id_, it in state.others.items() if it.taken.line == state.status.line}
        ended = {me, *state.status.ended, *(id_ for id_, status in taken.items() if id_ in status.ended)}
        if ended != set(state.status.ended):
            state.tell(ended=tuple(sorted(ended)))
        wanted = {me, *(member.id for member in members)}
        return [it for it in members if it.id not in ended or not wanted <= set(state.heard(it).ended)]

    async def recover(self, patience: float) -> None:
        """The ranks have ended early. Pass on what they wrote, for as long as that advances, to whoever is there."""
        state = self.state
        if state.has_ranks:
            try:
                async with state.disk:
                    self._is_guarding()
                    await state.on_disk(self._undo_early_changes)
                await self.look()
            finally:
                state.has_ranks = False
        deadline = trio.current_time() + patience
        while state.generation and state.generation.id == state.status.line and not state.status.problem:
            present = {member.id for member in state.group.present}
            staying = [
                member
                for member in state.fellows
                if member.id in present and (it := state.heard(member)).starts == it.line == state.status.line
                if not it.problem
            ]
            if any(state.heard(member).seen != state.index.seen for member in staying):
                deadline = trio.current_time() + patience
            if not self._part(staying) or trio.current_time() > deadline:
                return
            await state.changed()

    def _undo_early_changes(self, _: Stop) -> None:
        """Deletions that were held back never happen. Nor does what a script did that had not resumed."""
        changes = self._replica.changes()
        touched = set() if self._guard is None else self._guard.files.keys() & {*changes.written, *changes.deleted}
        self._end_guard()
        self._replica.set_aside(touched)
        folders = {parent for path in touched for parent in parents(path)} & changes.deleted
        self._replica.forget(self.state.ledger.held_back(changes.deleted) | folders)
        self._replica.check_out()

    def close(self) -> None:
        """Blocks, and is for after `run`. A folder that a failure has left goes back to its last whole checkpoint."""
        try:
            if self.state.has_ranks:
                self._undo_early_changes(Stop())
                self._replica.commit(self._replica.changes(), self._steps(), Stop())
            if self.state.status.line and not self._is_sound:
                self._go_back()
                self._is_sound = True
        except OSError as error:
            self._replica.say(f"warning: {printable(self._replica.root)} may have part of a checkpoint: {error}")
        finally:
            self._end_guard()
            self._replica.places.close(is_sound=self._is_sound)
