"""The decisions of a transfer, on simulated links: no sockets and no sleeps."""

import collections
import heapq
import itertools
import random
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2psync._fetch.catch_up import CatchUpPolicy
from p2psync._fetch.schedule import Schedule, Source, share_of
from p2psync._format.manifest import CHUNK_BYTES
from p2psync._net.throttle import Throttle
from p2psync._serve.tracker import NEIGHBOURS, Tracker
from p2psync._wire.messages import MAX_ORDERED, MAX_READ

MB = CHUNK_BYTES
TICK = 0.1


def schedule_of(chunks, start=0, size=MB):
    return Schedule(range(0, size * chunks + 1, size), range(chunks), start)


def join(schedule, chunks, round_trip=0.01, offset=0):
    schedule.add_source(source := Source({chunk: chunk + offset for chunk in chunks}))
    source.round_trip = round_trip
    return source


def arrive(schedule, source, chunk, now):
    """Returns whether it was still missing."""
    if is_news := schedule.missing >> chunk & 1:
        schedule.store(range(chunk, chunk + 1))
        source.note_arrival(MB, now)
    schedule.settle(source, range(chunk, chunk + 1))
    return is_news


def ordered(schedule, source, now):
    return [chunk for run in schedule.top_up(source, now) for chunk in run]


class Peer:
    """It may die or freeze at some time."""

    def __init__(self, chunks, rate, fate=None, at=0.0, offset=0):
        self.chunks, self.rate, self.fate, self.at, self.offset = chunks, rate, fate, at, offset
        self.brought = self.sent = 0
        self.queue, self.busy = collections.deque(), False


def fetch(chunks, peers):
    """Returns when it ended. Checks on the way that each chunk is stored once, and asked only of its sources."""
    schedule, order = schedule_of(chunks), itertools.count()
    for peer in peers:
        peer.source = join(schedule, peer.chunks, offset=peer.offset)
    events, alive = [(0.0, next(order), None, None)], list(peers)

    def feed(peer, now):
        for chunk in ordered(schedule, peer.source, now):
            assert chunk in peer.source.remote and schedule.missing >> chunk & 1 and chunk not in peer.queue
            peer.queue.append(chunk)
        while peer.queue and not peer.busy:
            if schedule.missing >> (chunk := peer.queue.popleft()) & 1:
                peer.busy = True
                heapq.heappush(events, (now + MB / peer.rate, next(order), peer, chunk))
            else:  # it has been cancelled
                schedule.settle(peer.source, range(chunk, chunk + 1))

    while schedule.missing:
        now, _, peer, chunk = heapq.heappop(events)
        assert now < 1000
        if peer is None:
            heapq.heappush(events, (now + TICK, next(order), None, None))
            for other in list(alive):
                if other.fate == "dies" and now >= other.at:
                    alive.remove(other)
                    schedule.remove_source(other.source)
                else:
                    other.source.is_silent = other.fate is not None and now > other.at + 1
                    feed(other, now)
        elif peer.fate is None or now < peer.at:
            peer.brought += arrive(schedule, peer.source, chunk, now)
            peer.sent, peer.busy = peer.sent + 1, False
            feed(peer, now)
    assert sum(peer.brought for peer in peers) == chunks and schedule.left == 0
    assert all(source.backlog == MB * source.owed.bit_count() for source in schedule.sources)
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
        schedules[name] = schedule = schedule_of(chunks, rng.randrange(chunks))
        for other in [b"donor", *rng.sample(names[:rank] + names[rank + 1 :], min(NEIGHBOURS, members - 1))]:
            source = Source({chunk: chunk for chunk in range(chunks)}, None if other == b"donor" else 0)
            if other == b"donor":
                source.share = share_of(range(chunks), rank, members)
            schedule.add_source(source)
            links[other].append((name, source, []))
    rounds = from_donor = 0
    while any(schedule.missing for schedule in schedules.values()):
        rounds += 1
        before = dict(held)
        for giver, takers in links.items():
            for name, source, queue in takers:
                schedule = schedules[name]
                for chunk in [chunk for chunk in queue if not schedule.missing >> chunk & 1]:  # it is cancelled
                    queue.remove(chunk)
                    schedule.settle(source, range(chunk, chunk + 1))
                if schedule.missing:
                    if giver != b"donor" and source.chunks != before[giver]:
                        schedule.update_source(source, before[giver])
                    queue += ordered(schedule, source, rounds)
            if turn := next((at for at, taker in enumerate(takers) if taker[2]), -1) + 1:
                takers.append(takers.pop(turn - 1))
                name, source, queue = takers[-1]
                held[name] |= 1 << queue[0]
                arrive(schedules[name], source, queue.pop(0), rounds + 1)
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


@pytest.mark.parametrize("others", [0, 1])
def test_what_is_on_order_lasts_more_than_a_round_trip(others):
    schedule, rate = schedule_of(1000), 100 * MB
    source, *_ = (join(schedule, range(1000), round_trip=0.1) for _ in range(1 + others))
    queue = ordered(schedule, source, 0)
    for count in range(1, 200):
        arrive(schedule, source, queue.pop(0), now := 0.1 + count * MB / rate)
        queue += ordered(schedule, source, now)
    assert len(queue) * MB > rate * source.round_trip


def test_small_chunks_are_ordered_within_the_protocols_limits():
    schedule = schedule_of(5000, size=64)
    runs = schedule.top_up(join(schedule, range(5000)), 0)
    assert max(map(len, runs)) <= MAX_READ < sum(map(len, runs)) <= MAX_ORDERED


def test_an_order_is_consecutive_at_the_peer_too():
    schedule = schedule_of(4, size=64)
    schedule.add_source(source := Source({0: 7, 1: 8, 2: 3, 3: 4}))
    assert schedule.top_up(source, 0) == [range(2), range(2, 4)]


def test_what_a_peer_that_has_left_owed_is_asked_of_another_at_once():
    schedule = schedule_of(1)
    one, other = join(schedule, [0]), join(schedule, [0])
    assert (ordered(schedule, one, 0), ordered(schedule, other, 0)) == ([0], [])
    schedule.remove_source(one)
    assert ordered(schedule, other, 0) == [0]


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
    assert [pursuit.objection(lag, 10, 50e6) for lag in (9, 4, 3, 3)] == [None] * 4
    assert "takes over 15.0 MB/s, and this link gives 5.0 MB/s" in pursuit.objection(3, 10, 50e6)


def test_a_peer_that_freezes_before_any_has_shown_its_speed_is_relieved():
    schedule = schedule_of(1)
    frozen, good = join(schedule, [0]), join(schedule, [0])
    assert (ordered(schedule, frozen, 0), ordered(schedule, good, 5)) == ([0], [])
    frozen.is_silent = True
    assert ordered(schedule, good, 5) == [0]


def test_a_late_peer_is_relieved_of_its_last_chunk_first_and_by_one_other():
    schedule = schedule_of(3)
    late = join(schedule, range(2))
    idle, third = join(schedule, range(3)), join(schedule, range(3))
    assert (ordered(schedule, late, 0), ordered(schedule, idle, 0)) == ([0, 1], [2])
    arrive(schedule, idle, 2, 0.2)
    assert not ordered(schedule, idle, 0.21)
    assert ordered(schedule, idle, 10) == [1, 0]
    assert not ordered(schedule, third, 10)


def test_the_donor_is_asked_beyond_our_share_only_while_neighbours_are_slower():
    schedule = schedule_of(8)
    donor, neighbour = join(schedule, range(8)), join(schedule, [7])
    donor.share = 0b11
    assert ordered(schedule, neighbour, 0) == [7] and ordered(schedule, donor, 0) == [0, 1]
    arrive(schedule, donor, 0, 1)
    arrive(schedule, donor, 1, 2)  # a chunk a second
    arrive(schedule, neighbour, 7, 2)
    assert not ordered(schedule, donor, 2.9)
    assert ordered(schedule, donor, 3.1)
