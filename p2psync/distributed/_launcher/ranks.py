"""One attempt's ranks on this machine, as torchrun's process manager starts them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import cast

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.multiprocessing.api import SubprocessContext

from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import Notice
from p2psync._collectives.job.roster import Roster
from p2psync._collectives.job.store import HOST
from p2psync._errors import SyncError
from p2psync._text import printable
from p2psync.distributed._launcher import nested
from p2psync.distributed._launcher.pipe import ADDRESS_VARIABLE
from p2psync.distributed._launcher.server import Hooks, RankServer

_POLL_S = 0.05
# After a failure the other ranks get this long to report the error of their collective, and are then asked to end.
_REPORT_S = 5.0
# A rank that has been asked to end gets this long for its checkpoint, as under torchrun.
_GRACE_S = 30.0
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Slurm warns of preemption with these.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_PASSED_ON = (*_ENDING, *WARNINGS)


def environment(roster: Roster, store_port: int, local_rank: int) -> dict[str, str]:
    """What torchrun gives a rank."""
    rank, world_size = roster.ranks_of(roster.place)[local_rank], sum(roster.ranks)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": roster.ranks[roster.place],
        "GROUP_RANK": roster.place,
        "GROUP_WORLD_SIZE": len(roster.ranks),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": HOST,
        "MASTER_PORT": store_port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": printable(roster.note.run, 64),
        "TORCHELASTIC_RESTART_COUNT": roster.note.attempt,
        "TORCHELASTIC_MAX_RESTARTS": roster.note.restarts,
    }
    defaults = {"PL_TRAINER_NUM_NODES": len(roster.ranks)}  # for a Lightning script that leaves num_nodes at 1
    if roster.ranks[roster.place] > 1:
        defaults["OMP_NUM_THREADS"] = 1
    return {name: os.environ.get(name, str(value)) for name, value in defaults.items()} | {
        name: str(value) for name, value in variables.items()
    }


class Ranks:
    """Use it in the main thread."""

    def __init__(self, job: Job, command: Sequence[str], hooks: Hooks) -> None:
        self._job, self._roster, self._command, self._hooks = job, job.roster, command, hooks
        self._groups: dict[int, contextlib.ExitStack] = {}  # each with its tether
        self._kill_at = float("inf")
        self.has_called = False
        """Whether any of them has made a call on one of our groups."""
        self.signal: int | None = None
        """The one that has asked the launcher to end."""

    def run(self) -> None:
        """Until every rank of the job has finished, or until the job has failed and this machine's have ended.

        After a signal, the other machines' ranks are waited for no longer than this one's would be.
        """
        numbers = self._roster.ranks_of(self._roster.place)
        with contextlib.ExitStack() as tethers, contextlib.ExitStack() as stack:
            server = stack.enter_context(contextlib.closing(RankServer(self._job, self._hooks)))
            stack.enter_context(_keeping_handlers())
            arguments = ("-u", "-P", "-m", f"{__package__}.worker", *self._command)
            own = {ADDRESS_VARIABLE: server.address}
            context = start_processes(
                "p2psync",
                sys.executable,
                dict.fromkeys(range(len(numbers)), arguments),
                {index: environment(self._roster, self._job.store.port, index) | own for index in range(len(numbers))},
                DefaultLogsSpecs(os.devnull),
            )
            stack.callback(context.close)
            stack.callback(self._signal, signal.SIGKILL)  # for what failed ranks leave, such as data loaders
            handlers = cast(SubprocessContext, context).subprocess_handlers
            processes = {numbers[index]: handler.proc for index, handler in handlers.items()}
            for process in processes.values():  # each leads a session of its own
                self._groups[process.pid] = tethers.enter_context(_tether(process.pid))
            for number in _PASSED_ON:
                signal.signal(number, self._pass_on)
            server.open({process.pid: rank for rank, process in processes.items()})
            self._watch(processes, server)
            self.has_called = bool(server.callers)
        while not (self._job.failure or self._job.operations.have_all_left or time.monotonic() >= self._kill_at):
            time.sleep(_POLL_S)

    def _watch(self, running: dict[int, subprocess.Popen[bytes]], server: RankServer) -> None:
        end_at, look_at = float("inf"), 0.0
        while running:
            time.sleep(_POLL_S)
            ended = {rank: process for rank, process in running.items() if process.poll() is not None}
            if self.signal and not (self._job.notice or self._job.failure):
                label = self._roster.label(self._roster.place)
                self._job.give_notice(Notice(f"The launcher of {label} has got {_name(self.signal)}."))
            for rank, process in ended.items():
                del running[rank]
                # As under torchrun, its children go on: one may be copying a save.
                if process.returncode == 0 and not self._is_regrouping:
                    self._groups.pop(process.pid).close()
                server.disconnect(process.pid)
                self._note_exit(rank, process.returncode, server.tracebacks.get(rank, ""))
            if (now := time.monotonic()) >= look_at and not self._job.failure:
                look_at = now + nested.LOOK_EVERY_S
                if refusal := nested.in_sessions(
                    [it.pid for rank, it in running.items() if rank not in server.callers]
                ):
                    self._job.fail(SyncError(refusal))
                    end_at = now
            if self._job.failure or self._is_regrouping:
                end_at = min(end_at, now + (0 if self._is_regrouping else _REPORT_S))
            if self._kill_at == float("inf") and now >= end_at:
                self._kill_at = now + _GRACE_S
                self._signal(signal.SIGTERM)
            if now >= self._kill_at:
                self._signal(signal.SIGKILL)

    @property
    def _is_regrouping(self) -> bool:
        return bool(self._job.notice and self._job.notice.at_once)

    def _note_exit(self, rank: int, code: int, traceback: str) -> None:
        if self._is_regrouping:  # a rank that ends well when it is asked to has not finished its work
            return self._job.fail(SyncError("the job forms again, to take a machine in."))
        if code == 0:
            # Word that the rank has finished could overtake word of the failure, and another machine exit with 0.
            return None if self._job.failure else self._job.operations.leave(rank)
        how = f"exited with status {code}" if code > 0 else f"was killed by {_name(-code)}"
        where = f"machine {self._roster.place} ({self._roster.name(self._roster.place)})"
        status = code if code > 0 else 128 - code
        if self.signal:
            how += f", after its launcher got {_name(self.signal)}"
        if self.signal == signal.SIGINT:  # Python may turn a KeyboardInterrupt into any error
            status = 128 + self.signal
        self._job.fail(SyncError(f"rank {rank} on {where} {how}."), status, traceback=traceback)

    def _pass_on(self, number: int, _: object) -> None:
        if number in _ENDING:  # a second one does not wait
            self._kill_at = time.monotonic() + (0 if self.signal else _GRACE_S)
            self.signal = self.signal or number
        self._signal(number)

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)


def _tether(group: int) -> contextlib.ExitStack:
    """Until it is closed, the kernel kills that process group if this process dies. A rank might never get the GIL.

    Whichever of the two sockets is closed first, the other then signals its owner.
    """
    stack, ends = contextlib.ExitStack(), socket.socketpair()
    for end in ends:
        stack.enter_context(end)
    for end in ends:
        stack.callback(fcntl.fcntl, end, fcntl.F_SETFL, 0)
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return stack


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


@contextlib.contextmanager
def _keeping_handlers() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _PASSED_ON}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
