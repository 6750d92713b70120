"""Several donors, and several joiners, on shaped links in the network lab."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import p2psync
from bench.lab import bytes_sent, new_lab
from bench.results import MB, Result, Settings, medians
from bench.weights import leading, trained_state
from netlab import Lab, Link

DELAY_MS = 10
DONOR_MBIT = (50, 100, 200)
JOINERS = 8
# Slow enough that two cores can emulate nine such links, and run nine nodes, without being the limit.
SWARM_MBIT = 40


class Site:
    """A node in a host of the lab. Its threads are started there, and so its sockets are made there."""

    def __init__(self, stack: contextlib.ExitStack, lab: Lab, name: str, mbit: float) -> None:
        self.host = lab.host(name, link=Link(mbit, mbit, DELAY_MS) if mbit else None, congestion="cubic")
        with self.host.entered():
            self.node = stack.enter_context(p2psync.Node(compression="off"))


def _checked(got: p2psync.Fetched, state: dict[str, torch.Tensor]) -> p2psync.Report:
    if not all(np.array_equal(got.state[name], tensor) for name, tensor in state.items()):
        raise AssertionError("the state changed on the way")
    return got.report


def three_donors(settings: Settings) -> Iterator[Result]:
    state = leading(trained_state(), min(settings.size, 500 * MB))
    with new_lab() as lab, contextlib.ExitStack() as stack:
        donors = [Site(stack, lab, f"donor{mbit}", mbit).node for mbit in DONOR_MBIT]
        joiner = Site(stack, lab, "joiner", 0).node
        for donor in donors:
            donor.publish(state)

        def mbit() -> float:
            report = _checked(joiner.fetch([donor.ticket for donor in donors]), state)
            return 8 * (report.total_bytes - report.reused_bytes) / report.seconds / MB

        (speed,) = medians(settings.runs, mbit)
    yield Result("three donors", speed, "their links' sum", sum(DONOR_MBIT), "Mbit/s", at_least=0.85)


def eight_joiners(settings: Settings) -> Iterator[Result]:
    state = leading(trained_state(), min(settings.size, 120 * MB))
    size = sum(tensor.nbytes for tensor in state.values())
    with new_lab() as lab, contextlib.ExitStack() as stack, ThreadPoolExecutor(JOINERS) as pool:
        donor = Site(stack, lab, "donor", SWARM_MBIT)
        joiners = [Site(stack, lab, f"joiner{number}", SWARM_MBIT).node for number in range(JOINERS)]
        donor.node.publish(state)
        sent = []

        def seconds(nodes: list[p2psync.Node]) -> float:
            before, started = bytes_sent(donor.host), time.perf_counter()
            results = list(pool.map(lambda node: node.fetch(donor.node.ticket), nodes))
            elapsed = time.perf_counter() - started
            sent.append(bytes_sent(donor.host) - before)
            for got in results:
                _checked(got, state)
            return elapsed

        one, eight = medians(settings.runs, lambda: seconds(joiners[:1]), lambda: seconds(joiners))
    yield Result("eight joiners", eight, "one joiner", one, "s", at_most=2)
    yield Result("the donor sent", float(np.median(sent[3::2])) / MB, "the state", size / MB, "MB", at_most=1.5)
