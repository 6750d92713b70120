"""Fetches across a link between continents, without compression. Handshakes, hashing and the ramp-up count."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator

from bench.lab import new_lab
from bench.results import Result, Settings, fetch_speed
from netlab import Link
from p2psync._cli.bench.peers import Donor, Joiner
from p2psync._cli.bench.process import Remote

MBIT, DELAY_MS = 200, 50


class RemoteJoiner(Joiner):
    """A joiner that runs in a host of the lab."""

    def speed(self, runs: int) -> float:
        return statistics.median(fetch_speed(self) for _ in range(runs))


def lossy_link(settings: Settings) -> Iterator[Result]:
    for loss in (0, 0.001, 0.01):
        with new_lab() as lab, contextlib.ExitStack() as stack:
            with lab.host("donor", link=Link(MBIT, MBIT, DELAY_MS, loss), congestion="cubic").entered():
                donor = stack.enter_context(Remote(Donor, settings.size, "0.0.0.0:0"))
            with lab.host("joiner", congestion="cubic").entered():
                joiner = stack.enter_context(Remote(RemoteJoiner, donor.call("ticket")))
            speed = joiner.call("speed", settings.runs)
        yield Result(f"{2 * DELAY_MS} ms, {loss:.1%} loss", 8 * speed, "the link", MBIT, "Mbit/s", at_least=0.9)
