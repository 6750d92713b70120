"""The decisions of a transfer, on simulated links: no sockets and no sleeps."""

import heapq
import itertools
import random
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2psync._channel.requests import Availability, share_of
from p2psync._channel.schedule import Schedule
from p2psync._fetch.catch_up import CatchUpPolicy
from p2psync._fetch.codec_choice import CodecChoice
from p2psync._net.throttle import Throttle
from p2psync._serve.tracker import NEIGHBOURS, Tracker

MB = 10**6
TICK = 0.1


class Peer:
    """One lane to a peer, which may die (its lane closes) or freeze (its lane goes silent) at some time."""

    def __init__(self, chunks, rate, fate=None, at=0.0, offset=0):
        self.source = Availability({chunk: chunk + offset for chunk in chunks})
        self.rate, self.fate, self.at, self.offset = rate, fate, at, offset
        self.brought = self.sent = 0
        self.busy = False


def fetch(chunks, peers):
    """Returns when it ended. Checks on the way that each chunk is stored once, and asked only of its sources."""
    schedule = Schedule([MB * n for n in range(chunks + 1)], range(chunks))
    stored, order = set(), itertools.count()
    for peer in peers:
        schedule.add_source(peer.source)
        peer.lane = schedule.open_lane(peer.source, 0.01)
    events, alive = [(0.0, next(order), None)], list(peers)

    def feed(peer, now):
        for request in schedule.top_up(peer.lane, now):
            assert all(chunk in peer.source.remote for chunk in request.chunks)
            assert request.remote == request.chunks.start + peer.offset
        if peer.lane.pending and not peer.busy:
            peer.busy = True
            heapq.heappush(events, (now + peer.lane.pending[0].size / peer.rate, next(order), peer))

    while schedule.missing:
        now, _, peer = heapq.heappop(events)
        assert now < 1000
        if peer is None:
            heapq.heappush(events, (now + TICK, next(order), None))
            for other in list(alive):
                if other.fate == "dies" and now >= other.at:
                    alive.remove(other)
                    schedule.close_lane(other.lane)
                    schedule.remove_source(other.source)
                elif other.fate is None or now < other.at:
                    feed(other, now)
                else:
                    other.lane.silent = now > other.at + 1
        elif peer.fate is None or now < peer.at:
            request, first = peer.lane.pending[0], schedule.claim(peer.lane)
            peer.sent += len(request.chunks)
            if first:
                assert stored.isdisjoint(request.chunks)
                stored.update(request.chunks)
                peer.brought += len(request.chunks)
            schedule.answered(peer.lane, now, stored=first)
            peer.busy = False
            feed(peer, now)
    assert stored == set(range(chunks))
    return now


def test_each_donor_brings_its_share_of_the_speed():
    peers = [Peer(range(700), rate * MB) for rate in (5, 10, 20)]
    assert fetch(700, peers) < 1.02 * 700 / 35
    assert [peer.brought for peer in peers] == pytest.approx([100, 200, 400], abs=5)
    assert sum(peer.sent for peer in peers) <= 704


@pytest.mark.parametrize("laggard", [{"rate": MB / 100}, {"rate": 10 * MB, "fate": "freezes", "at": 3}], ids=str)
def test_the_last_chunks_never_wait_on_a_slow_peer(laggard):
    assert fetch(100, [Peer(range(100), 10 * MB), Peer(range(100), **laggard)]) < 10.5


def test_what_only_one_peer_holds_is_asked_of_it_first():
    assert fetch(200, [Peer(range(200), 10 * MB), Peer(range(100), 10 * MB)]) < 10.5


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 120), st.sampled_from([0, 1, 2, 5, 20, 100]))
def test_a_fetch_ends_while_one_good_peer_remains(seed, chunks, others):
    fetch(chunks, random_peers(random.Random(seed), chunks, others))


def test_a_fetch_from_a_thousand_unreliable_peers_ends():
    fetch(600, random_peers(random.Random(1), 600, 999, fastest=1))


def random_peers(rng, chunks, others, fastest=30):
    peers = [Peer(range(chunks), 50 * MB)]
    for _ in range(others):
        held = rng.sample(range(chunks), rng.randint(0, min(chunks, 150)))
        fate = rng.choice([None, "dies", "freezes"])
        peers.append(Peer(held, rng.uniform(0.01, fastest) * MB, fate, rng.uniform(0, 3), rng.randrange(9)))
    rng.shuffle(peers)
    return peers


def swarm(members, chunks):
    """Everyone, the donor too, uploads one chunk a round. Returns the rounds taken and the donor's uploads."""
    rng = random.Random(members)
    names = [f"{n:04}".encode() for n in range(members)]
    held, links = dict.fromkeys(names, 0), {name: [] for name in [*names, b"donor"]}
    schedules = {}
    for rank, name in enumerate(names):
        schedules[name] = schedule = Schedule(range(chunks + 1), range(chunks), rng.randrange(chunks))
        for other in [b"donor", *rng.sample(names[:rank] + names[rank + 1 :], min(NEIGHBOURS, members - 1))]:
            source = Availability({chunk: chunk for chunk in range(chunks)}, None if other == b"donor" else 0)
            if other == b"donor":
                source.share = share_of(range(chunks), rank, members)
            schedule.add_source(source)
            links[other].append((name, schedule.open_lane(source, 0)))
    rounds = from_donor = 0
    while any(schedule.missing for schedule in schedules.values()):
        rounds += 1
        before = dict(held)
        for giver, takers in links.items():
            for name, lane in (taker for taker in takers if schedules[taker[0]].missing):
                if giver != b"donor" and lane.source.chunks != before[giver]:
                    schedules[name].update_source(lane.source, before[giver])
                schedules[name].top_up(lane, rounds, singly=True)
            if turn := next((taker for taker in takers if taker[1].pending), None):
                takers.append(takers.pop(takers.index(turn)))
                name, lane = turn
                held[name] |= lane.pending[0].mask
                schedules[name].answered(lane, rounds, stored=schedules[name].claim(lane))
                from_donor += giver == b"donor"
    return rounds, from_donor


def test_eight_joiners_need_little_more_of_the_donor_than_one():
    rounds, from_donor = swarm(8, 200)
    assert rounds < 2 * 200 and from_donor < 1.5 * 200


def test_a_thousand_joiners_finish_in_a_sliver_of_the_time_that_the_donor_alone_would_take():
    rounds, _ = swarm(1000, 8)
    assert rounds < 1000 * 8 / 20


def test_the_tracker_introduces_only_receivers_of_one_version_under_one_key():
    tracker = Tracker()
    tracker.gossip(b"other key", b"v1", b"a", "ticketA", 0)
    tracker.gossip(b"key", b"v2", b"b", "ticketB", 0)
    tracker.gossip(b"key", b"v1", b"c", "ticketC", 0)
    tracker.gossip(b"key", b"v1", b"d", "not a ticket", 0)
    assert tracker.gossip(b"key", b"v1", b"e", "", 1).tickets == "ticketC"
    assert tracker.gossip(b"key", b"v1", b"e", "", 60).tickets == ""
    for number in range(50):
        answer = tracker.gossip(b"key", b"v1", bytes([number]), f"t{number}", 60)
    assert (len(answer.tickets.split()), answer.members) == (NEIGHBOURS, 50)


def lanes_to_one_peer(count, chunks):
    schedule, source = (
        Schedule([MB * n for n in range(chunks + 1)], range(chunks)),
        Availability({n: n for n in range(chunks)}),
    )
    schedule.add_source(source)
    return schedule, [schedule.open_lane(source, 0.1) for _ in range(count)]


def test_what_is_behind_the_next_answer_lasts_a_round_trip():
    schedule, [lane] = lanes_to_one_peer(1, 100)
    schedule.top_up(lane, 0, singly=True)
    schedule.answered(lane, 0.16, stored=True)  # 6.25 MB/s, a quarter of 200 Mbit/s
    schedule.top_up(lane, 0.16, singly=True)
    assert lane.backlog - MB > 2 * lane.rate * lane.round_trip


def test_a_busy_peer_is_asked_twice_only_once_most_of_its_lanes_are_idle():
    schedule, lanes = lanes_to_one_peer(4, 8)
    for lane in lanes:
        assert len(schedule.top_up(lane, 0)) == 2

    def finishes_and_asks(lane):
        while lane.pending:
            schedule.answered(lane, 0.2, stored=True)
        return schedule.top_up(lane, 5)

    assert not finishes_and_asks(lanes[0])
    assert finishes_and_asks(lanes[1])


def test_a_slow_lane_does_not_queue_the_last_chunks():
    schedule, (slow, fast) = lanes_to_one_peer(2, 8)
    for lane, seconds in ((slow, 1.0), (fast, 0.1)):
        schedule.top_up(lane, 0, singly=True)
        schedule.answered(lane, seconds, stored=True)
    assert not schedule.top_up(slow, 1, singly=True)
    assert schedule.top_up(fast, 1, singly=True)


@pytest.mark.parametrize(
    ("link", "ratio"), [(1, 0.84), (25, 0.66), (125, 0.84), (250, 0.66), (1000, 0.84), (3000, 0.66), (25, 0.01)]
)
def test_auto_is_about_as_fast_as_the_better_of_on_and_off(link, ratio):
    cost = 1 / 300  # seconds for a MB, at both ends together, with two cores to spend

    def seconds(mode):
        choice, now = CodecChoice(mode, 0.001), 0.0
        for _ in range(2000):
            encoded = choice.encode
            now += max(ratio / link, cost / 2) if encoded else 1 / link
            wire = round(MB * ratio) if encoded else MB
            choice.record(now, encoded=encoded, raw=MB, wire=wire, seconds=cost * encoded)
        return now

    assert seconds("auto") < 1.1 * min(seconds("on"), seconds("off"))


def test_a_throttle_keeps_its_rate_and_banks_no_idle_time():
    throttle, now, sent = Throttle(1000), 100.0, 0
    while now < 110:
        count, delay = throttle.reserve(10**6, now)
        now, sent = now + delay, sent + count
    assert sent == pytest.approx(10_000, rel=0.01)


def test_a_peer_that_writes_little_at_a_time_gets_whole_turns():
    waits, pace = [], Throttle(10**6).pacer()
    stop = types.SimpleNamespace(wait=waits.append)
    assert sum(pace(1000, stop) for _ in range(30)) == 30_000 and len(waits) == 3


def test_a_pursuit_goes_on_while_it_gains_and_then_names_the_bandwidth_needed():
    pursuit = CatchUpPolicy()
    assert [pursuit.objection(lag, 10, 50 * MB) for lag in (9, 4, 3, 3)] == [None] * 4
    assert "takes over 15.0 MB/s, and this link gives 5.0 MB/s" in pursuit.objection(3, 10, 50 * MB)


def test_a_late_lane_is_relieved_of_its_last_chunk_and_not_of_the_one_that_is_nearly_here():
    schedule, (late, idle) = lanes_to_one_peer(2, 3)
    assert [request.chunks for request in schedule.top_up(late, 0)] == [range(1), range(1, 2)]
    schedule.top_up(idle, 0)
    schedule.answered(idle, 0.2, stored=True)
    assert [request.chunks for request in schedule.top_up(idle, 0.5)] == [range(1, 2)]


def test_a_lane_that_waits_for_our_own_download_limit_is_not_late():
    schedule, (late, idle) = lanes_to_one_peer(2, 3)
    late.throttled_until = lambda: 0.6
    schedule.top_up(late, 0)
    schedule.top_up(idle, 0)
    schedule.answered(idle, 0.2, stored=True)
    assert not schedule.top_up(idle, 0.5)
    assert schedule.top_up(idle, 0.7)


def test_the_donor_is_asked_beyond_our_share_only_while_neighbours_are_slower():
    schedule, [donor] = lanes_to_one_peer(1, 8)
    donor.source.share = 0b11
    schedule.add_source(neighbour := Availability({7: 7}))
    trade = schedule.open_lane(neighbour, 0.1)
    assert schedule.top_up(trade, 0) and len(schedule.top_up(donor, 0)) == 2
    schedule.answered(donor, 1, stored=True)
    schedule.answered(donor, 2, stored=True)  # a chunk a second
    schedule.answered(trade, 2, stored=True)
    assert not schedule.top_up(donor, 2.9)
    assert schedule.top_up(donor, 3.1)
