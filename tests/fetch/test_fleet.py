"""Many followers, and joiners that seed."""

from unittest import mock

import pytest
import torch

import p2psync
from p2psync._channel.coder import Coder
from p2psync._fetch.head_start import EVERYTHING, HeadStart, Neighbour
from p2psync._serve.tracker import PROMPT_S, Tracker
from tests.fetch.support import SIZE, blank, nudge, weights
from tests.support import MIB, assert_same, noise, wait_until


@pytest.fixture
def patient(monkeypatch):
    """On a loaded machine a neighbour can take longer than the head start that it gets."""
    for name in ("_fetch.head_start.PROMPT_S", "_fetch.head_start._GREETING_S", "_serve.tracker.PROMPT_S"):
        monkeypatch.setattr(f"p2psync.{name}", 30)


@pytest.fixture
def encodings():
    with mock.patch.object(Coder, "encode", autospec=True, side_effect=Coder.encode) as encode:
        yield encode


def follower(node, donor, **options):
    versions = node.follow(donor.ticket, into=blank(), **options)
    next(versions)
    return versions


def from_donor(got):
    return got.report.sources[0].wire_bytes


def settled(donor, *steps):
    wait_until(lambda: sorted(one.step for one in donor.receivers() if one.step is not None) == sorted(steps))


def test_an_idle_follower_costs_the_others_nothing_and_catches_up_by_deltas(donor, make_node):
    donor.publish(state := weights())
    fast, idle = (follower(make_node(listen=None), donor) for _ in range(2))
    for step in range(1, 7):
        settled(donor, 0, step - 1)
        donor.publish(nudge(state, step), step=step)
        assert next(fast).report.wire_bytes < SIZE / 50
    assert [snapshot.step for snapshot in donor._engine.catalog.snapshots("default")] == [5, 6]
    got = next(idle)
    assert got.step == 6 and got.report.wire_bytes < 6 * SIZE / 50
    assert_same(got.state, state)


def test_deltas_lead_on_from_a_version_that_no_other_follower_came_by(donor, make_node):
    donor.publish(state := weights())
    idle = follower(make_node(listen=None), donor)
    settled(donor, 0)
    donor.publish(nudge(state, 1), step=1)
    late = follower(make_node(listen=None), donor)
    settled(donor, 0, 1)
    with donor._engine.server._deltas._bridging:
        late.close()
    for step in range(2, 5):
        donor.publish(nudge(state, step), step=step)
    got = next(idle)
    assert got.report.wire_bytes < 4 * SIZE / 50
    assert_same(got.state, state)


@pytest.mark.parametrize("share", [0.01, 2])
def test_each_delta_is_encoded_once(encodings, make_node, share):
    donor = make_node(compression="on")
    donor.publish(state := weights())
    followers = [follower(make_node(listen=None), donor) for _ in range(3)]
    donor.publish(nudge(state, 1, share), step=1)
    encodings.reset_mock()
    for versions in followers:
        assert_same(next(versions).state, state)
    assert encodings.call_count == len(donor._engine.catalog.snapshots("default")[-1].hashes)


@pytest.mark.parametrize("share", [0.01, 1e-6])
def test_followers_pass_deltas_on(patient, donor, make_node, stack, monkeypatch, share):
    monkeypatch.setattr("p2psync._fetch.swarm.DONOR_GOSSIP_S", 30)  # or a slow first follower meets the others too
    donor.publish(state := weights())
    targets = [blank() for _ in range(4)]
    fleet = [stack.enter_context(make_node().subscribe(donor.ticket, into=into)) for into in targets]
    for step in range(3):
        assert all(updates.wait(60) for updates in fleet)
        reports = [updates.apply().report for updates in fleet]
        assert_same(targets, [state] * 4)
        if step:
            assert sum(any(source.wire_bytes for source in report.sources[1:]) for report in reports) == 3
            assert sum(report.sources[0].wire_bytes > 2500 for report in reports) <= 1
        donor.publish(nudge(state, step, share), step=step + 1)


def test_a_follower_whose_neighbour_has_gone_fetches_from_the_donor(patient, donor, make_node):
    donor.publish(state := weights())
    first, second = follower(neighbour := make_node(), donor), follower(make_node(), donor)
    donor.publish(nudge(state, 1), step=1)
    next(first)
    neighbour.close()
    assert_same(next(second).state, state)


@pytest.mark.parametrize("kind", ["new state", "into", "cache_dir"])
def test_later_joiners_find_a_seed_through_the_donor(patient, donor, make_node, tmp_path, kind):
    donor.publish(state := {"w": noise(6)})
    seed = make_node(cache_dir=tmp_path if kind == "cache_dir" else None)
    got = seed.fetch(donor.ticket, seed=True, into={"w": torch.zeros_like(state["w"])} if kind == "into" else None)
    got.state["w"].zero_()  # it is the caller's
    settled(donor, 0)
    later = make_node(listen=None).fetch(donor.ticket)
    assert_same(later.state, state)
    assert from_donor(later) < 2000 and not any(source.error for source in later.report.sources)
    with pytest.raises(p2psync.NoStateError):
        make_node(listen=None).fetch(seed.ticket)
    seed.unpublish()
    assert from_donor(make_node(listen=None).fetch(donor.ticket)) > 6 * MIB


def test_a_seed_serves_only_those_who_came_with_its_key_and_outlasts_the_donors_memory(
    patient, donor, make_node, monkeypatch
):
    monkeypatch.setattr("p2psync._fetch.seeding.ANNOUNCE_S", 0.05)
    donor.publish(noise(2))
    make_node().fetch(donor.ticket, seed=True)
    settled(donor, 0)
    members = donor._engine.server._tracker._members
    members.clear()
    wait_until(lambda: any(member.seeding for member in list(donor._engine.server._tracker._members.values())))
    core = donor._core
    other = p2psync._wire.ticket.format_ticket(core.ticket(core.grant("default")))
    assert len(make_node(listen=None).fetch(other).report.sources) == 1
    assert from_donor(make_node(listen=None).fetch(donor.ticket)) < 2000


def test_a_seeding_follower_serves_its_newest_version_whole(patient, donor, make_node):
    donor.publish(state := weights())
    versions = follower(make_node(), donor, seed=True)
    donor.publish(nudge(state, 1), step=1)
    next(versions)
    settled(donor, 1)
    later = make_node(listen=None).fetch(donor.ticket)
    assert from_donor(later) < 2000
    assert_same(later.state, state)


def test_a_fetch_that_seeds_takes_over_from_a_follower_of_that_name(patient, donor, make_node):
    donor.publish(state := weights())
    versions = follower(seed := make_node(), donor, seed=True)
    donor.publish(nudge(state, 1), step=1)
    seed.fetch(donor.ticket, seed=True)
    next(versions)
    (seeder,) = seed._engine._resources.seeders.values()
    assert not seeder.closed


@pytest.mark.parametrize(("options", "remedy"), [({"listen": None}, "address"), ({"reseed": False}, "reseed=False")])
def test_a_node_that_cannot_seed_says_so(donor, make_node, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        make_node(**options).fetch(donor.ticket, seed=True)


def test_nobody_is_sent_to_a_follower_that_was_slow_or_has_another_base():
    tracker = Tracker()
    for peer, seconds in ((b"quick", 1), (b"slow", 3 * PROMPT_S)):
        tracker.ahead(b"key", b"v1", peer, peer.decode(), 0, base=b"v0")
        tracker.finish(b"key", b"v1", peer, seconds)
    for peer, base in ((b"slow", b"v1"), (b"behind", b"v0"), (b"quick", b"v1")):
        assert tracker.ahead(b"key", b"v2", peer, peer.decode(), 100, base=base) == ""
    assert tracker.ahead(b"key", b"v2", b"new", "", 100, base=b"v1") == "quick"
    assert tracker.ahead(b"key", b"v2", b"joiner", "", 100) == ""


def test_the_donor_is_left_alone_only_while_that_can_pay():
    def allowed(*moments):
        start = HeadStart(0, 0b1111, round_trip=0)
        return [start.donors_chunks(*moment) for moment in moments]

    stranger, unreachable = Neighbour(untried=True, was_reached=False), Neighbour(untried=False, was_reached=False)
    fetching, finished = Neighbour(False, True, 0b0011), Neighbour(False, True, 0b0111, final=True)
    assert allowed((0.1, 0b1111, [stranger]), (1, 0b1111, [stranger])) == [0, 0b1111]
    assert allowed((0, 0b1111, [unreachable, finished])) == [0b1000]
    starved = [(0.1, 0b1100, [fetching]), (1, 0b1100, [fetching]), (PROMPT_S, 0b1100, [fetching])]
    assert allowed(*starved) == [0, 0, 0b1100]
    assert allowed((PROMPT_S, 0b1111, [fetching])) == [EVERYTHING]  # it holds chunks, and sends none
    assert allowed((2.5, 0b1110, [finished]), (4, 0b1110, [finished])) == [0b1000, EVERYTHING]  # at this pace, 16 s


def test_a_head_start_may_begin_when_nothing_is_missing_any_more():
    start = HeadStart(0, 0, round_trip=0)
    assert start.donors_chunks(0, 0, []) == 0 and not start.waiting
