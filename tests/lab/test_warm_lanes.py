"""Lanes to a far peer outlive a fetch, within bounds."""

import pytest

from netlab import Link
from p2psync import UnreachableError
from p2psync._fetch import line
from p2psync._node import api
from p2psync._serve import admission
from tests.support import wait_until

pytestmark = pytest.mark.lab


@pytest.fixture
def far(internet):
    """A donor without BBR, to which a fetch opens about twenty lanes."""
    site = internet.site(link=Link(100, 100, delay_ms=30), congestion="lock cubic")
    return internet.donor(site, 2), site


@pytest.fixture
def home(internet):
    site = internet.site(link=None, congestion="lock cubic")
    return lambda: internet.node(site, listen=None)


def test_the_next_fetch_dials_nothing_and_counts_only_its_own_bytes(internet, far, home):
    (donor, site), joiner = far, home()
    donor.publish({"step": 1}, name="small")
    assert internet.path_of(joiner.fetch(donor.ticket)) == "direct"
    [session] = api.of(donor).server._sessions.values()
    wait_until(lambda: not any(worker.load.sent for worker in session.channel.workers))  # copies of its last pieces
    site.nft("table inet shut {\nchain in { type filter hook input priority 0; tcp flags == syn drop; }\n}")
    got = joiner.fetch(donor.ticket, name="small")
    assert got.state == {"step": 1}
    assert got.report.wire_bytes < 20_000  # of 2 MiB before. Each lane may greet late, or be asked for a sign of life


def test_a_fetch_that_follows_at_once_does_not_dial_the_relay_again(internet, monkeypatch):
    monkeypatch.setattr(line, "_RELAYED_WARM_S", 60)
    sites = [internet.site("symmetric", link=Link(100, 100, delay_ms=30)) for _ in range(2)]
    donor, joiner = internet.donor(sites[0], 1, relay=internet.relay().ticket), internet.node(sites[1], listen=None)
    donor.publish({"step": 1}, name="small")
    assert internet.path_of(joiner.fetch(donor.ticket)) == "relayed"
    sites[1].nft("table inet shut {\nchain out { type filter hook output priority 0; tcp flags == syn drop; }\n}")
    assert joiner.fetch(donor.ticket, name="small").state == {"step": 1}


def test_they_close_after_a_while_and_with_the_node(far, home, monkeypatch):
    (donor, _), joiner = far, home()
    joiner.fetch(donor.ticket)
    assert not api.of(donor).is_idle
    joiner.close()
    wait_until(lambda: api.of(donor).is_idle)
    monkeypatch.setattr(line, "_WARM_S", 0)
    home().fetch(donor.ticket)
    wait_until(lambda: api.of(donor).is_idle)


def test_a_donor_that_has_gone_since_is_reported_as_on_first_contact(far, home):
    (donor, _), joiner = far, home()
    joiner.fetch(ticket := donor.ticket)
    donor.close()
    with pytest.raises(UnreachableError, match="the port is closed"):
        home().fetch(ticket)  # by the end of this, the news has travelled
    with pytest.raises(UnreachableError, match="the port is closed"):
        joiner.fetch(ticket)


def test_lanes_that_have_died_in_silence_do_not_cost_a_stall_timeout(internet, far):
    donor, site = far
    joiner = internet.node(internet.site(link=None, congestion="lock cubic"), listen=None, stall_timeout=3000)
    joiner.fetch(donor.ticket)
    ports = [line.split()[3].rpartition(":")[2] for line in site.run("ss", "-tnH", "state", "established").splitlines()]
    rule = f"tcp sport {{ {', '.join(ports)} }} drop;"
    site.nft(f"table inet shut {{\nchain in {{ type filter hook input priority 0; {rule} }}\n}}")
    assert internet.path_of(joiner.fetch(donor.ticket, timeout=100)) == "direct"


def test_they_give_way_to_a_receiver_that_is_fetching(internet, far, home, monkeypatch):
    donor, _ = far
    monkeypatch.setattr(admission, "MAX_LANES", 2)
    monkeypatch.setattr(line, "_WARM_S", float("inf"))
    home().fetch(donor.ticket)
    assert internet.path_of(home().fetch(donor.ticket, timeout=60)) == "direct"
