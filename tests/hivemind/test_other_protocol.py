"""A peer whose p2psync speaks another protocol counts as a stock peer."""

from p2psync.hivemind import _averager
from p2psync.hivemind._averaging import agreement, rounds
from p2psync.hivemind._state import load
from tests.hivemind.test_averaging import FLOAT32, assert_near, average, form, reference


def speak(_, version):
    _averager.PROTOCOL = load.PROTOCOL = f"p2psync/{version}"
    agreement.VERSION = rounds.VERSION = version


def path_of_the_round(peer):
    return peer.averager.last_round.members[0].path


def test_it_loads_and_averages_on_the_slow_path(peers, run, stack):
    pair = other, ours = peers[:2]
    stack.callback(other.run, speak, rounds.VERSION)
    other.run(speak, rounds.VERSION + 1)
    form(pair, run, FLOAT32)
    ours.await_donors(1)
    assert ours.load()[1] == other.tensors()
    for result in average(pair):
        assert_near(result, reference(FLOAT32, [1, 1]), FLOAT32)
    assert "another release of p2psync" in ours.log("WARNING")
    assert ours.run(path_of_the_round) == "tunnel"
