"""What runs in the campaign's processes: a node that plays its part in any scenario, or a relay."""

import contextlib
import ctypes
import dataclasses
import gc
import os
import random
import sys
import time
import traceback
import weakref
from typing import NamedTuple

import psutil
import pytest

import p2psync
from p2psync._checkpoints import CheckpointError
from p2psync._errors import shortage
from p2psync._node.blocking import open_preparing
from p2psync._store.disk_cache import DiskCache
from p2psync._wire.ticket import parse_ticket
from tests.net.support import RunningRelay
from tests.soak.interrupts import RAISED, Interrupts
from tests.soak.scenarios import SCENARIOS
from tests.staging import fixtures
from tests.support import MIB, wait_until

STALL_S = 1.0
UPLOAD_LIMIT, PINNED_LIMIT = 20 * MIB, 16 * MIB


class Ending(NamedTuple):
    error: type | None
    details: str
    steps: list[int]
    """Those that were reported, each with the target exact."""
    moments: int


class Peer:
    def open(self, folder, gpu, **options):
        """Returns its ticket, and where it really listens. Others get to know only the address that it announces."""
        self._caches = weakref.WeakKeyDictionary()  # by engine
        self._folder, self._device, self._parts = folder, "cuda:0" if gpu else "cpu", {}
        if gpu:  # the fake driver's, so that the node pins memory
            self._fixture = fixtures.fake_driver.__wrapped__(pytest.MonkeyPatch())
            self._driver = next(self._fixture)
        self._interrupts = Interrupts()
        options |= {"stall_timeout": STALL_S, "upload_limit": UPLOAD_LIMIT, "pinned_limit": PINNED_LIMIT}
        self._preparation = contextlib.ExitStack()  # as in `serve`, for when it comes back as the donor of a folder
        self.node = open_preparing(options, "p2psync.layout", "preparing its checkpoint", self._preparation)
        own, self.node._engine.network.local._own = self.node._engine.network.local._own, []
        return self.node.ticket, own and own[0]

    def cast(self, scenario, place, *, stall_timeout, on_disk):
        """A node takes these options only as it opens, and this one has to live on."""
        if scenario not in self._parts:
            self._parts[scenario] = SCENARIOS[scenario](self.node, self._folder, self._device, place)
        self._part, engine = self._parts[scenario], self.node._engine
        caches = self._caches.setdefault(engine, {False: engine._resources.cache})
        if on_disk not in caches:
            caches[on_disk] = DiskCache(self._folder / "cache", None)
        cache = caches[on_disk]
        engine._resources = dataclasses.replace(engine._resources, cache=cache, stall_timeout=stall_timeout)
        self.node._core.settings.stall_timeout = engine.network._context.timeout = stall_timeout

    def offer(self, step):
        """As soon as a shortage lets it."""
        while True:
            try:
                self._part.offer(step)
                return self._preparation.close()
            except (OSError, CheckpointError, p2psync.LimitExceededError):
                time.sleep(0.05)

    def receive(self, tickets, seed, last, timeout=None, aim=None):
        part, steps, error, details = self._part, [], None, ""
        try:
            with (
                self._interrupts.armed(part.glance, aim),
                contextlib.closing(part.receive(tickets, random.Random(seed), last, timeout)) as received,
            ):
                for step in received:
                    steps.append(step)
                    with contextlib.suppress(OSError):  # it has no descriptor to look with
                        assert part.holds() == step, f"the target does not hold step {step}"
        except (p2psync.SyncError, CheckpointError, OSError, *RAISED.values()) as raised:
            self._interrupts.disarm()
            error, details = type(shortage(raised) or raised), traceback.format_exc()
        finally:
            part.end()
        assert self._interrupts.raised in (None, error), f"{self._interrupts.raised} was swallowed. {details}"
        return Ending(error, details, steps, self._interrupts.moments)

    def holds(self):
        return self._part.holds()

    def stacks(self):
        return "\n".join("".join(traceback.format_stack(frame, 8)) for frame in sys._current_frames().values())

    def usage(self):
        """Once it has let go of its states, and of all that a node keeps for a while."""
        engine = self.node._engine
        self._parts, self._part = {}, None
        for name in [*engine.catalog.names(), *engine._resources.seeders]:
            self.node.unpublish(name)
        for cache in self._caches.get(engine, {}).values():
            cache.clear()
        gc.collect()
        engine.stager.trim()
        ctypes.CDLL(None).malloc_trim(0)  # what is free does not count
        assert self._device == "cpu" or not self._driver.complaints, self._driver.complaints
        memory = psutil.Process().memory_info()
        return {
            "threads": len(os.listdir("/proc/self/task")),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "pinned bytes": engine.stager.pinned_bytes,
            "MB": round((memory.rss - memory.shared) / 1e6),
        }


class Relay:
    def open(self, **options):
        self.relay = RunningRelay(**options)
        return self.relay.ticket, self.relay.relay.ticket.addresses[0]

    def await_peers(self, tickets):
        wait_until(lambda: all(parse_ticket(ticket).public_key in self.relay.relay._peers for ticket in tickets))
