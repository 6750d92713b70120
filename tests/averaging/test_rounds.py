"""Who leads, and what counts, whatever befalls the members."""

import math
import os

import pytest

from p2psync._training.averaging.messages import ENDING, ID_BYTES, TRAINING, Mark, Offer, Status
from p2psync._training.averaging.pace import Delivery, budget
from p2psync._training.averaging.rounds import Rounds
from tests.averaging.simulation import PATIENCE, TICK, World

SEEDS = range(int(os.environ.get("P2PSYNC_SEEDS", "4")))


def calm(seed, members, **options):
    world = World(seed, members, **options).run(4)
    for machine in world.all:
        machine.fetches = 0
    return world


def test_in_calm_every_round_has_every_member():
    world = calm(0, 5).run(1)
    before = world.leader.mark
    world.all[2].step_time = 0.3
    entries = world.run(5).leader.rounds.history.after(before.id)
    assert len(entries) > 5
    assert {len(entry.offers) for entry in entries} == {5}
    assert sorted(each.rounds.status.member for each in world.all) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_round_whose_leader_dies_counts_for_all_or_for_none(seed):
    world = calm(seed, 4).run(seed * TICK % 1)
    world.kill(world.leader)
    world.run(4).check()
    assert not any(each.fetches for each in world.all)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("members", [2, 3])
def test_a_leader_that_was_cut_off_for_a_moment_needs_no_fetch(seed, members):
    world = calm(seed, members).run(seed * TICK % 1)
    leader = world.leader
    leader.is_frozen, leader.side = seed % 2, 1
    world.run(5)
    leader.is_frozen, leader.side = False, 0
    world.run(4).check()
    assert not any(each.fetches for each in world.all)


@pytest.mark.parametrize("seed", range(12))
def test_after_a_partition_the_side_with_more_work_goes_on(seed):
    world = calm(seed, 5)
    world.all[0].side = world.all[1].side = 1
    world.run(PATIENCE + 2)
    world.all[0].side = world.all[1].side = 0
    world.run(5).check()
    assert [each.fetches for each in world.all] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_leader_that_has_slept_does_not_undo_the_others_work(seed):
    world = calm(seed, 2)
    sleeper, worker = sorted(world.all, key=lambda each: each is not world.leader)
    sleeper.is_frozen = True
    world.run(PATIENCE + 5)
    sleeper.is_frozen = False
    world.run(4).check()
    assert (sleeper.fetches, worker.fetches) == (1, 0)


def test_a_member_on_a_slow_link_catches_up_and_gives():
    world = calm(0, 2)
    world.fetch_time, slow = 20.0, world.add()
    slow.delay = 0.5
    world.run(20)
    assert slow.id not in {item[0] for item in world.leader.state}
    world.run(20).check()
    assert slow.fetches == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_any_run_of_mishaps_ends_in_one_history(seed):
    world = calm(seed, 3, limit=40 << 10 if seed % 2 else 1 << 30)
    draw = world.random
    for _ in range(8):
        machine, mishap = draw.choice(world.all), draw.randrange(6)
        if mishap == 0 and len(world.all) > 2:
            world.kill(machine)
        elif mishap == 1:
            world.add()
        elif mishap == 2:
            machine.is_frozen = not machine.is_frozen
        elif mishap == 3:
            machine.state += (draw.randbytes(8),)  # as by faulty memory
        else:
            for each in world.all:
                each.side = draw.randrange(2) * (mishap == 4)
        world.run(draw.choice([TICK, 0.3, 2.2, 4, PATIENCE + 1]))
    for each in world.all:
        each.is_frozen, each.side = False, 0
    world.run(PATIENCE + 8).check()


def test_the_last_offers_make_one_round_however_late_some_are():
    world = calm(0, 3)
    for each in world.all:
        each.next_step = math.inf
        each.rounds.change(stage=ENDING)
    before = world.run(2).leader.mark
    for each in world.all:
        each.rounds.offer(Offer(each.id, each.rounds.status.member, 10**6, each.mark.id, 1, 0, is_last=True))
        world.run(3)
    assert [len(entry.offers) for entry in world.leader.rounds.history.after(before.id)] == [3]


@pytest.mark.parametrize("rate", [250e3, 2.5e6, 100e6])
def test_an_offer_comes_to_take_two_round_trips_of_the_slowest_link(rate):
    size = budget([], 0.01, 0.0)
    for _ in range(30):
        size = budget([Delivery(size, 0.1 + size / rate, 0.1), Delivery(size, 0.1, 0.1)], 0.01, 0.0)
    assert size / rate == pytest.approx(0.2, rel=0.01)


def voter(number, digest, round_=10):
    head, checks = b"h" * ID_BYTES, (b"h" * ID_BYTES + digest,) if digest else ()
    return Status(round_, TRAINING, number, leader=b"0", round=round_, head=head, checks=checks)


@pytest.mark.parametrize(
    ("third", "seconds", "gives_way"),
    [
        (None, 0, True),
        (voter(2, None, round_=1), 5, False),
        (voter(2, None, round_=1), 60, True),
        (voter(2, b"sound"), 60, False),
        (voter(2, b"spoilt"), 0, True),
    ],
    ids=["no third", "a third lags", "it never catches up", "it agrees", "it disagrees"],
)
def test_age_settles_a_tie_of_hashes_only_when_nobody_else_will(third, seconds, gives_way):
    rounds = Rounds(b"1", b"key", 1 << 20, is_founder=False)
    rounds.start_at(mark := Mark(10, b"h" * ID_BYTES, 0, 0))
    rounds.change(member=1, stage=TRAINING, leader=b"0")
    rounds.note_applied(mark, b"sound")
    others = {b"0": voter(0, b"spoilt")} | ({b"2": third} if third else {})
    for id_, status in others.items():
        rounds.receive(id_, status)
    for now in range(seconds + 1):
        rounds.step(100 + now, others.keys(), others.keys())
    assert (rounds.history is None) == gives_way
