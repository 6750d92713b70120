"""Each pair of sites gets the best path that its NATs allow."""

import contextlib
import socket
import threading

import pytest
import trio

from netlab import Link
from p2psync import UnreachableError
from p2psync._net.dial.paths import PathDialer
from p2psync._node import api
from p2psync._wire.messages import Attach, Got
from p2psync._wire.ticket import parse_ticket
from tests.lab.sites import bytes_sent, separated
from tests.net.support import Transfer
from tests.support import MIB, wait_until

pytestmark = pytest.mark.lab

# Eight seconds of the link. The relay carries the first one or two, and what has been requested by then.
SIZE = 40


def connections_between(site, other):
    return len(site.run("ss", "-Htn", "state", "established", "dst", other.public_ip).splitlines())


@pytest.mark.parametrize(
    ("donor_nat", "joiner_nat", "options", "path"),
    [
        (["symmetric"], [], {}, "reversed"),
        (["cone"], ["cone", "cone"], {}, "punched"),
        (["cone"], ["cone"], {"rst": True}, "punched"),
        (["symmetric"], ["symmetric"], {"ipv6": True}, "punched"),
    ],
    ids=["reversed", "two NATs", "resets", "IPv6 firewalls"],
)
def test_a_fetch_leaves_the_relay_for_several_better_lanes(internet, monkeypatch, donor_nat, joiner_nat, options, path):
    relay = internet.relay(upload_limit=2 * MIB)  # which leaves time for a few punches that miss
    home, away = internet.site(*donor_nat, **options), internet.site(*joiner_nat, **options)
    donor, under_way = internet.donor(home, SIZE, relay=relay.ticket), threading.Event()
    keep_trying = PathDialer._keep_trying

    async def once_under_way(*args):
        await trio.to_thread.run_sync(under_way.wait, 60, abandon_on_cancel=True)
        await keep_trying(*args)

    monkeypatch.setattr(PathDialer, "_keep_trying", once_under_way)
    transfer = Transfer(internet.node(away), donor.ticket)
    transfer.reach(MIB)
    under_way.set()
    other = f"[{away.ip6}]" if away.ip6 else away.public_ip
    wait_until(lambda: len(home.run("ss", "-Htn", "state", "established", "dst", other).splitlines()) >= 3)
    got = transfer.result()
    assert internet.path_of(got) == path
    assert bytes_sent(relay.site) > MIB
    assert got.report.wire_bytes < 1.5 * SIZE * MIB  # it did not start over


def test_symmetric_nats_stay_on_the_relay(internet):
    relay = internet.relay()
    donor = internet.donor(internet.site("cone", "symmetric"), 8, relay=relay.ticket)
    assert internet.path_of(internet.node(internet.site("symmetric")).fetch(donor.ticket)) == "relayed"


def test_a_public_donor_costs_its_relay_nothing(internet):
    relay = internet.relay()
    donor = internet.donor(internet.site(), 8, relay=relay.ticket)
    assert internet.path_of(internet.node(internet.site("symmetric")).fetch(donor.ticket)) == "direct"
    assert bytes_sent(relay.site) < 4 * MIB


def test_an_open_port_is_found_without_announce(internet):
    relay = internet.relay()
    cloud = internet.site("symmetric", ports={7000: 7000})
    donor = internet.donor(cloud, SIZE, relay=relay.ticket, listen=":7000")
    assert internet.path_of(internet.node(internet.site("symmetric")).fetch(donor.ticket)) == "direct"


def test_a_fetch_returns_to_the_relay_when_its_path_dies(internet):
    relay, home, away = internet.relay(), internet.site("cone"), internet.site("cone")
    donor = internet.donor(home, SIZE, relay=relay.ticket)
    transfer = Transfer(internet.node(away), donor.ticket)
    wait_until(lambda: connections_between(home, away) >= 4)
    transfer.reach(SIZE * MIB / 2)
    before = bytes_sent(relay.site)
    with separated(home, away):
        internet.path_of(transfer.result())
    assert bytes_sent(relay.site) > before + MIB


def test_a_path_that_passes_handshakes_and_no_data_gives_way_to_the_relay(internet):
    relay, cloud, away = internet.relay(), internet.site(), internet.site("cone")
    donor = internet.donor(cloud, 4, relay=relay.ticket)
    with separated(cloud, away, above_bytes=1000):
        assert internet.path_of(internet.node(away, stall_timeout=10).fetch(donor.ticket)) == "relayed"


def test_a_punched_fetch_outlives_its_relay(internet):
    relay, home, away = internet.relay(), internet.site("cone"), internet.site("cone")
    donor = internet.donor(home, SIZE, relay=relay.ticket)
    transfer = Transfer(internet.node(away), donor.ticket)
    wait_until(lambda: connections_between(home, away) >= 4)
    transfer.reach(SIZE * MIB / 3)
    relay.close()
    assert internet.path_of(transfer.result()) == "punched"


def test_a_container_announces_the_port_that_its_provider_forwards(internet, monkeypatch):
    container = internet.site("cone", ports={41234: 7000})
    monkeypatch.setenv("PUBLIC_IPADDR", container.public_ip)
    monkeypatch.setenv("VAST_TCP_PORT_7000", "41234")
    donor = internet.donor(container, 1, listen=":7000")
    assert internet.path_of(internet.node(internet.site("symmetric")).fetch(donor.ticket)) == "direct"


def test_a_tunnel_introduces_two_nats_that_have_no_relay(internet):
    """As hivemind's libp2p stream does. A pair of sockets stands in for the stream."""
    home, away = internet.site("cone"), internet.site("cone")
    donor, joiner = internet.donor(home, 1), internet.node(away)
    for node, site in [(donor, home), (joiner, away)]:
        node._engine.network.note_outside_host(site.public_ip)

    async def open_stream():
        near, far = socket.socketpair()
        admit = lambda _: donor._engine.listener.admit(far, "the stream", "tunnel")  # noqa: E731
        threading.Thread(target=donor._portal.call, args=(admit,), daemon=True).start()
        return near

    dialer = joiner._engine.network.dialer(parse_ticket(donor.ticket), tunnel=open_stream)
    first = joiner._portal.call(lambda _: dialer.dial())
    wait_until(lambda: dialer.has_better_than(first))
    second = joiner._portal.call(lambda _: dialer.dial())
    first.close()
    second.close()
    assert (first.path, second.path) == ("tunnel", "punched")


def test_the_error_gives_a_reason_for_every_path(internet):
    relay, home = internet.relay(), internet.site("cone")
    donor = internet.donor(home, 1, relay=relay.ticket)
    relay.close()
    with pytest.raises(UnreachableError) as caught:
        internet.node(internet.site("cone"), stall_timeout=1).fetch(donor.ticket)
    _, direct, relayed, others = str(caught.value).split("\n  - ")
    assert direct.startswith(f"direct: {home.ip}:")
    assert relayed.startswith("relayed: relay ") and f"{relay.site.ip}:7100 refused the connection" in relayed
    assert others.startswith("reversed and punched: not tried")


def test_a_reachable_peer_tells_a_node_where_it_is_seen_from(internet):
    home = internet.site("cone")
    node = internet.node(home)
    node.connect(internet.node(internet.site()).ticket)
    assert api.of(node).network.local.outside_hosts == (home.public_ip,)


def test_an_idle_punched_lane_shows_no_queue(internet):
    """The kernel's shortest round trip is far too short where both ends dial at once."""
    donor = internet.donor(internet.site("cone", link=Link(delay_ms=30)), 1, relay=internet.relay().ticket)
    core = api.of(internet.node(internet.site("cone")))

    async def punched():
        with contextlib.closing(core.dialer(parse_ticket(donor.ticket))) as dialer:
            while (lane := await dialer.dial()).path != "punched":
                lane.close()
            return lane

    with contextlib.closing(core.run(punched)) as lane:
        lane.patience, queues = 30, []
        for message in [Attach(bytes(8)), *[Got(0, ask=True)] * 44]:
            lane.send(message)
            lane.receive()
            queues.append(lane.queue)
        assert min(queues[30:]) < lane.round_trip / 4
