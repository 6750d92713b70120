"""Fetches between hosts of the lab, each side a process in its own namespace."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from bench.states import digest, random_state
from netlab import Link
from p2psync import Node, StalledError, UnreachableError
from p2psync._cli.bench.process import Remote
from p2psync._store.snapshot import Snapshot
from tests.support import wait_until

pytestmark = pytest.mark.lab

SIZE = 12_000_000
# Slow enough that most of the state is still to come when the first chunks have arrived.
SLOW = Link(up_mbit=40, down_mbit=40, delay_ms=5)
# Leaves seconds in which to begin a fault.
CRAWLING = Link(up_mbit=12, down_mbit=12, delay_ms=5)


class Peer:
    def __init__(self, options):
        self._node = Node(**options)

    def publish(self):
        state = random_state(SIZE)
        self._node.publish(state)
        return self._node.ticket, digest(state)

    def get(self, name):
        return getattr(self._node, name)

    def fetch(self, ticket, marker=None):
        def watch(progress):
            if marker and progress.done_bytes > SIZE / 4:
                marker.touch()

        got = self._node.fetch(ticket, progress=watch)
        return digest(got.state), got.report


@pytest.fixture
def start(lab):
    with contextlib.ExitStack() as stack:

        def start(host, **options):
            with host.entered():
                return stack.enter_context(Remote(Peer, options))

        yield start


@contextlib.contextmanager
def fetch_under_way(joiner, ticket, marker):
    """Yields a fetch's future once a quarter of the state has arrived."""
    with ThreadPoolExecutor() as pool:
        future = pool.submit(joiner.call, "fetch", ticket, marker)
        while not marker.exists():
            assert not wait([future], timeout=0.01).done, future.result()
        yield future


def test_the_default_listen_serves_ipv4_and_ipv6(lab, start):
    host = lab.host("donor", ipv6=True)
    donor = start(host)
    joiner = start(lab.host("joiner", ipv6=True), key=donor.call("get", "key"))
    ticket, expected = donor.call("publish")
    addresses = donor.call("get", "addresses")
    port = addresses[0].rpartition(":")[2]
    for address in (f"{host.ip}:{port}", f"[{host.ip6}]:{port}"):
        assert address in addresses
        assert joiner.call("fetch", address)[0] == expected
    assert joiner.call("fetch", ticket)[0] == expected


def test_a_ticket_works_where_only_ipv6_does(lab, start):
    home = lab.host("joiner", nat=["cone"], ipv6=True)
    home.iproute("route del default")
    donor, joiner = start(lab.host("donor", ipv6=True)), start(home)
    ticket, expected = donor.call("publish")
    assert joiner.call("fetch", ticket)[0] == expected


def test_a_joiner_behind_nat_reaches_a_container_by_its_announced_port(lab, start):
    container = lab.host("donor", nat=["cone"], ports={41234: 7000})
    announced = start(container, listen="0.0.0.0:7000", announce=f"{container.public_ip}:41234")
    hidden = start(container)
    joiner = start(lab.host("joiner", nat=["cone", "symmetric"]), stall_timeout=3)
    ticket, expected = announced.call("publish")
    assert joiner.call("fetch", ticket)[0] == expected
    with pytest.raises(UnreachableError, match=container.ip):
        joiner.call("fetch", hidden.call("publish")[0])


def test_a_lossy_distant_link_delivers_the_same_bits(lab, start):
    link = Link(up_mbit=100, down_mbit=100, delay_ms=50, loss=0.01)
    donor, joiner = start(lab.host("donor", link=link, congestion="cubic")), start(lab.host("joiner"))
    ticket, expected = donor.call("publish")
    assert joiner.call("fetch", ticket)[0] == expected


def test_a_fetch_outlasts_a_short_blackout(lab, start, tmp_path):
    host = lab.host("donor", link=CRAWLING)
    donor, joiner = start(host), start(lab.host("joiner", nat=["cone"]))
    ticket, expected = donor.call("publish")
    with fetch_under_way(joiner, ticket, tmp_path / "marker") as future:
        with host.blackhole(), pytest.raises(TimeoutError):
            future.result(timeout=3)
        host.shape(SLOW)
        assert future.result()[0] == expected


def test_a_lasting_blackout_stalls_and_the_next_fetch_resumes(lab, start, tmp_path):
    host = lab.host("donor", link=CRAWLING)
    donor, joiner = start(host), start(lab.host("joiner"), stall_timeout=3)
    ticket, expected = donor.call("publish")
    with fetch_under_way(joiner, ticket, tmp_path / "marker") as future, host.blackhole():
        error = future.exception()
    assert isinstance(error, StalledError)
    assert "3 s" in str(error) and "12.0 MB" in str(error)
    host.shape(SLOW)
    arrived, report = joiner.call("fetch", ticket)
    assert arrived == expected
    assert 0 < report.reused_bytes < SIZE


def test_lanes_to_a_far_peer_are_dialled_while_it_hashes(lab, monkeypatch):
    far, near = lab.host("donor", link=Link(delay_ms=50)), lab.host("joiner")
    hashed, seal = threading.Event(), Snapshot.compute_hashes
    monkeypatch.setattr(Snapshot, "compute_hashes", lambda *args: (hashed.wait(60), seal(*args)))
    with far.entered(), Node(listen=f"{far.ip}:0") as donor, near.entered(), Node(listen=None) as joiner:
        donor.publish(state := random_state(SIZE))
        with ThreadPoolExecutor(1) as threads:
            fetching = threads.submit(joiner.fetch, donor.ticket)
            try:
                wait_until(lambda: len(far.run("ss", "-Htn", "state", "established").splitlines()) >= 4)
            finally:
                hashed.set()
            assert digest(fetching.result().state) == digest(state)
