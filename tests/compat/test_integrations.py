"""hivemind peers and torchft replicas of both builds work together."""

import pytest
import torch

from bench.torchft_env import torchft_path
from tests.support import assert_same, wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture
def swarm(pair, process):
    first, second = (process(build, "averaging") for build in pair)
    second.open_dht(first.open_dht())
    return first, second


def test_a_hivemind_peer_loads_the_state_over_lanes(swarm):
    donor, joiner = swarm
    donor.train(seed=0, steps=3)
    joiner.train(seed=1, steps=0)
    wait_until(joiner.sees_a_donor)
    assert joiner.load() == ["direct"]
    assert_same(joiner.state(), donor.state())


@pytest.mark.parametrize(("pair", "lossy"), [(("old", "new"), False), (("new", "old"), True)], ids=["exact", "lossy"])
def test_a_round_runs_over_lanes(swarm, lossy):
    own = [[torch.randn(900, 1001), torch.randn(3)] for _ in swarm]
    rounds = [peer.begin("average", own[n], weight=1 + 2 * n, lossy=lossy) for n, peer in enumerate(swarm)]
    mean = [(first + 3 * second) / 4 for first, second in zip(*own, strict=True)]
    for round_ in rounds:
        tensors, log = round_.result()
        torch.testing.assert_close(tensors, mean, rtol=0, atol=1e-2 if lossy else 1e-5)
        assert any("over lanes" in line for line in log), log


@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_a_torchft_replica_recovers(pair, process, monkeypatch, in_place):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sender, receiver = (process(build, "replica", *torchft_path()) for build in pair)
    state = torch.randn(1000, 300), torch.randn(4, 6)
    got = receiver.receive(sender.send(7, *state), 7, [tensor.shape for tensor in state] if in_place else None)
    assert_same(got, state)
