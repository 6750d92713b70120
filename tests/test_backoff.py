import random

from p2psync._backoff import Backoff


def test_pauses_double_up_to_the_longest_and_start_again_after_a_success():
    backoff = Backoff(1, 8)
    for most in (1, 2, 4, 8, 8):
        assert 0.75 * most <= backoff.next() <= most
    assert backoff.next(at_most=2) <= 2
    backoff.reset()
    assert backoff.next() <= 1


def test_pauses_differ_between_peers_and_leave_the_seeded_generator_alone():
    before = random.getstate()
    assert len({Backoff(1, 8).next() for _ in range(10)}) > 1
    assert random.getstate() == before
