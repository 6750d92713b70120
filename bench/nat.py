"""Every kind of host against every other, and what a relay carries and holds."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from bench.lab import new_lab
from bench.results import MB, Result, Settings, Unavailable, medians
from bench.states import digest, random_state
from netlab import GLOBAL_LOOKING_NET, Lab, Link
from netlab.__main__ import KINDS
from p2psync import Node, SyncError
from p2psync._net.connection import DETOURS
from p2psync._net.control.rpc_channel import KEEPALIVE_S
from p2psync._net.dial.initiator import Initiator
from p2psync._net.relay.client import RelayClient
from p2psync._net.relay.registration import Registration
from p2psync._wire.messages import Attach
from p2psync._wire.ticket import parse_ticket

# Every site has this link, the relay's too, so any two hosts are 40 ms apart.
LINK = Link(up_mbit=200, down_mbit=200, delay_ms=10)
PAIRS = list(itertools.product(KINDS, repeat=2))
TRIES = 20
# All nodes share one interpreter, so many more would measure the wait for its lock.
TRIES_AT_ONCE = 5
# A try fails if it has no lane that avoids the relay by then.
TRY_S = 5.0
# A fetch of this much ends within one round trip of its first byte.
FIRST_BYTES = 8000
# Ten seconds of the link. The handshakes and the ramp-up count against the figure.
MAX_RELAYED_SIZE = 250 * MB
IDLE_PEERS = 1000

REACHABLE = {"public", "container", "upnp"}
PUNCHABLE = {"cone", "rst"}


def can_avoid_the_relay(donor: str, joiner: str) -> bool:
    return bool({donor, joiner} & REACHABLE) or {donor, joiner} <= PUNCHABLE


def matrix(settings: Settings) -> Iterator[Result]:
    tries = [pair for n in range(TRIES) for pair in PAIRS if n == 0 or can_avoid_the_relay(*pair)]
    paths: dict[tuple[str, str], list[str]] = {pair: [] for pair in PAIRS}
    with _every_kind() as (donors, joiners), ThreadPoolExecutor(TRIES_AT_ONCE) as pool:
        found = pool.map(lambda pair: _best_path(donors[pair[0]], joiners[pair[1]]), tries)
        for pair, path in zip(tries, found, strict=True):
            paths[pair].append(path)
    _show(paths)
    worst = min(_successes(paths[pair]) for pair in PAIRS if can_avoid_the_relay(*pair))
    yield Result("off the relay, worst", worst, "all", TRIES, "tries", at_least=0.95)


def first_byte(settings: Settings) -> Iterator[Result]:
    with _every_kind() as (donors, joiners):
        seconds = [_small_fetch(donors[donor], joiners[joiner]) for donor, joiner in PAIRS]
    times = [1000 * one for one in seconds if one is not None]
    yield Result("pairs that complete", len(times), "all", len(PAIRS), "pairs", at_least=1)
    yield Result("first byte, slowest", max(times), "the limit", 2000, "ms", at_most=1)
    yield Result("first byte, fastest", min(times), "a round trip", 4 * LINK.delay_ms, "ms")


@contextlib.contextmanager
def _every_kind() -> Iterator[tuple[dict[str, Node], dict[str, Node]]]:
    """A donor and a joiner of each kind. Only the donors are given the relay."""
    with _lab() as (lab, relay, stack):
        donors = {kind: _node(lab, stack, f"donor_{kind}", kind, relay=relay) for kind in KINDS}
        for donor in donors.values():
            donor.publish({})
        yield donors, {kind: _node(lab, stack, f"joiner_{kind}", kind) for kind in KINDS}


def _successes(paths: list[str]) -> int:
    return sum(path not in (*DETOURS, "failed") for path in paths)


def relay_throughput(settings: Settings) -> Iterator[Result]:
    with _lab() as (lab, relay, stack):
        donor = _node(lab, stack, "donor", "symmetric", relay=relay, keep_versions=1)
        joiner = _node(lab, stack, "joiner", "symmetric")

        def speed() -> float:
            donor.publish(state := random_state(min(settings.size, MAX_RELAYED_SIZE)))
            got = joiner.fetch(donor.ticket)
            if digest(got.state) != digest(state) or got.report.reused_bytes or got.report.sources[0].path != "relayed":
                raise AssertionError(f"the relay did not carry the whole state: {got.report}")
            return 8 * got.report.total_bytes / got.report.seconds / MB

        (rate,) = medians(settings.runs, speed)
    yield Result("through a relay", rate, "the link", LINK.up_mbit, "Mbit/s", at_least=0.8)


def idle_peers(settings: Settings) -> Iterator[Result]:
    async def register_and_wait(ticket: str, relay: psutil.Process) -> int:
        async with trio.open_nursery() as nursery:
            for _ in range(IDLE_PEERS):
                client = RelayClient(
                    Initiator(parse_ticket(ticket), X25519PrivateKey.generate(), b"", 10), lambda *_: None
                )
                nursery.start_soon(Registration(client, lambda sock: sock.close(), KEEPALIVE_S).run)
                await trio.sleep(0.003)
            await trio.sleep(3 * KEEPALIVE_S)
            held = sum(connection.status == psutil.CONN_ESTABLISHED for connection in relay.net_connections())
            resident: int = relay.memory_info().rss
            nursery.cancel_scope.cancel()
        if held != IDLE_PEERS:
            raise AssertionError(f"the relay holds {held} connections")
        return resident

    with running_relay([], "127.0.0.1:0") as (ticket, pid):
        resident = trio.run(register_and_wait, ticket, psutil.Process(pid))
    yield Result(f"a relay of {IDLE_PEERS:,} peers", resident / MB, "the limit", 200, "MB", at_most=1)


@contextlib.contextmanager
def running_relay(prefix: list[str], listen: str) -> Iterator[tuple[str, int]]:
    command = [*prefix, sys.executable, "-m", "p2psync", "relay", "--listen", listen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout is not None
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.terminate()


@contextlib.contextmanager
def _lab() -> Iterator[tuple[Lab, str, contextlib.ExitStack]]:
    with new_lab(GLOBAL_LOOKING_NET) as lab, contextlib.ExitStack() as stack:
        ticket, _ = stack.enter_context(running_relay(lab.host("relay", link=LINK, congestion="cubic").argv(), ":7100"))
        yield lab, ticket, stack


def _node(lab: Lab, stack: contextlib.ExitStack, name: str, kind: str, **options: Any) -> Node:
    """In this process. Its thread, and so its sockets, stay in the host's namespace."""
    if kind == "upnp" and not shutil.which("miniupnpd"):
        raise Unavailable("the matrix needs the package miniupnpd-nftables")
    host = lab.host(name, link=LINK, congestion="cubic", **KINDS[kind])
    announce = [f"{host.public_ip}:{port}" for port in KINDS[kind].get("ports", ())]
    with host.entered():
        return stack.enter_context(Node(listen=":7000", announce=announce, port_mapping=kind == "upnp", **options))


def _small_fetch(donor: Node, joiner: Node) -> float | None:
    donor.publish(state := random_state(FIRST_BYTES))
    began = time.monotonic()
    try:
        got = joiner.fetch(donor.ticket)
    except SyncError:
        return None
    return time.monotonic() - began if digest(got.state) == digest(state) else None


def _best_path(donor: Node, joiner: Node) -> str:
    """Dial as a new fetch does, take a better lane if one turns up, and see that the donor answers on it."""

    async def attempt(_: object) -> str:
        with contextlib.ExitStack() as stack, trio.move_on_after(TRY_S):
            dialer = stack.enter_context(contextlib.closing(joiner._core.dialer(parse_ticket(donor.ticket))))
            lane = stack.enter_context(contextlib.closing(await dialer.dial()))
            if lane.path in DETOURS:
                while not dialer.has_better_than(lane):
                    await trio.sleep(0.05)
                lane = stack.enter_context(contextlib.closing(await dialer.dial()))
            lane.send(Attach(bytes(8)))
            return lane.path if isinstance(await lane.run(lane.receive), Attach) else "failed"
        return "relayed"

    try:
        return joiner._portal.call(attempt)
    except SyncError:
        return "failed"


def _show(paths: dict[tuple[str, str], list[str]]) -> None:
    cells = {pair: f"{statistics.mode(found)} {_successes(found)}/{len(found)}" for pair, found in paths.items()}
    for row in [["donor \\ joiner", *KINDS], *([donor, *(cells[donor, j] for j in KINDS)] for donor in KINDS)]:
        print("".join(f"{word:<16}" for word in row).rstrip(), flush=True)
