"""What lives as long as the launcher, and has a say in when ranks start and end."""

from __future__ import annotations

from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import Call
from p2psync._group import Group


class Companion:
    """This one does nothing. Its methods run in the node's trio thread.

    Those that are given a job are cancelled if that fails, and a `SyncError` from them fails it on every machine. A
    `StalledError` or an `UnreachableError` counts as the loss of a machine.
    """

    @property
    def is_moving(self) -> bool:
        """While it is, the script's timeouts do not run."""
        return False

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes that it has sent and received since `start` returned."""
        return 0, 0

    async def run(self, group: Group) -> None:
        """Begins before the first contact with another machine, and is cancelled when the launcher exits."""

    async def prepare(self) -> None:
        """The job is at work without this machine, which asks for a place once this returns.

        It is cancelled if that generation stops.
        """

    async def start(self, job: Job) -> None:
        """A generation begins, and its machines reach each other meanwhile. This machine's ranks start after it."""

    async def barrier(self, job: Job) -> None:
        """A rank here is about to call a barrier, or a collective of objects. Only if the job shares a folder."""

    def passes(self, call: Call) -> bool:
        """Whether a rank's call is passed on at once. This alone runs in another thread, one for each rank."""
        return True

    async def detain(self, job: Job, call: Call) -> None:
        """A call that did not pass is passed on after it, as are the rank's later ones."""

    async def checkpoint(self, job: Job) -> None:
        """On machine 0, while a prepared machine waits and there is room. Every rank is ended after it."""

    async def finish(self, job: Job) -> None:
        """Every rank of the job has exited with 0. The loss of a machine no longer fails the job."""

    async def recover(self) -> None:
        """This machine's ranks have ended before the job's work was done, whether or not they will start again."""
