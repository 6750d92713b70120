"""A launcher's shared folders, as its companion."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NoReturn

import trio

from p2psync import Node
from p2psync._checkpoints import names
from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import FINAL, Call
from p2psync._collectives.job.roster import Note
from p2psync._errors import Blame, ProtocolError, SyncError, ungrouped
from p2psync._group import Group
from p2psync._net.lane import Lane
from p2psync._node import api
from p2psync._tasks import race
from p2psync._text import printable
from p2psync.distributed._launcher.companion import Companion
from p2psync.distributed._share.entry import Entry
from p2psync.distributed._share.folder import SharedFolder
from p2psync.distributed._share.messages import BATCH, SERVICE, Refused, Want, Watch, decode_version
from p2psync.distributed._share.places import Places
from p2psync.distributed._share.replica import Replica
from p2psync.distributed._share.state import State
from p2psync.distributed._share.steps import Steps
from p2psync.distributed._share.talk import Talk
from p2psync.distributed._share.transfer import Transfers

# After a failure, another machine's ranks may take this long to end.
_ENDING_S = 40.0


def problem_with(paths: Sequence[str]) -> str | None:
    roots = [Path(path).resolve() for path in paths]
    for path, root in zip(paths, roots, strict=True):
        if not path or not root.name or (os.path.exists(root) and not root.is_dir()):
            return f"--share needs a folder other than /, and '{printable(path)}' is not one."
    for one, other in itertools.permutations(roots, 2):
        if one.is_relative_to(other):
            return f"--share {printable(other)} has {printable(one)} in it already. Give only the first."
    return None


class Share(Companion):
    """Close it after its node."""

    def __init__(self, node: Node, paths: Sequence[str], say: Callable[[str], object]) -> None:
        """With no `paths`, it shares those that the job does."""
        self._node, self._say = node, say
        self._folders: list[SharedFolder] = []
        self._entry = Entry([], ())
        self._group: Group
        self._is_open, self._has_warned = trio.Event(), False
        self._stack = contextlib.ExitStack()
        self.close = self._stack.close
        self._open(paths)

    def _open(self, paths: Sequence[str]) -> None:
        if problem := problem_with(paths):
            raise SyncError(problem, blame=Blame.LOCAL)
        with contextlib.ExitStack() as stack:
            folders = []
            for number, path in enumerate(paths):
                try:
                    state = State(Replica(Places(Path(path).resolve()), self._say))
                except OSError as error:
                    problem = (
                        f"cannot share {printable(path)}: {error.strerror}. Give --share a folder that can be written."
                    )
                    raise SyncError(problem, blame=Blame.LOCAL) from None
                transfers, watch = Transfers(self._node, number, state.replica.vault), Watch(number, len(paths))
                folders.append(SharedFolder(state, transfers, watch, self._steps_after, self._is_resumed))
                stack.callback(folders[-1].close)
            self._folders = folders
            self._stack.push(stack.pop_all())

    def _join_in(self, paths: Sequence[str]) -> None:
        if paths and not self._folders:
            self._open(paths)
            self._say(f"Sharing {names.listed(paths)}, as the job does.")
        for folder in self._folders:
            folder.state.group = self._group
            self._is_open.set()

    def _steps_after(self, first: int) -> Steps:
        return self._entry.reductions.after(first)

    def _is_resumed(self) -> bool:
        return any(folder.is_resumed() for folder in self._folders)

    async def _each(self, work: Callable[[SharedFolder], Awaitable[object]]) -> None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for folder in self._folders:
                    nursery.start_soon(work, folder)

    @property
    def is_moving(self) -> bool:
        states = [folder.state for folder in self._folders]
        return self._entry.held_ranks > 0 or any(state.is_moving or state.disk.locked() for state in states)

    @property
    def traffic(self) -> tuple[int, int]:
        return sum(it.transfers.sent for it in self._folders), sum(it.transfers.received for it in self._folders)

    async def run(self, group: Group) -> None:
        self._group = group
        with group.serving(SERVICE, self._serve):
            self._join_in(())
            await self._is_open.wait()
            await self._each(SharedFolder.run)

    async def _serve(self, key: bytes, lane: Lane) -> None:
        talk = Talk(lane)
        await race(self._is_open.wait, talk.pulse)
        count = len(self._folders)
        match question := await talk.receive():
            case Watch(_, folders) if folders != count:
                await talk.send(Refused(f"it shares {count} folder{'s' * (count != 1)}"))
            case Watch(number) if 0 <= number < count:
                state = (folder := self._folders[number]).state
                tell = functools.partial(talk.tell, lambda: (state.status, state.index), state.changed)
                await race(tell, functools.partial(self._give, key, talk, folder))
            case _:
                raise ProtocolError(f"the peer sent {type(question).__name__} out of turn.")

    async def _give(self, key: bytes, talk: Talk, folder: SharedFolder) -> None:
        while isinstance(want := await talk.receive(), Want) and len(want.versions) <= BATCH:
            others = folder.state.others
            if member := next((it.id for it in self._group.present if it.public_key == key and it.id in others), None):
                others[member].going = versions = list(map(decode_version, want.versions))
                await talk.send(await folder.transfers.offer(member, versions))
            else:
                await talk.send(Refused("it has not heard of this machine yet."))
        raise ProtocolError(f"the peer sent {type(want).__name__} out of turn.")

    def _folders_of_the_job(self, group: Group) -> tuple[str, ...]:
        """A machine that only waits for a place may have other paths."""
        eldest = max(group.present, key=lambda member: member.standing)
        return Note.of(eldest).shared if eldest.standing else ()

    async def watch(self, group: Group) -> NoReturn:
        """A newcomer with other options must go before it has a place, or the whole job would fail with it."""
        while not group.me.standing:
            if self._folders and (theirs := self._folders_of_the_job(group)) and len(theirs) != len(self._folders):
                raise SyncError(
                    f"the job shares {names.listed(theirs)}. Give one --share for each of its folders, or none.",
                    blame=Blame.LOCAL,
                )
            await group.changed()
        await trio.sleep_forever()

    async def prepare(self) -> None:
        self._join_in(self._folders_of_the_job(self._group))
        await self._each(SharedFolder.follow)

    async def start(self, job: Job) -> None:
        roster = job.roster
        self._join_in(roster.note.shared)
        if not (self._folders or self._has_warned) and len(roster.ranks) > 1:
            self._has_warned = True
            self._say(
                "The machines' disks are separate: what a rank writes stays on its own machine. To give them a folder "
                "in common, such as that of the checkpoints, add --share FOLDER."
            )
        self._entry = Entry(self._folders, roster.ranks_of(roster.place))
        for folder in self._folders:
            folder.on_refusal = functools.partial(job.fail, cause=FINAL)
        await self._each(lambda folder: folder.start(roster.generation, sum(roster.ranks)))
        for folder in self._folders:
            folder.transfers.sent = folder.transfers.received = 0

    async def barrier(self, job: Job) -> None:
        await self._each(SharedFolder.flush)

    def passes(self, call: Call) -> bool:
        return not self._folders or self._entry.passes(call)

    async def detain(self, job: Job, call: Call) -> None:
        await self._entry.detain(job, call)

    async def checkpoint(self, job: Job) -> None:
        if self._folders:
            await self._entry.next_checkpoint(
                lambda: self._say("A machine waits. It enters after the next checkpoint.")
            )

    async def finish(self, job: Job) -> None:
        await self._each(SharedFolder.finish)

    async def recover(self) -> None:
        async def recover(folder: SharedFolder) -> None:
            try:
                await folder.recover(_ENDING_S + api.of(self._node).settings.stall_timeout)
            except SyncError as error:
                self._say(f"warning: what the ranks wrote last has not spread: {error}")

        await self._each(recover)
