"""A fetch across a lossy link between continents, in the network lab. The handshakes and the ramp-up count."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from bench.lab import new_lab
from bench.results import Result, Settings, fetch_speed, medians, plain_speed
from netlab import Link
from p2psync._cli.bench.peers import Donor, Joiner
from p2psync._cli.bench.process import Remote

LINK = Link(up_mbit=200, down_mbit=200, delay_ms=50, loss=0.001)


class RemoteJoiner(Joiner):
    """A joiner that runs in a host of the lab."""

    def speeds(self, size: int, runs: int) -> list[float]:
        return medians(runs, lambda: fetch_speed(self), lambda: plain_speed(self, size))


def lossy_link(settings: Settings) -> Iterator[Result]:
    size = settings.size
    with new_lab() as lab, contextlib.ExitStack() as stack:
        with lab.host("donor", link=LINK, congestion="cubic").entered():
            donor = stack.enter_context(Remote(Donor, size, "0.0.0.0:0"))
        with lab.host("joiner", congestion="cubic").entered():
            joiner = stack.enter_context(Remote(RemoteJoiner, donor.call("ticket")))
        ours, plain = joiner.call("speeds", size, settings.runs)
    what = f"{2 * LINK.delay_ms:g} ms, {LINK.loss:.1%} loss"
    yield Result(what, 8 * ours, "the link", LINK.up_mbit, "Mbit/s", at_least=0.8)
    yield Result(what, 8 * ours, "plain TCP, cubic", 8 * plain, "Mbit/s")
