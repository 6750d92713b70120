"""Running this machine's ranks in one generation of the job after another, until it is over."""

from __future__ import annotations

import dataclasses
import functools
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import torch
import trio

from p2psync._collectives.job import tracebacks
from p2psync._collectives.job.account import Account
from p2psync._collectives.job.ending import cause_of
from p2psync._collectives.job.job import Job
from p2psync._collectives.job.matching import name_ranks
from p2psync._collectives.job.membership import Membership
from p2psync._collectives.job.messages import CHANGE, FINAL, LOSS, Call, Notice
from p2psync._collectives.job.roster import Terms
from p2psync._errors import SyncError
from p2psync._group import Group, Verdict, WorkEnded
from p2psync._group.member import names
from p2psync._node import api
from p2psync._tasks import race, until
from p2psync.distributed._client import make_membership
from p2psync.distributed._launcher.companion import Companion
from p2psync.distributed._launcher.ranks import WARNINGS, Ranks
from p2psync.distributed._launcher.server import Hooks

# How often the calls are looked at, to tell where the time goes. It shares no period with the job's ticks.
_LOOK_S = 0.037

Watch = Callable[[Group], Awaitable[NoReturn]]
"""Runs whenever the launcher waits for a generation. What it raises ends the launcher."""


def launch(
    core: api.Core,
    terms: Terms,
    command: Sequence[str],
    say: Callable[[str], object],
    show: Callable[[str, bool], object],
    companion: Companion,
    watch: Watch | None = None,
) -> int:
    """Returns the exit status: 0, or that of the rank that failed first, on whichever machine.

    `show` is given a ticket whenever a new one is of use, and whether it is the job's first.
    """
    torch.set_num_threads(1)  # the cores are the ranks'
    for number in WARNINGS:  # they are for the ranks, and must not end a launcher that has none running
        signal.signal(number, lambda *_: None)
    launcher = _Launcher(core, command, say, show, companion)
    try:
        core.run(functools.partial(launcher.open, terms))
        while (status := launcher.attempt(watch)) is None:
            pass
        return status
    except WorkEnded as ended:
        say(f"error: {ended}{' It has succeeded.' * (ended.outcome == bytes(1))}")
        return max(ended.outcome[:1] + b"\1")
    finally:
        core.run(launcher.close)


async def _sum_up(job: Job, account: Account) -> str:
    account.look(trio.current_time(), *job.look())
    return account.total()


class _Launcher:
    """Its async methods are for the trio thread, and the others for the main thread."""

    def __init__(
        self,
        core: api.Core,
        command: Sequence[str],
        say: Callable[[str], object],
        show: Callable[[str, bool], object],
        companion: Companion,
    ) -> None:
        self._core, self._command, self._say, self._show, self._companion = core, command, say, show, companion
        self._membership: Membership
        self._closed: trio.Event | None = None
        self._outcome: bytes | None = None  # the job's exit status, once it is over for every machine
        self._shown: set[bytes] = set()

    async def open(self, terms: Terms) -> None:
        self._membership = make_membership(self._core, terms, self._say)
        self._closed, group = trio.Event(), self._membership.group
        self._core.network.spawn(functools.partial(until, self._closed, functools.partial(self._companion.run, group)))
        if terms.ways is None and group.me.most > 1:
            self._shown = {group.me.id}
            self._show(group.ticket(), True)

    async def close(self) -> None:
        if self._closed is not None:
            job = self._membership.job
            if job and not job.operations.has_finished(job.roster.place):  # a goodbye would say that they have
                label = job.roster.label(job.roster.place)
                job.fail(SyncError(f"the launcher of {label} has stopped before its ranks had finished."), cause=LOSS)
            try:
                await self._membership.close(self._outcome)
            finally:
                self._closed.set()

    def attempt(self, watch: Watch | None) -> int | None:
        """Returns the exit status, or None to form the job again."""
        job = self._core.run(functools.partial(self._form, watch))
        ranks = Ranks(job, self._command, self._hooks(job))
        roster, has_started, account = job.roster, not job.failure, Account(job.roster.label)
        if has_started:
            self._say(f"Starting {name_ranks(roster.ranks_of(roster.place))} of {sum(roster.ranks)}.")
            if len(roster.ranks) > 1:
                self._core.spawn(functools.partial(self._keep_account, job, account))
            ranks.run()
        is_done = self._core.run(functools.partial(self._end, job))
        if has_started and len(roster.ranks) > 1:
            self._say(self._core.run(functools.partial(_sum_up, job, account)))
        if job.failure and job.cause != CHANGE:
            self._say(f"error: {job.failure}")
            if job.traceback:
                self._say(f"That rank's last words were:\n{tracebacks.quoted(job.traceback)}")
        if not is_done:
            self._core.run(self._companion.recover)
        # Scripts end early, and with 0, when a launcher passes them a signal.
        is_cut_short = job.notice is not None and (job.notice.at_once or bool(roster.note.shared))
        if is_done and (ranks.signal or not is_cut_short):
            if len(roster.ranks) > 1 and not ranks.has_called:
                self._say(
                    "warning: this machine's ranks made no collective with the other machines, so they ran alone."
                )
            self._outcome = None if is_cut_short else bytes(1)
            return 0
        if job.failure is None and ranks.signal:
            self._say("error: this launcher was stopped before the other machines' ranks had finished.")
            return 128 + ranks.signal
        if ranks.signal:
            return job.status
        return self._go_on(job, has_started=has_started)

    def _hooks(self, job: Job) -> Hooks:
        def before_call(call: Call) -> None:
            if not self._companion.passes(call):
                self._core.run(lambda: self._heed(job, lambda _: self._companion.detain(job, call)))

        return Hooks(before_call, lambda: self._core.run(lambda: self._heed(job, self._companion.barrier)))

    def _go_on(self, job: Job, *, has_started: bool) -> int | None:
        note = job.roster.note
        is_free = job.failure is None or job.cause == CHANGE or (job.cause == LOSS and bool(note.shared))
        if not is_free and (job.cause == FINAL or note.failures >= note.restarts):
            self._outcome = bytes([job.status])
            return job.status
        failures = note.failures + (not is_free)
        self._membership.note = dataclasses.replace(note, attempt=note.attempt + has_started, failures=failures)
        which = "" if is_free else f", which is restart {failures} of {note.restarts}"
        self._say(f"Restarting every rank{which}.")
        return None

    async def _form(self, watch: Watch | None) -> Job:
        membership, group = self._membership, self._membership.group

        async def show_while_short() -> None:
            while True:
                await group.changed()
                if group.me.standing and len(group.present) < group.me.least:
                    self._show_ticket()

        async def start(job: Job) -> None:
            try:
                await self._companion.start(job)
            finally:  # the others can be told of a failure only once they have been reached
                await job.form()

        watching = [functools.partial(watch, group)] if watch else []
        await race(functools.partial(membership.enter, self._companion.prepare), show_while_short, *watching)
        job = membership.job
        assert job is not None
        job.is_held_up = lambda: self._companion.is_moving
        await self._heed(job, start)
        job.other_traffic = lambda: self._companion.traffic
        if not job.failure:
            note = job.roster.note
            group.begin(is_lasting=note.may_restart or group.me.least < group.me.most, note=note.encode())
            if group.me.is_lasting and group.me.most > 1:
                self._show_ticket()
            if job.roster.place == 0:
                self._core.network.spawn(functools.partial(self._heed, job, self._make_room))
        return job

    def _show_ticket(self) -> None:
        group = self._membership.group
        if self._shown != (present := {member.id for member in group.present}):
            self._shown = present
            self._show(group.ticket(), False)

    async def _keep_account(self, job: Job, account: Account) -> None:
        async def keep_looking() -> None:
            while True:
                account.look(trio.current_time(), *job.look())
                if line := account.news():
                    self._say(line)
                await trio.sleep(_LOOK_S)

        await race(keep_looking, job.ended)

    async def _make_room(self, job: Job) -> None:
        """Not once a rank has finished: the job is about to end."""
        group = self._membership.group

        def may_grow() -> bool:
            is_ending = any(map(job.operations.has_finished, range(len(job.roster.ranks))))
            return group.decision.verdict is Verdict.GROW and not is_ending

        async def wait(*, to_grow: bool) -> None:
            while may_grow() != to_grow:
                await group.changed()

        async def give_notice() -> None:
            await self._companion.checkpoint(job)
            if may_grow():
                job.give_notice(Notice(f"Ending the ranks, to take {names(group.decision.members)} in.", at_once=True))

        while not (job.notice and job.notice.at_once):
            await wait(to_grow=True)
            await race(give_notice, functools.partial(wait, to_grow=False))

    async def _end(self, job: Job) -> bool:
        """Returns whether every rank has exited with 0, and all is in its place."""
        try:
            if have_all_left := job.operations.have_all_left:
                await self._heed(job, self._companion.finish)
        finally:
            await job.close()
        return have_all_left and not job.failure

    async def _heed(self, job: Job, work: Callable[[Job], Awaitable[object]]) -> None:
        try:
            if not job.failure:
                await race(functools.partial(work, job), job.ended)
        except SyncError as error:
            job.fail(error, cause=cause_of(error))
