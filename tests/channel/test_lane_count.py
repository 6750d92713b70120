"""How many lanes a link gets, and how much may be on its way. No sockets and no sleeps."""

import math
import types

import pytest

from p2psync._channel.lane_count import MAX_WITHOUT_BBR, LaneCount, Sample, start_for_cores
from p2psync._channel.learner import Learner
from p2psync._channel.window import TARGET_QUEUE_S, Window

MB, TICK = 10**6, 0.1


def targets(count, seconds, link):
    """`link(lanes, now)` gives the MB/s and the queue. Returns the target at each tick."""
    moved, seen = 0, []
    for tick in range(1, round(seconds / TICK)):
        rate, queue = link(count.target, tick * TICK)
        moved += rate * MB * TICK
        count.observe(tick * TICK, Sample(moved, count.target, queue))
        seen.append(count.target)
    return seen


@pytest.mark.parametrize(
    ("goodput", "bbr", "settles_at"),
    [(lambda n: 100, True, 4), (lambda n: min(n, 8), True, 8), (lambda n: n, True, 16), (lambda n: 100, False, 32)],
)
def test_lanes_are_added_while_goodput_grows_and_no_further(goodput, bbr, settles_at):
    assert targets(LaneCount(0, 0.1, bbr=bbr), 25, lambda n, _: (20 * goodput(n), 0))[-1] == settles_at


def test_bbr_lanes_that_are_far_from_their_limits_are_not_doubled_at_first():
    seen = targets(LaneCount(0, 0.1, bbr=True), 40, lambda *_: (25, 0))
    assert set(seen[:290]) == {4} and 8 in seen


def test_without_bbr_a_longer_round_trip_starts_with_more_lanes():
    assert [LaneCount(0, seconds, bbr=False).target for seconds in (0.001, 0.05, 0.1, 1)] == [4, 16, 32, 32]


def test_random_loss_gets_all_the_lanes_within_two_seconds():
    assert targets(LaneCount(0, 0.1, bbr=False), 2, lambda n, _: (0.16 * n, 0))[-1] == MAX_WITHOUT_BBR


def test_lanes_are_given_back_while_the_round_trip_is_long_and_that_costs_nothing():
    seen = targets(LaneCount(0, 0.1, bbr=False), 25, lambda n, _: (min(n, 8) / 8, 0.2))
    assert (max(seen), seen[-1]) == (32, 8)


def test_a_count_that_did_not_pay_is_tried_again_as_soon_as_goodput_falls():
    assert targets(LaneCount(0, 0.1, bbr=False), 8, lambda n, now: (50 if now < 4 else 0.3 * n, 0))[-1] > 64


def test_the_next_transfer_to_a_peer_starts_with_the_count_that_the_last_one_found():
    lane, other = (types.SimpleNamespace(peer_key=key, path="direct", round_trip=0.1) for key in (b"met", b"new"))
    learner, lanes, moved = Learner(), 0, 0
    for tick in range(50):
        lanes = learner.target(tick * TICK, lane, Sample(moved := moved + lanes * 16_000, lanes), bbr=False)
    assert [Learner().target(9, peer, Sample(0, 0), bbr=False) for peer in (lane, other)] == [MAX_WITHOUT_BBR, 32]


@pytest.mark.parametrize(
    ("goodput", "settles_at", "has_overshot"),
    [(lambda n: 50, 16, False), (lambda n: 400 / n, 16, True), (lambda n: 0.4 * n, MAX_WITHOUT_BBR, False)],
    ids=["a full link", "a busy processor", "loss"],
)
def test_ssh_starts_with_a_fixed_count_and_tells_when_more_did_harm(goodput, settles_at, has_overshot, request):
    lane = types.SimpleNamespace(peer_key=request.node.name.encode(), path="ssh", round_trip=0.1)
    learner, moved = Learner(), 0
    seen = [learner.target(0, lane, None, bbr=False)]
    for tick in range(1, 50):
        moved += goodput(seen[-1]) * MB * TICK
        seen.append(learner.target(tick * TICK, lane, Sample(moved, seen[-1]), bbr=False))
    assert 64 in seen
    assert (seen[0], seen[-1], learner.has_overshot) == (16, settles_at, has_overshot)


def through_a_queue(window, rate, foreign_queue=0.0):
    """A sender that would keep 4 MB under way on a link of 70 ms. Returns the later queues and rates."""
    now, carried, history = 0.0, 0, []
    while now < 30:
        under_way = min(window.limit, 4 * MB)
        round_trip = max(0.07 + (foreign_queue if now > 5 else 0), under_way / rate)
        now, carried = now + TICK / 4, carried + TICK / 4 * under_way / round_trip
        window.observe(now, carried, carried, round_trip - 0.07, under_way)
        if now > 20:
            history.append((round_trip - 0.07, under_way / round_trip))
    return zip(*history, strict=True)


@pytest.mark.parametrize("bbr", [False, True])
@pytest.mark.parametrize("rate", [1.25 * MB, 25 * MB])
def test_a_window_keeps_the_link_full_and_its_queue_short(rate, bbr):
    queues, rates = through_a_queue(Window(0.07, bbr=bbr), rate)
    assert max(queues) < (2 if rate < 2 * MB else 1.5) * TARGET_QUEUE_S and min(rates) > 0.99 * rate


def test_the_first_flights_of_many_lanes_are_not_taken_for_the_rate_of_a_slow_line():
    window, rate, now, queue, under_way = Window(0.07, bbr=False), 1.25 * MB, 0.0, 0.0, MB
    while now < 3:
        now, queue = now + TICK / 4, min(queue + TICK / 8, max(0.0, under_way / rate - 0.07))
        under_way = max(min(window.limit, MB), under_way - rate * TICK / 4)
        window.observe(now, now * rate, now * rate, queue, under_way)
        assert not window.is_contested
    assert queue < 2 * TARGET_QUEUE_S


def test_a_link_that_never_queues_is_never_limited():
    through_a_queue(window := Window(0.07, bbr=True), 100 * MB)
    assert (window.limit, window.pace) == (math.inf, 0)


def test_a_queue_that_is_not_ours_does_not_starve_the_transfer():
    _, rates = through_a_queue(Window(0.07, bbr=False), 5 * MB, foreign_queue=0.1)
    assert sum(rates) / len(rates) > 4 * MB


@pytest.mark.parametrize(
    ("round_trip", "cores", "lanes"), [(0.001, 1, 2), (0.001, 2, 2), (0.001, 3, 3), (0.001, 64, 4), (0.01, 2, 4)]
)
def test_a_near_peer_starts_with_no_more_lanes_than_cores_and_can_still_earn_more(round_trip, cores, lanes):
    count = LaneCount(0, round_trip, bbr=True, start=start_for_cores(round_trip, cores))
    assert count.target == lanes
    assert targets(count, 20, lambda lanes, _: (100 * lanes, 0))[-1] == 16
