"""Fetches across a link between continents. Handshakes, hashing and the ramp-up count."""

from __future__ import annotations

import contextlib
import itertools
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from bench.lab import new_lab, tcp_counters
from bench.nat import running_relay
from bench.peers import Donor, Joiner
from bench.results import MB, Result, Settings, fetch_speed, plain_speed
from bench.states import digest, random_state
from netlab import GLOBAL_LOOKING_NET, Host, Link
from netlab.router import Nat
from p2psync import Node
from p2psync._channel import learner
from p2psync._cli.bench.process import Remote

MBIT, DELAY_MS = 200, 50
# The route's algorithm, which a socket may replace unless it is locked.
BBR_ALLOWED, BBR_REFUSED = "cubic", "lock cubic"
# The link's rate, its loss, the state's size, and the Mbit/s that are the target.
REFUSED = [(200, 0.001, 300 * MB, 175), (200, 0.01, 160 * MB, 145), (1000, 0.001, 800 * MB, 720)]
BEHIND_NAT_MBIT = 125
# A home's line: its round trip is 70 ms when idle, and its modem queues up to a quarter of a second.
HOME = Link(10, 10, delay_ms=35, queue_ms=250)
HOME_SIZE = 12 * MB
SLOW_LINE, SLOW_SIZE = 50_000, 700_000
PING_S = 0.05


class RemoteJoiner(Joiner):
    """A joiner that runs in a host of the lab."""

    def speed(self, runs: int) -> float:
        return statistics.median(self._first_contact() for _ in range(runs))

    def _first_contact(self) -> float:
        learner.forget()
        return fetch_speed(self, cold=True)

    def plain(self, size: int) -> float:
        return plain_speed(self, size)


@contextlib.contextmanager
def _pair(link: Link, congestion: str, size: int) -> Iterator[tuple[Host, Host, Remote]]:
    with new_lab() as lab, contextlib.ExitStack() as stack:
        far, near = lab.host("donor", link=link, congestion=congestion), lab.host("joiner", congestion=congestion)
        with far.entered():
            donor = stack.enter_context(Remote(Donor, size, "0.0.0.0:0"))
        with near.entered():
            yield far, near, stack.enter_context(Remote(RemoteJoiner, donor.call("ticket"), "off"))


def lossy_link(settings: Settings) -> Iterator[Result]:
    for loss in (0, 0.001, 0.01):
        with _pair(Link(MBIT, MBIT, DELAY_MS, loss), BBR_ALLOWED, settings.size) as (far, _, joiner):
            speed, counters = joiner.call("speed", settings.runs), tcp_counters(far)
        yield Result(f"{2 * DELAY_MS} ms, {loss:.1%} loss", 8 * speed, "the link", MBIT, "Mbit/s", at_least=0.9)
        if not loss:
            again, sent = counters["RetransSegs"] / 1000, counters["OutSegs"] / 1000
            yield Result("retransmitted", again, "sent", sent, "k segments", at_most=0.03)


def bbr_refused(settings: Settings) -> Iterator[Result]:
    for mbit, loss, size, target in REFUSED:
        with _pair(Link(mbit, mbit, DELAY_MS, loss), BBR_REFUSED, min(size, settings.size)) as (_, _, joiner):
            speed = joiner.call("speed", settings.runs)
        yield Result(f"{mbit} Mbit/s, {loss:.1%} loss", 8 * speed, "the link", mbit, "Mbit/s", at_least=target / mbit)


class HiddenPeer:
    """Either end of a fetch between two homes."""

    def __init__(self, relay: str | None) -> None:
        self._node = Node(relay=relay, compression="off")

    def publish(self, size: int) -> tuple[str, object]:
        self._node.publish(state := random_state(size))
        return self._node.ticket, digest(state)

    def speed(self, ticket: str, expected: object, path: str) -> float:
        learner.forget()
        began = time.perf_counter()
        got = self._node.fetch(ticket)
        seconds = time.perf_counter() - began
        if digest(got.state) != expected or got.report.reused_bytes or got.report.sources[0].path != path:
            raise AssertionError(f"the state did not come whole over a {path} path: {got.report}")
        return got.report.total_bytes / seconds / MB


def behind_nat(settings: Settings) -> Iterator[Result]:
    """The lossiest of the links where BBR is refused, on the relay too."""
    (mbit, loss, size, _), target = REFUSED[1], BEHIND_NAT_MBIT
    paths: dict[str, Nat] = {"punched": "cone", "relayed": "symmetric"}
    for path, nat in paths.items():
        with new_lab(GLOBAL_LOOKING_NET) as lab, contextlib.ExitStack() as stack:
            relay, _ = stack.enter_context(running_relay(lab.host("relay", congestion=BBR_REFUSED).argv(), ":7100"))
            with lab.host("donor", nat=[nat], link=Link(mbit, mbit, DELAY_MS, loss), congestion=BBR_REFUSED).entered():
                donor = stack.enter_context(Remote(HiddenPeer, relay))
            with lab.host("joiner", nat=[nat], congestion=BBR_REFUSED).entered():
                joiner = stack.enter_context(Remote(HiddenPeer, None))
            offer = donor.call("publish", min(size, settings.size))
            speed = statistics.median(joiner.call("speed", *offer, path) for _ in range(settings.runs))
        yield Result(f"{path}, {loss:.0%} loss", 8 * speed, "the link", mbit, "Mbit/s", at_least=target / mbit)


def other_traffic(settings: Settings) -> Iterator[Result]:
    """The plain stream runs the host's default, BBR, which keeps a shorter queue than cubic."""
    size = min(HOME_SIZE, settings.size)
    with _pair(HOME, "bbr", size) as (far, near, joiner):
        plain, plain_rate = _round_trip_during(far, near, lambda: joiner.call("plain", size))
        fetch, rate = _round_trip_during(far, near, lambda: joiner.call("speed", 1))
    yield Result("round trip in a fetch", fetch, "in a plain stream", plain, "ms", at_most=1.5)
    yield Result("that fetch", 8 * rate, "that stream", 8 * plain_rate, "Mbit/s")
    with _pair(HOME, BBR_REFUSED, size) as (far, near, joiner):
        fetch, rate = _round_trip_during(far, near, lambda: joiner.call("speed", 1))
    yield Result("the same, BBR refused", fetch, "in a plain stream", plain, "ms")
    yield Result("that fetch", 8 * rate, "that stream", 8 * plain_rate, "Mbit/s")


def _round_trip_during(far: Host, near: Host, work: Callable[[], Any]) -> tuple[float, Any]:
    """The median milliseconds that a datagram takes there and back while the work runs, and the work's result."""
    with far.entered():
        echo = socket.socket(type=socket.SOCK_DGRAM)
    with near.entered():
        probe = socket.socket(type=socket.SOCK_DGRAM)
    done, times = threading.Event(), []

    def ping() -> None:
        while not done.wait(PING_S):
            with contextlib.suppress(TimeoutError):
                probe.sendto(repr(time.perf_counter()).encode(), echo.getsockname())
                echo.sendto(*echo.recvfrom(64))
                sent_at = float(probe.recv(64))
                times.append(1000 * (time.perf_counter() - sent_at))

    with echo, probe:
        echo.bind((far.ip, 0))
        for sock in (echo, probe):
            sock.settimeout(1)
        (pinging := threading.Thread(target=ping)).start()
        try:
            result = work()
        finally:
            done.set()
            pinging.join()
    return statistics.median(times), result


def slow_line(settings: Settings) -> Iterator[Result]:
    seen: list[tuple[float, int]] = []
    with Node(listen="127.0.0.1:0", upload_limit=SLOW_LINE) as donor, Node(listen=None, compression="off") as joiner:
        donor.publish(state := random_state(min(SLOW_SIZE, settings.size)))
        got = joiner.fetch(donor.ticket, progress=lambda progress: seen.append((time.monotonic(), progress.done_bytes)))
    if digest(got.state) != digest(state):
        raise AssertionError("what arrived differs from what was sent")
    moves = [next(group)[0] for _, group in itertools.groupby(seen, key=lambda entry: entry[1])]
    still = max(later - earlier for earlier, later in itertools.pairwise([*moves, seen[-1][0]]))
    yield Result("progress stands still", still, "the limit", 2, "s", at_most=1)
    yield Result(
        "on the wire", got.report.wire_bytes / MB, "the state", got.report.total_bytes / MB, "MB", at_most=1.01
    )
