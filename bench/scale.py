"""Whether a state ten times as large costs ten times as long, and no more memory beyond its own copies."""

from __future__ import annotations

import itertools
import resource
import tempfile
import time
from collections.abc import Callable, Iterator

import psutil
from blake3 import blake3

from bench.memory import reset_peak, status_mb
from bench.results import MB, Result, Settings, Unavailable, medians
from bench.states import digest
from bench.weights import State, trained_state
from p2psync import Node
from p2psync._cli.bench.process import Remote
from p2psync._wire import aegis
from p2psync._wire.noise import CipherState
from p2psync._wire.records import OVERHEAD, RecordCipher

# 859 million fp32 parameters with Adam's two moments, if the small state is the default gigabyte.
FACTOR = 10.308
_SPARE_BYTES = 2000 * MB


def _copies_of_real_state(size: int) -> State:
    """Each copy is scaled differently, so that its chunks are new."""
    state, real = {}, trained_state()
    for copy in itertools.count():
        for name, tensor in real.items():
            state[f"{copy}.{name}"] = part = tensor.flatten()[: size // 4] * (1 + copy / 64)
            if (size := size - part.nbytes) < 4:
                return state
    raise AssertionError


class Side:
    def serve(self, size: int) -> tuple[str, str]:
        """It lets go of the state, so that the snapshot and a receiver's copy fit one machine."""
        state = _copies_of_real_state(size)
        self._node = Node(listen="127.0.0.1:0")
        self._node.publish(state)
        return self._node.ticket, digest(state)

    def watch_memory(self) -> None:
        reset_peak()
        self._before = status_mb("VmRSS")

    def extra_mb(self) -> float:
        return status_mb("VmHWM") - self._before

    def fetch(self, ticket: str, expected: str, on_disk: bool) -> tuple[float, float]:
        """Seconds for each GB, and the peak memory beyond the state's own."""
        with tempfile.TemporaryDirectory() as folder:
            self.watch_memory()
            with Node(listen=None, cache_dir=folder if on_disk else None) as node:
                got = node.fetch(ticket)
            overhead = self.extra_mb() - (0 if on_disk else got.report.total_bytes / MB)
            # Moments that are still zero make a few chunks alike.
            if got.report.reused_bytes > got.report.total_bytes / 100 or digest(got.state) != expected:
                raise AssertionError("the fetch did not move the whole state")
            return 1e9 * got.report.seconds / got.report.total_bytes, overhead

    def fetch_again(self, ticket: str) -> None:
        self._node = getattr(self, "_node", None) or Node(listen=None, compression="off")
        self._node.fetch(ticket)


def _first_fetch(size: int, on_disk: bool) -> tuple[float, float, float]:
    with Remote(Side) as donor, Remote(Side) as joiner:
        ticket, expected = donor.call("serve", size)
        donor.call("watch_memory")
        time.sleep(5)  # so that both sizes meet memory that the system has had time to take back
        return *joiner.call("fetch", ticket, expected, on_disk), donor.call("extra_mb")


def ten_times(settings: Settings) -> Iterator[Result]:
    large = int(FACTOR * settings.size)
    if psutil.virtual_memory().available < 2 * large + _SPARE_BYTES:
        raise Unavailable(f"it needs {(2 * large + _SPARE_BYTES) / 1e9:.0f} GB of memory, or a smaller --size")
    for where, on_disk in (("cache_dir", True), ("in memory", False)):
        small, big = _first_fetch(settings.size, on_disk), _first_fetch(large, on_disk)
        yield Result(f"10x, {where}", big[0], "1x", small[0], "s/GB", at_most=1.25)
        yield Result("  joiner's overhead", big[1], "1x", small[1], "MB")
        yield Result("  donor's overhead", big[2], "1x", small[2], "MB")


def cpu_by_stage(settings: Settings) -> Iterator[Result]:
    """A hashed version into a warm buffer. The kernel has the system time, and the primitives are timed alone."""
    chunk, out, key = bytes(1 << 20), memoryview(bytearray((1 << 20) + OVERHEAD)), bytes(32)
    cipher = RecordCipher(CipherState(key), aegis.Aegis(key) if aegis.is_available() else None)

    def alone(work: Callable[[], object]) -> float:
        began = resource.getrusage(resource.RUSAGE_THREAD).ru_utime
        for _ in range(1000):
            work()
        return (resource.getrusage(resource.RUSAGE_THREAD).ru_utime - began) * 1e6 / len(chunk)

    with Remote(Side) as donor, Remote(Side) as joiner:
        ticket, _ = donor.call("serve", settings.size)
        processes = [psutil.Process(side.pid) for side in (donor, joiner)]
        system: list[float] = []

        def total() -> float:
            before = [process.cpu_times() for process in processes]
            joiner.call("fetch_again", ticket)
            pairs = list(zip(before, [process.cpu_times() for process in processes], strict=True))
            system.append(sum(b.system - a.system for a, b in pairs) * 1e9 / settings.size)
            return system[-1] + sum(b.user - a.user for a, b in pairs) * 1e9 / settings.size

        whole, kernel, sealing, hashing = medians(
            settings.runs,
            total,
            lambda: system[-1],
            lambda: 2 * alone(lambda: cipher.seal(chunk, out)),
            lambda: alone(lambda: blake3(chunk).digest()),
        )
    stages = {"cipher, both sides": sealing, "BLAKE3, receiver": hashing, "kernel, both sides": kernel}
    for stage, seconds in (stages | {"the rest": whole - sum(stages.values())}).items():
        yield Result(stage, seconds, "all", whole, "s/GB")
