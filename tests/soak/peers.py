"""The processes of the campaign: donors, joiners and relays, each a fork of one preloaded server."""

import contextlib
import ctypes
import dataclasses
import faulthandler
import functools
import gc
import logging
import multiprocessing
import os
import resource
import signal
import threading
import time
import traceback

import psutil
import pytest
import torch
import trio

import p2psync
from p2psync._cli.bench.states import digest
from tests.net.support import RunningRelay
from tests.staging import fixtures
from tests.support import MIB

STALL_S = 1.0
UPLOAD_LIMIT = 24 * MIB
# No wait in a trial is anywhere near this long, so whatever takes it has hung.
HANG_S = 60

_context = multiprocessing.get_context("forkserver")


class Hung(AssertionError):
    pass


def state_at(step):
    """Five megabytes. One tensor never changes, one a little, and the rest wholly."""
    frozen, generator = torch.Generator().manual_seed(0), torch.Generator().manual_seed(step)
    state = {"frozen": torch.randn(MIB // 8, generator=frozen), "sparse": torch.randn(MIB // 4, generator=frozen)}
    state["sparse"][::97] += step
    state["weights"] = torch.randn(3 * MIB // 4, generator=generator)
    return state | {f"bias{n}": torch.randn(4000, generator=generator).bfloat16() for n in range(64)}


@functools.lru_cache(16)
def digest_at(step):
    return digest(state_at(step))


class Peer:
    """What any process of the campaign can be asked to do."""

    def __init__(self):
        self._offset = 0.0
        for module, name in [(time, "time"), (time, "monotonic"), (time, "perf_counter")]:
            setattr(module, name, functools.partial(lambda clock: clock() + self._offset, getattr(module, name)))
        trio._core._run.perf_counter = time.perf_counter
        steady = time.time
        self._wall_offset = 0.0
        time.time = lambda: steady() + self._wall_offset
        signal.signal(signal.SIGUSR1, self._jump)
        self._device = "cpu"

    def _jump(self, *_):
        """The monotonic clocks leap an hour, as after a suspension, and the wall clock goes back a day."""
        self._offset += 3600
        self._wall_offset -= 86400

    def use_gpu(self):
        """The fake driver's, so that the node pins memory."""
        self._fixture = fixtures.fake_driver.__wrapped__(pytest.MonkeyPatch())
        next(self._fixture)
        self._device = "cuda:0"

    def _placed(self, step):
        return {name: tensor.to(self._device) for name, tensor in state_at(step).items()}

    def usage(self):
        """Once all that a node keeps for a while has been let go."""
        engine = self.node._engine
        engine._resources.cache.clear()
        gc.collect()
        engine.stager.trim()
        ctypes.CDLL(None).malloc_trim(0)  # what is free does not count, and this file's own tensors leave much
        return {
            "threads": len(os.listdir("/proc/self/task")),
            "descriptors": psutil.Process().num_fds(),
            "pinned bytes": engine.stager.pinned_bytes,
            "resident MB": round(psutil.Process().memory_info().rss / 1e6),
        }


class Donor(Peer):
    def open(self, step, **options):
        self.node = p2psync.Node(stall_timeout=STALL_S, upload_limit=UPLOAD_LIMIT, **options)
        self.publish(step)
        return self.node.ticket, self.node.addresses

    def publish(self, *steps):
        for step in steps:
            self.node.publish(self._placed(step), step=step)


class Joiner(Peer):
    def open(self):
        self._target = self._placed(0)
        self._fetching = False
        signal.signal(signal.SIGINT, self._interrupt)
        self.node = p2psync.Node(listen=None, stall_timeout=STALL_S)

    def _interrupt(self, *_):
        if self._fetching:
            self._fetching = False
            raise KeyboardInterrupt

    def contents(self):
        return digest({name: tensor.cpu() for name, tensor in self._target.items()})

    def configure(self, cache_dir, stall_timeout=STALL_S):
        engine = self.node._engine
        engine._resources = dataclasses.replace(engine._resources, cache=engine._open_cache(cache_dir))
        engine._resources = dataclasses.replace(engine._resources, stall_timeout=stall_timeout)
        engine.network._context.timeout = stall_timeout

    def fetch(self, ticket, in_place=True, **options):
        """The step and the report, or the error's class and message."""
        try:
            try:
                self._fetching = True
                got = self.node.fetch(ticket, into=self._target if in_place else None, **options)
            finally:
                self._fetching = False
        except (p2psync.SyncError, KeyboardInterrupt) as error:
            return type(error), str(error)
        if not in_place:
            self._target = {name: tensor.clone().to(self._device) for name, tensor in got.state.items()}
        return got.step, got.report


class Relay(Peer):
    def open(self, **options):
        self.relay = RunningRelay(**options)
        return self.relay.ticket, self.relay.addresses[0]


class Process:
    """`process.call("method", ...)` calls that method of the peer in it."""

    def __init__(self, kind):
        _context.set_forkserver_preload([__name__])
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_main, args=(kind, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def begin(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))

    @property
    def is_busy(self):
        return not self._pipe.poll()

    def finish(self):
        if not self._pipe.poll(HANG_S):
            self.signal(signal.SIGQUIT)
            time.sleep(0.5)
            raise Hung(f"process {self.pid} has hung. Its stacks are on standard error.")
        result, error = self._pipe.recv()
        assert error is None, error
        return result

    def call(self, method, *args, **kwargs):
        self.begin(method, *args, **kwargs)
        return self.finish()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def limit_file_size(self, size):
        """Writing beyond it fails as on a full disk."""
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _main(kind, pipe):
    faulthandler.register(signal.SIGQUIT)
    torch.set_num_threads(1)
    crashes = []
    threading.excepthook = lambda crash: crashes.append("".join(traceback.format_exception(crash.exc_value)))
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: crashes.append(handler.format(record))
    logging.getLogger("p2psync").addHandler(handler)
    peer = kind()
    with contextlib.suppress(EOFError):
        while True:
            method, args, kwargs = pipe.recv()
            try:
                pipe.send((getattr(peer, method)(*args, **kwargs), crashes.pop() if crashes else None))
            except BaseException:
                pipe.send((None, traceback.format_exc()))
