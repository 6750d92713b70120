"""Peak resident memory, beyond what a process held before it opened a node."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.results import MB, Result, Settings
from bench.states import digest, random_state
from p2psync import Node
from p2psync._cli.bench.process import Remote

ALLOWANCE_MB = 128
KEEP_VERSIONS = 2
RECEIVERS = 4


class Peer:
    """A process that holds a state, as a trainer does, and watches its own memory from then on."""

    def __init__(self, size: int, listen: str | None) -> None:
        self._state = random_state(size)
        self._step()  # torch starts its threads on first use, and they are not ours to count
        reset_peak()
        self._before = status_mb("VmRSS")
        self._node = Node(listen=listen, keep_versions=KEEP_VERSIONS)

    def publish(self) -> tuple[str, str]:
        self._step()
        self._node.publish(self._state)
        return self._node.ticket, digest(self._state)

    def fetch(self, ticket: str, expected: str, in_place: bool) -> None:
        got = self._node.fetch(ticket, into=self._state if in_place else None)
        if got.report.reused_bytes or digest(self._state if in_place else got.state) != expected:
            raise AssertionError("the fetch did not move the whole state")

    def clone(self) -> None:
        self._copy = [tensor.clone() for tensor in self._state.values()]

    def extra_mb(self) -> float:
        return status_mb("VmHWM") - self._before

    def _step(self) -> None:
        for tensor in self._state.values():
            tensor.mul_(1.01)


def reset_peak(pid: int | str = "self") -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def status_mb(field: str, pid: int | str = "self") -> float:
    [kib] = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024 / MB


def peak_memory(settings: Settings) -> Iterator[Result]:
    with Remote(Peer, settings.size, None) as control:
        control.call("clone")
        clone = control.call("extra_mb")

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(RECEIVERS) as pool:
        donor = stack.enter_context(Remote(Peer, settings.size, "127.0.0.1:0"))
        receivers = [stack.enter_context(Remote(Peer, settings.size, None)) for _ in range(RECEIVERS)]
        in_place = [index % 2 == 1 for index in range(RECEIVERS)]
        for _ in range(KEEP_VERSIONS + 1):  # the last round has to evict a version
            ticket, expected = donor.call("publish")
            calls = zip(receivers, in_place, strict=True)
            for fetch in [pool.submit(r.call, "fetch", ticket, expected, into) for r, into in calls]:
                fetch.result()
        donor_mb = donor.call("extra_mb")
        receiver_mb = [receiver.call("extra_mb") for receiver in receivers]

    copy = settings.size / MB
    one, kept = copy + ALLOWANCE_MB, KEEP_VERSIONS * copy + ALLOWANCE_MB
    allowed = f"+ {ALLOWANCE_MB} MB"
    yield Result(f"donor, {RECEIVERS} receivers", donor_mb, f"{KEEP_VERSIONS} copies {allowed}", kept, "MB", at_most=1)
    yield Result("receiver", max(receiver_mb[0::2]), f"1 copy {allowed}", one, "MB", at_most=1)
    yield Result("receiver, into=", max(receiver_mb[1::2]), f"1 copy {allowed}", one, "MB", at_most=1)
    yield Result("clone(), as a control", clone, "1 copy", copy, "MB")
