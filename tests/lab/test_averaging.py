"""Members that average over real links: behind NAT, on a full line, and through outages."""

import pytest
import torch

import p2psync
from netlab import Link
from tests.averaging.members import INPUTS, Trainee, finish
from tests.support import wait_until

pytestmark = pytest.mark.lab


@pytest.fixture
def member(internet, stack):
    def make(site, other=None, node=None, **options):
        trainee = Trainee(internet.node(site, **node or {}), other and other.node.ticket, pause=0.02, **options)
        stack.callback(trainee.stop)
        return trainee.start()

    return make


def said(caplog, words):
    return sum(words in record.getMessage() for record in caplog.records)


def test_two_homes_that_cannot_reach_each_other_average_through_a_third(internet, member):
    rented = member(internet.site())
    homes = [member(internet.site("symmetric"), rented) for _ in range(2)]
    homes[0].await_rounds(rented, *homes, count=5)
    finish(rented, *homes)


def test_rounds_that_fill_a_slow_line_lose_no_member(internet, member, caplog):
    def wide():
        return torch.nn.Sequential(torch.nn.Linear(INPUTS, 30_000), torch.nn.Linear(30_000, 4))

    def site():
        return internet.site(link=Link(up_mbit=100, down_mbit=100, delay_ms=10))

    sites, options = [site(), site()], {"node": {"stall_timeout": 3, "compression": "off"}, "lr": 1e-5}
    one = member(sites[0], model=wide(), average=p2psync.Averaging(lossless=True), **options)
    other = member(sites[1], one, model=wide(), **options)
    for each in sites:  # one offer now takes longer than the stall timeout
        each.shape(Link(up_mbit=10, down_mbit=10, delay_ms=10, queue_ms=500))
    other.await_rounds(one, other, count=1)
    assert other.sync.last_round.totals.sent_bytes > 4e6
    assert not said(caplog, "averaging:")


def test_a_member_is_taken_back_after_a_short_outage_and_after_a_long_one(internet, member, caplog):
    sites, options = [internet.site(), internet.site("cone")], {"node": {"stall_timeout": 6}}
    one = member(sites[0], **options)
    other = member(sites[1], one, **options)
    other.await_rounds(one, other)
    sites[1].reset_connections()
    other.await_rounds(one, other, count=5)
    assert not said(caplog, "averaging:")
    with sites[1].blackhole():
        steps = other.sync.step
        wait_until(lambda: said(caplog, "is alone now") == 2)
        assert other.sync.step > steps + 10
    other.await_rounds(one, other)
    assert said(caplog, "fetches their state") == 1
    finish(one, other)
