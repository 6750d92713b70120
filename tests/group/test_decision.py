"""Who is a member and who leads, without sockets."""

import pytest

from p2psync._group.decision import LAST_CALL_S, REPLACE_AFTER_S
from tests.group.simulation import NOTICE_S, PATIENCE_S, World

# News crosses the made-up network in this time, several times over.
SETTLING_S = 10


def working(least, most, count, **fields):
    world = World(least, most, **fields)
    for _ in range(count - 1):
        world.join()
    [members] = world.run(LAST_CALL_S + SETTLING_S).at_work
    assert members == world.machines
    return world, *members


def strike(world):
    choose = world.random.choice
    victim, awake = choose(world.machines), [m for m in world.machines if not m.is_frozen and m.me.number]
    match choose(["kill", "leave", "freeze", "thaw", "join", "join", "restart", "part", "heal", "fail"]):
        case "kill" if awake and awake != [victim]:
            world.kill(victim)
        case "leave" if victim in awake and awake != [victim]:
            world.leave(victim)
        case "freeze" if awake != [victim]:
            victim.is_frozen = True
        case "thaw":
            victim.is_frozen = False
        case "join" if awake and len(world.machines) < 7:
            world.join(choose(awake), asks=choose([None, None, None, 0, 1]))
        case "restart" if others := [machine for machine in awake if machine is not victim]:
            world.kill(victim)
            world.join(choose(others), public_key=victim.me.public_key)
        case "part":
            for machine in world.machines:
                machine.side = choose([0, 1])
        case "heal":
            for machine in world.machines:
                machine.side = 0
        case "fail" if victim.generation:
            victim.wait()


@pytest.mark.parametrize("seeds", [range(start, start + 10) for start in (0, 10, 20)], ids=str)
def test_whatever_befalls_it_the_group_settles_on_one_generation_that_is_as_large_as_it_can_be(seeds):
    for seed in seeds:
        least, most = [(1, 1), (2, 2), (3, 3), (1, 3), (2, 5)][seed % 5]
        world = World(least, most, seed)
        for _ in range(least - 1):
            world.join()
        world.run(LAST_CALL_S + SETTLING_S)
        for _ in range(25):
            strike(world)
            world.run(world.random.choice([0.5, 1, 3, 8, 2 * PATIENCE_S]))
        for machine in world.machines:
            machine.side, machine.is_frozen = 0, False
        world.run(SETTLING_S)
        # Machines that have never heard of each other cannot meet, so only those around one old member stay.
        anchor = max(world.machines, key=lambda machine: machine.me.number)
        world.machines = [m for m in world.machines if m is anchor or m.id in anchor.view.routes]
        for _ in range(least):
            world.join(anchor)
        [members] = world.run(2 * PATIENCE_S + 6 * SETTLING_S).at_work
        wishes = {machine.me.asks if machine.me.asks is not None else machine.id for machine in world.machines}
        assert len(members) == min(most, len(wishes)) and None not in members and len(world.leaders) == 1, seed
        count = len(world.generations)
        assert len(world.run(PATIENCE_S + NOTICE_S).generations) == count, seed


def test_another_member_leads_when_the_first_has_gone_and_the_others_keep_their_places():
    world, first, second, third = working(3, 3, 3)
    world.kill(first)
    assert not world.run(PATIENCE_S + SETTLING_S).at_work
    assert third.said[-1] == "Waiting for 1 more of 3 machines. Here: 1, 2."
    newcomer = world.join(third)
    assert world.run(SETTLING_S).at_work == [[newcomer, second, third]] and world.leaders <= {second.id, third.id}


def test_a_member_that_is_silent_for_a_while_costs_no_generation_even_if_a_spare_stands_by():
    world, first, second = working(1, 2, 2)
    spare = world.join()
    world.run(SETTLING_S)
    second.is_frozen = True
    world.run(PATIENCE_S - 1)
    second.is_frozen = False
    assert world.run(SETTLING_S).at_work == [[first, second]] and len(world.generations) == 1
    assert "stands by" in spare.said[-1]
    world.leave(second)
    assert world.run(SETTLING_S / 2).at_work == [[first, spare]]


def test_the_next_generation_waits_for_a_member_that_is_silent_for_a_while():
    world, first, second = working(1, 2, 2)
    second.is_frozen = True
    first.wait()
    assert not world.run(PATIENCE_S - 1).first.generation and "for 1 to come back" in first.said[-1]
    second.is_frozen = False
    assert world.run(SETTLING_S).at_work == [[first, second]] and len(world.generations) == 2


def test_a_replacement_does_not_wait_for_the_dead_machine_to_be_given_up():
    world, first, second = working(2, 2, 2)
    world.kill(second)
    newcomer = world.join()
    world.run(NOTICE_S + REPLACE_AFTER_S + 5)
    assert newcomer.generation and first.now < LAST_CALL_S + SETTLING_S + PATIENCE_S


def test_a_replacement_catches_up_while_the_others_still_wait_for_the_dead_machine():
    world, first, second = working(1, 2, 2)
    world.kill(second)
    newcomer = world.run(NOTICE_S + 1).join()
    assert world.run(PATIENCE_S + SETTLING_S).at_work == [[first, newcomer]] and len(world.generations) == 2


def test_a_sleeper_is_taken_in_again_and_does_not_go_on_alone():
    world, first, second, third = working(1, 3, 3)
    first.is_frozen = True
    assert world.run(PATIENCE_S + 2 * SETTLING_S).at_work[1:] == [[third, second]]
    first.is_frozen = False
    assert world.run(3 * SETTLING_S).at_work == [[third, second, first]]
    assert [len(generation.members) for generation in first.entered] == [3, 3]
    assert [member.standing for member in first.generation.members] == [2, 2, 0]


def test_both_sides_of_a_partition_say_so_and_the_smaller_joins_the_other():
    world, first, second, third = working(1, 3, 3)
    first.side = 1
    assert sorted(map(len, world.run(PATIENCE_S + 2 * SETTLING_S).at_work)) == [1, 2]
    assert all("goes on there too, separately" in machine.said[-1] for machine in world.machines)
    first.side = 0
    [members] = world.run(4 * SETTLING_S).at_work
    assert len(members) == 3 and any("This side stops" in text for text in first.said)
    assert not any("This side stops" in text for text in second.said + third.said)
    assert [member.name for member in first.generation.members if not member.standing] == [first.name]


def test_a_side_with_too_few_waits():
    world, first, second, third = working(2, 3, 3)
    first.side = 1
    assert world.run(PATIENCE_S + 2 * SETTLING_S).at_work == [[third, second]]
    assert first.said[-1] == "Waiting for 1 more of at least 2 machines. Here: 0."
    assert second.said[-1] == "Going on without 0, which cannot be reached."


def test_a_founder_that_starts_afresh_with_its_keys_is_found_and_does_not_lead():
    world, first, second = working(2, 2, 2)
    world.kill(first)
    again = world.found(public_key=first.me.public_key)
    assert world.run(SETTLING_S).at_work == [[again, second]] and second.generation.leader == second.id


def test_a_newcomer_that_is_cut_off_before_it_has_caught_up_does_not_begin_from_nothing():
    world, first = working(1, 2, 1)
    newcomer = world.join()
    while not newcomer.said:
        world.run(0.5)
    newcomer.side = 1
    world.run(NOTICE_S + 1)
    newcomer.view.change(is_caught_up=False)
    assert world.run(2 * PATIENCE_S).at_work == [[first]] and "that has taken part" in newcomer.said[-1]


def test_replacements_that_lose_the_last_old_member_before_they_have_its_state_wait_for_it():
    world, first, second = working(2, 2, 2)
    world.kill(second)
    early = world.run(2 * PATIENCE_S).join()
    early.is_downloading = first.is_downloading = True
    assert world.run(SETTLING_S) and early.generation
    first.side = 1
    late = world.run(2 * PATIENCE_S).join(early)
    early.is_downloading = first.is_downloading = False
    assert not world.run(3 * PATIENCE_S).at_work and "that has taken part" in late.said[-1]
    first.side = 0
    [members] = world.run(2 * SETTLING_S).at_work
    assert first in members and first.generation.leader == first.id


def test_a_member_goes_on_from_a_generation_that_only_another_had_begun():
    world = World(2, 2)
    second = world.join()
    second.is_downloading = True
    world.run(SETTLING_S).kill(world.first)
    second.is_downloading = False
    second.wait()
    newcomer = world.join(second)
    assert world.run(2 * PATIENCE_S).at_work == [[newcomer, second]]


def test_any_machine_may_ask_for_place_0():
    world = World(3, 3)
    second, third = world.join(), world.join(asks=0)
    assert world.run(SETTLING_S).at_work == [[third, world.first, second]]


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"least": 2, "most": 4}, "has 2 to 4 machines, but the first says 3"),
        ({"asks": 3}, "have 0 to 2"),
        ({"asks": 1}, "already asked for the number 1"),
    ],
)
def test_a_machine_that_cannot_fit_is_told_why_and_the_others_are_not_disturbed(fields, refusal):
    world = World(3, 3)
    second = world.join(asks=1)
    misfit = world.run(SETTLING_S).join(**fields)
    third = world.run(SETTLING_S).join()
    assert refusal in misfit.refusal and world.run(SETTLING_S).at_work == [[world.first, second, third]]


def test_nobody_waits_for_a_group_that_is_over_or_will_never_have_room():
    world, first = working(1, 1, 1, is_lasting=False)
    late = world.join()
    assert world.run(SETTLING_S).at_work == [[first]] and "already has its 1" in late.refusal

    world, first = working(1, 1, 1)
    spare = world.join()
    world.run(SETTLING_S).leave(first, is_over=True)
    assert not world.run(SETTLING_S).machines and "has ended without this machine" in spare.refusal

    world = World(3, 3)
    early = world.join()
    world.run(SETTLING_S).leave(world.first)
    assert not world.run(SETTLING_S).machines and "has stopped waiting" in early.refusal


def test_the_lost_are_forgotten():
    world, first = working(1, 1, 1)
    for _ in range(40):
        spare = world.join()
        world.run(3).kill(spare)
    assert len(world.run(2 * PATIENCE_S).first.view.others) == 16 and first.generation.number == 1
