"""A process of the campaign, and what can be done to it from outside. Each is a fork of one preloaded server."""

import contextlib
import faulthandler
import logging
import multiprocessing.connection
import os
import resource
import signal
import threading
import time
import traceback

import psutil
import trio

# No wait in a trial is anywhere near this long, so whatever takes it has hung.
HANG_S = 60
NO_LIMIT = 1 << 30

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.soak.preload"])


class Hung(AssertionError):
    pass


class Process:
    """`process.call("method", ...)` calls that method of the object in it."""

    def __init__(self, kind):
        self._pipe, theirs = _context.Pipe()
        self._thread_limit, self._jumps = _context.RawValue("i", NO_LIMIT), _context.RawValue("i", 0)
        self._process = _context.Process(target=_main, args=(kind, theirs, self._thread_limit, self._jumps))
        self._process.daemon = True
        self._process.start()
        theirs.close()
        self._unanswered = 0
        self.is_dead = False

    def begin(self, method, *args, **kwargs):
        if not self.is_dead:
            self._pipe.send((method, args, kwargs))
            self._unanswered += 1

    @property
    def is_busy(self):
        return self._unanswered > 0 and not self._pipe.poll()

    def call(self, method, *args, **kwargs):
        self.begin(method, *args, **kwargs)
        return finish([self])[self][-1]

    def signal(self, number):
        if not self.is_dead:
            os.kill(self._process.pid, number)

    def limit(self, what, amount=None):
        """A resource's soft limit. None puts it back."""
        if not self.is_dead:
            usual, hard = resource.getrlimit(what)
            resource.prlimit(self._process.pid, what, (usual if amount is None else amount, hard))

    def limit_threads(self, count=NO_LIMIT):
        self._thread_limit.value = count

    def count(self, what):
        """Of the entries in its /proc folder of that name: `task` or `fd`."""
        return 0 if self.is_dead else len(os.listdir(f"/proc/{self._process.pid}/{what}"))

    def descriptors(self):
        """What each of them is, for people."""
        sockets = {each.fd: each[3:] for each in psutil.Process(self._process.pid).net_connections("all")}
        return [sockets.get(int(fd.name), os.readlink(fd)) for fd in os.scandir(f"/proc/{self._process.pid}/fd")]

    def jump_clocks(self):
        self._jumps.value += 1

    def kill(self):
        self.is_dead, self._unanswered = True, 0
        self._process.kill()
        self._process.join()
        self._pipe.close()


def finish(processes):
    """Waits for all the calls that were begun. Returns each process's results."""
    results = {process: [] for process in processes}
    while awaited := {process._pipe: process for process in results if process._unanswered}:
        if not (ready := multiprocessing.connection.wait(awaited, HANG_S)):
            for process in awaited.values():
                process.signal(signal.SIGQUIT)
                time.sleep(0.5)
            raise Hung(f"{len(awaited)} processes have hung. Their stacks are on standard error.")
        result, error = ready[0].recv()
        assert error is None, error
        results[process := awaited[ready[0]]].append(result)
        process._unanswered -= 1
    return results


def _obey_thread_limit(limit):
    """The kernel's own limit does not hold for root."""
    start = threading.Thread.start

    def start_if_allowed(thread):
        if threading.active_count() >= limit.value:
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_if_allowed
    trio._core._thread_cache.IDLE_TIMEOUT = 0.1  # or idle workers would stand in for ten seconds


def _obey_jumps(jumps):
    """The monotonic clocks leap an hour, as after a suspension, and the wall clock goes back a day."""
    for name, leap in [("monotonic", 3600), ("perf_counter", 3600), ("time", -86400)]:
        clock = getattr(time, name)
        setattr(time, name, lambda clock=clock, leap=leap: clock() + leap * jumps.value)
    trio._core._run.perf_counter = time.perf_counter


def _main(kind, pipe, thread_limit, jumps):
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)
    _obey_thread_limit(thread_limit)
    _obey_jumps(jumps)
    crashes = []
    threading.excepthook = lambda crash: crashes.append("".join(traceback.format_exception(crash.exc_value)))
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: crashes.append(handler.format(record))
    logging.getLogger("p2psync").addHandler(handler)
    subject = kind()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args, kwargs = pipe.recv()
            try:
                pipe.send((getattr(subject, method)(*args, **kwargs), crashes.pop() if crashes else None))
            except BaseException:
                pipe.send((None, "".join([*crashes, traceback.format_exc()])))
