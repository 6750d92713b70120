"""This machine's membership of a job's group, which outlasts the job's generations."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Awaitable, Callable

import trio

from p2psync._collectives.job import invitations
from p2psync._collectives.job.job import Job
from p2psync._collectives.job.roster import Roster, Terms
from p2psync._errors import SyncError
from p2psync._group import Group
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._serve.server import Server


class Membership:
    """Use it in the trio thread, and `close` it."""

    def __init__(
        self,
        terms: Terms,
        network: Network,
        server: Server,
        settings: Settings,
        admit: Callable[[socket.socket, str], Awaitable[None]],
        say: Callable[[str], object],
    ) -> None:
        """`admit` serves a tunnel's far end. `say` is told who has joined, who is awaited, and by which paths."""
        self._network, self._server, self._settings, self._say = network, server, settings, say
        self.note = note = terms.note
        """What this machine brings to the next generation."""
        self.job: Job | None = None
        """The latest generation."""
        try:
            self.group = Group(
                *(network, server, settings, admit, say),
                ways=terms.ways,
                size=terms.size,
                asks=terms.place,
                brings=f"{note.ranks} rank{'s' * (note.ranks > 1)}",
                is_lasting=note.may_restart,
                key=terms.key,
                has_door=terms.has_door and (terms.ways is not None or note.may_restart),
                noun="job",
            )
        except ValueError:
            raise SyncError("this node is already in a job. Call destroy_process_group first.") from None
        self._keys = contextlib.ExitStack()
        if terms.ways is None:
            self._keys.enter_context(invitations.keeping(server.services))
        else:
            say("Dialling the first machine." if len(terms.ways) == 1 else "Dialling the job's machines.")
        network.spawn(self.group.run)

    async def enter(self, catch_up: Callable[[], Awaitable[object]] = trio.lowlevel.checkpoint) -> Job:
        """The next generation, whose machines have yet to reach each other. `Job.form` waits for that."""
        roster = Roster.of(await self.group.enter(self.note.encode(), catch_up))
        self.note = roster.note
        self.job = job = Job(self.group, roster, self._network, self._server, self._settings, self._say)
        self._network.spawn(job.run)
        return job

    async def close(self, outcome: bytes | None = None) -> None:
        """With an `outcome`, the job is over for the machines that wait, too.

        The others' last collective may pass through here, and so may their word that their ranks have finished. That
        comes soon once every rank has, and is then waited for even with no tunnel open, since one may have just broken.
        """
        group, job, is_needed = self.group, self.job, False
        with self._keys:
            try:
                if job is not None:
                    await job.close()
                    may_be_needed = group.is_forwarding or (group.has_forwarded and job.operations.have_all_left)
                    is_needed = may_be_needed and not job.failure
            finally:
                await group.leave(outcome, is_needed=is_needed)
