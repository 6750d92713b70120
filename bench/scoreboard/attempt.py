"""One timed transfer between two new processes in the lab."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from bench.hivemind_peer import remove_shared_tensors
from bench.lab import bytes_received, bytes_sent
from bench.memory import reset_peak, status_mb
from bench.scoreboard.contenders import Contender
from bench.states import digest
from bench.weights import State
from netlab import Host

_SAMPLE_S = 0.05
_CUT_AT = 0.9
_SET_UP_S, _LONGEST_S = 120, 900
_TRIES = 100


@dataclasses.dataclass(frozen=True)
class Attempt:
    seconds: float
    finished: bool
    """If not, `seconds` is projected from the rate in the second half of the time that it was given."""
    wire_bytes: int
    """Sent on the donor's interface, headers and retransmissions included."""
    received_bytes: int
    cpu_seconds_per_gb: float
    donor_peak_mb: float
    joiner_peak_mb: float


class _Side:
    """A fork of this process, which so has the state at no cost."""

    def __init__(self, host: Host, contender: Contender) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        gc.collect()  # garbage that the fork freed would hide its growth
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # rivals log every request, and errors come by the pipe
                threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
                with host.entered():
                    _obey(theirs, contender)
            finally:
                os.killpg(0, signal.SIGKILL)
        theirs.close()
        self._before_mb = 0.0

    def call(self, method: str, *args: Any) -> Any:
        self.pipe.send((method, args))
        return self.result()

    def result(self) -> Any:
        if not self.pipe.poll(_SET_UP_S):
            raise TimeoutError("a contender does not answer")
        result, error = self.pipe.recv()
        if error is not None:
            raise RuntimeError(error)
        return result

    def tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.tree())

    def note_memory(self) -> None:
        reset_peak(self.pid)
        self._before_mb = status_mb("VmRSS", self.pid)

    def extra_peak_mb(self) -> float:
        """Of the one process that grew the most. A fork starts out with its parent's pages."""
        return max(status_mb("VmHWM", process.pid) for process in self.tree()) - self._before_mb

    def close(self) -> None:
        pids = [process.pid for process in self.tree()]
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.pipe.close()
        remove_shared_tensors(pids)


def _die_with(parent: int) -> None:
    psutil.Process(parent).wait()
    os.killpg(0, signal.SIGKILL)


def _obey(pipe: Any, contender: Contender) -> None:
    got: list[Any] = []

    def transfer() -> float:
        began, failure = time.perf_counter(), None
        for _ in range(_TRIES):  # as a user's retry loop would
            try:
                got[:] = contender.fetch()
            except Exception as error:
                failure = error
            if sum(tensor.nbytes for tensor in got) == contender.size:
                return time.perf_counter() - began
            time.sleep(0.1)
        raise RuntimeError(f"it failed {_TRIES} times: {failure!r}")

    own = {"transfer": transfer, "digest": lambda: digest(got), "drop": got.clear}
    while True:
        method, args = pipe.recv()
        try:
            pipe.send(((own.get(method) or getattr(contender, method))(*args), None))
        except Exception as error:
            pipe.send((None, f"{contender.name}: {error!r}"))


@dataclasses.dataclass
class Course:
    """Two hosts, or one for loopback, and what happens between them."""

    donor: Host
    joiner: Host
    state: State
    rate: float
    """The link's, in bytes a second. Zero on loopback, which gets a warm-up and no time limit."""

    def __post_init__(self) -> None:
        self._digest = digest(self.state)
        self.size = sum(tensor.nbytes for tensor in self.state.values())
        self._interface = "wan" if self.rate else "lo"

    def attempt(
        self, kind: type[Contender], setting: Any, patience: float, limit: float, cut_after: float | None = None
    ) -> Attempt:
        """After `patience`, it runs on only while it is on course to finish within `limit`.

        With `cut_after`, every connection is reset once 90% of that many bytes have arrived.
        """
        timeout = timedelta(seconds=2 + 1.2 * self.size / self.rate if cut_after else _LONGEST_S)
        with self._sides(kind, setting, timeout) as (donor, joiner):
            cpu, sent = donor.cpu_seconds() + joiner.cpu_seconds(), bytes_sent(self.donor, self._interface)
            samples = self._watch(joiner, patience, limit, cut_after)
            finished, (_, received) = joiner.pipe.poll(), samples[-1]
            cpu = donor.cpu_seconds() + joiner.cpu_seconds() - cpu
            sent = bytes_sent(self.donor, self._interface) - sent
            peaks = donor.extra_peak_mb(), joiner.extra_peak_mb()
            if finished:
                seconds = joiner.result()
                if joiner.call("digest") != self._digest:
                    raise AssertionError(f"{kind.name} changed the state on the way")
            else:
                seconds = self._projected(samples)
        return Attempt(seconds, finished, sent, received, 1e9 * cpu / (self.size if finished else received), *peaks)

    @contextlib.contextmanager
    def _sides(self, kind: type[Contender], setting: Any, timeout: timedelta) -> Iterator[tuple[_Side, _Side]]:
        with contextlib.ExitStack() as stack:
            sides, folder = [], Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for host in (self.donor, self.joiner):
                contender = kind(self.state, host.ip if self.rate else "127.0.0.1", self._interface, folder, timeout)
                sides.append(stack.enter_context(contextlib.closing(_Side(host, contender))))
                sides[-1].pipe.send(("load", ()))
            donor, joiner = sides
            for side in sides:
                side.result()
                side.note_memory()
            joiner.call("join", donor.call("serve", setting), setting)
            if not self.rate:
                joiner.call("transfer")
                joiner.call("drop")
                for side in sides:
                    side.call("renew", side is donor)
            yield donor, joiner

    def _projected(self, samples: list[tuple[float, int]]) -> float:
        (since, before), (elapsed, received) = samples[len(samples) // 2], samples[-1]
        return elapsed + max(0, self.size - received) * (elapsed - since) / max(1, received - before)

    def _watch(self, joiner: _Side, patience: float, limit: float, cut_after: float | None) -> list[tuple[float, int]]:
        before, began, samples = bytes_received(self.joiner, self._interface), time.perf_counter(), []
        joiner.pipe.send(("transfer", ()))
        while True:
            done = joiner.pipe.poll(_SAMPLE_S)
            elapsed, received = time.perf_counter() - began, bytes_received(self.joiner, self._interface) - before
            samples.append((elapsed, received))
            if cut_after is not None and received >= _CUT_AT * cut_after and not done:
                cut_after = None
                self.donor.reset_connections()
                if joiner.pipe.poll():
                    raise AssertionError("the cut came too late. Use a larger state.")
            if done and cut_after is not None:
                raise AssertionError("the transfer ended before it was cut")
            if elapsed > _LONGEST_S:
                raise TimeoutError("a contender hangs")
            if done or (elapsed > patience and self._projected(samples) > limit):
                return samples
