"""Old and new nodes serve each other."""

import collections

import numpy as np
import pytest
import torch

from tests.compat.builds import Failed
from tests.support import MIB, assert_same, noise

pytestmark = pytest.mark.heavy


def weights(seed=0):
    return torch.randn(2 * MIB, generator=torch.Generator().manual_seed(seed))


def everything():
    return {
        "model": torch.nn.Linear(300, 400).state_dict(keep_vars=True),
        "large": weights().bfloat16(),
        "sparse": torch.eye(5).to_sparse(),
        "array": np.arange(12.0).reshape(3, 4),
        "bytes": bytes(range(256)) * 40,
        "values": [2**70, 1j, torch.float16, torch.Size([2]), {3}, collections.Counter("aab"), (None, np.int16(4))],
    }


@pytest.mark.parametrize("compression", ["auto", "on", "off"])
def test_a_state_arrives_whole_and_under_the_same_version(peers, compression):
    donor, joiner = peers
    tickets = [peer.open_node(compression=compression) for peer in peers]
    state = everything()
    for peer in peers:
        peer.call("publish", state, step=7, name="run")
    got, back = joiner.fetch(tickets[0], name="run"), donor.fetch(tickets[1], name="run")
    assert_same(got["state"], state)
    assert (got["step"], got["version"]) == (7, back["version"])
    if compression == "on":
        assert got["wire_bytes"] < 0.8 * got["total_bytes"]


def test_a_step_a_part_and_a_bare_address_can_be_asked_for(peers):
    donor, joiner = peers
    ticket = donor.open_node()
    joiner.open_node(key=donor.attribute("key"))
    for step in (1, 2):
        donor.call("publish", {"a": noise(1, step), "b": noise(4)}, step=step)
    got = joiner.fetch(donor.attribute("addresses")[0], step=1, include="a")
    assert_same(got["state"], {"a": noise(1, 1)})
    assert joiner.fetch_in_trio(ticket)["step"] == 2


def test_refusals_keep_their_kinds(peers):
    donor, joiner = peers
    ticket = donor.open_node()
    joiner.open_node()
    with pytest.raises(Failed, match="NoStateError"):
        joiner.fetch(ticket)
    with pytest.raises(Failed, match="NotAuthorizedError"):
        joiner.fetch(donor.attribute("addresses")[0])
    donor.call("publish", {"w": torch.ones(3)})
    with pytest.raises(Failed, match="StateMismatchError"):
        joiner.fetch(ticket, into={"w": torch.ones(4)})


@pytest.mark.parametrize("in_place", [False, True], ids=["new", "into"])
def test_a_follower_gets_sparse_and_dense_deltas(peers, in_place):
    donor, joiner = peers
    ticket = donor.open_node(compression="on")
    joiner.open_node(compression="on")
    state = {"sparse": weights().bfloat16(), "dense": weights(1)}
    joiner.follow(ticket, into={name: torch.zeros_like(t) for name, t in state.items()} if in_place else None)
    for step in range(3):
        state["sparse"][step::100] *= 1.01
        state["dense"] += 1e-6 * weights(2 + step)
        donor.call("publish", state, step=step)
        got = joiner.next_version()
        assert_same(got["state"], state)
        assert got["step"] == step and (step == 0 or got["wire_bytes"] < 0.35 * got["total_bytes"])


def test_a_fetch_resumes_and_reports_the_released_phases(peers):
    donor, joiner = peers
    ticket = donor.open_node(upload_limit=16 * MIB)
    joiner.open_node()
    donor.call("publish", state := noise(32))
    assert "downloading" in joiner.fetch_part(ticket, 8 * MIB)
    got = joiner.fetch(ticket)
    assert_same(got["state"], state)
    assert got["reused_bytes"] >= 4 * MIB


def test_donors_of_both_builds_serve_one_fetch(peers):
    tickets = [peer.open_node(upload_limit=8 * MIB) for peer in peers]
    for peer in peers:
        peer.call("publish", state := noise(32))
    peers[1].open_node("joiner")
    got = peers[1].fetch(tickets, "joiner")
    assert_same(got["state"], state)
    assert [source["wire_bytes"] > MIB for source in got["sources"]] == [True, True]


def test_joiners_of_both_builds_feed_each_other(peers):
    ticket = peers[0].open_node("donor", upload_limit=8 * MIB)
    peers[0].call("publish", state := noise(48), label="donor")
    for peer in peers:
        peer.open_node()
    for fetch in [peer.begin("fetch", ticket) for peer in peers]:
        got = fetch.result()
        assert_same(got["state"], state)
        assert sum(source["wire_bytes"] for source in got["sources"][1:]) > MIB


def test_a_node_that_cannot_be_dialled_calls_back(peers):
    donor, joiner = peers
    ticket = donor.open_node(listen=None)
    donor.call("connect", joiner.open_node())
    donor.call("publish", state := noise(4))
    got = joiner.fetch(ticket)
    assert_same(got["state"], state)
    assert got["sources"][0]["path"] == "reversed"


@pytest.mark.parametrize("relay_build", ["old", "new"])
def test_either_relay_connects_the_two(peers, cli, builds, relay_build):
    donor, joiner = peers
    _, relay = cli.serve(command="relay", env=builds[relay_build].environment())
    ticket = donor.open_node(listen=None, relay=relay)
    joiner.open_node(listen=None)
    donor.call("publish", state := noise(8))
    got = joiner.fetch(ticket)
    assert_same(got["state"], state)
    assert got["sources"][0]["path"] == "relayed"


def test_a_joiner_trains_on_as_its_donor_does(peers):
    donor, joiner = peers
    ticket = donor.open_node()
    joiner.open_node()
    donor.start_run(seed=0)
    joiner.start_run(seed=1)
    donor.train(3)
    assert joiner.join(ticket) == 3
    assert_same(joiner.train(2), donor.train(2))
