"""What a donor knows of its receivers: `receivers`, `drain`, and being compared with."""

from unittest import mock

import numpy as np
import pytest
import torch

import p2psync
from p2psync._serve.receivers import Receivers
from tests.support import MIB, assert_same, noise, once, wait_until


def test_receivers_tells_what_each_holds_and_fetches_and_drain_waits_for_it(donor, joiner, make_proxy):
    assert donor.receivers() == []
    donor.drain()
    donor.publish(noise(1), step=1)
    proxy, seen = make_proxy(donor, freeze_at=2 * MIB), []

    def look():
        seen.extend(donor.receivers())
        with pytest.raises(p2psync.StalledError, match=f"peer {seen[0].peer} still fetching"):
            donor.drain(0.1)
        proxy.thaw()

    versions = joiner.follow(proxy.ticket, progress=once(lambda _: proxy.frozen, look))
    next(versions)
    donor.drain(60)
    donor.publish(noise(4, 1), step=2)
    next(versions)
    donor.drain(60)
    assert [(one.step, one.fetching, one.path) for one in seen] == [(1, 2, "direct")]
    (now,) = donor.receivers()
    assert (now.step, now.fetching) == (2, None)
    wait_until(lambda: donor.receivers()[0].wire_bytes > 5 * MIB)  # a lane counts an answer once it has sent it
    assert donor.receivers("other") == []


def test_drain_lets_the_last_round_finish(donor, make_node, stack):
    donor.publish(noise(1), step=1)
    fleet = [stack.enter_context(make_node().subscribe(donor.ticket)) for _ in range(3)]
    wait_until(lambda: [one.step for one in donor.receivers()] == [1] * 3)
    donor.publish(last := noise(3, 1), step=2)
    donor.drain(60)
    assert [one.step for one in donor.receivers()] == [2] * 3
    donor.close()
    for updates in fleet:
        while updates.wait(60) and (got := updates.apply()).step < 2:
            pass
        assert_same(got.state, last)


def test_a_receiver_that_gave_up_holds_nothing_and_does_not_hold_up_drain(donor, joiner, make_proxy):
    donor.publish({"w": noise(4)}, step=3)
    with pytest.raises(p2psync.StateMismatchError):
        joiner.fetch(donor.ticket, into={"w": torch.zeros(1)})
    proxy = make_proxy(donor, freeze_at=MIB)
    with pytest.raises(ZeroDivisionError):
        joiner.fetch(proxy.ticket, progress=once(lambda _: proxy.frozen, lambda: 1 / 0))
    proxy.thaw()
    donor.drain(60)
    assert [(one.step, one.fetching) for one in donor.receivers()] == [(None, None)]


def test_a_receiver_has_one_grace_to_redial_which_begins_as_its_last_lane_goes():
    receivers, session = Receivers(patience=30), mock.Mock(peer_key=bytes(32), sent=0, lanes=1, is_over=False)
    receivers.asked("default", session, 0)
    receivers.offered("default", session, 0, (b"version", 3))
    session.lanes, session.lane_left_at = 0, 10
    assert receivers.busy(lambda _: None, 11) and not receivers.busy(lambda _: None, 12.1)
    receivers.closed(session, 12.2)  # it has waited for a new lane too
    assert not receivers.busy(lambda _: None, 12.3) and receivers.report("default", 12.3)[0].fetching is None


def model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(1001, 700), torch.nn.LayerNorm(700), torch.nn.Linear(700, 3))


def test_compare_names_exactly_what_differs_and_writes_nothing(donor, joiner):
    donor.publish(model().state_dict())
    ours = model()
    assert joiner.compare(donor.ticket, ours) == []
    ours[0].weight.data[-1, -1] += 1
    ours[1].bias.data[0] = -0.0
    before = {name: tensor.clone() for name, tensor in ours.state_dict().items()}
    assert joiner.compare(donor.ticket, ours) == ["0.weight", "1.bias"]
    assert_same(dict(ours.state_dict()), before)
    assert donor.receivers()[0].wire_bytes < 4000


def test_compare_covers_every_kind_of_value(donor, joiner):
    many = {f"t{i}": torch.full((1,), i) for i in range(2500)}
    same = {"nan": float("nan"), "sparse": torch.eye(3).to_sparse(), "array": np.arange(5), "empty": torch.zeros(0)}
    theirs = {"lr": 0.1, "shape": torch.zeros(2), "dtype": torch.zeros(2), "bytes": b"ab", "theirs": 1}
    ours = {"lr": 0.2, "shape": torch.zeros(1, 2), "dtype": torch.zeros(2).int(), "bytes": b"ac", "ours": noise(1)}
    donor.publish({"many": many, **same, **theirs}, name="all", step=4)
    found = joiner.compare(donor.ticket, {"many": many | {"t2400": many["t0"]}, **same, **ours}, name="all", step=4)
    assert found == ["many.t2400", "lr", "shape", "dtype", "bytes", "ours", "theirs"]


def test_compare_looks_at_each_of_two_tensors_that_only_the_peer_has_tied(donor, joiner):
    small, large = torch.ones(3), noise(2)
    donor.publish({"a": small, "b": small, "c": large, "d": large})
    for changed in "abcd":
        ours = {"a": small.clone(), "b": small.clone(), "c": large.clone(), "d": large.clone()}
        ours[changed][-1] += 1
        assert joiner.compare(donor.ticket, ours) == [changed]


def test_compare_tells_plain_values_apart_that_python_calls_equal(donor, joiner):
    donor.publish({"same": [{"a": 1}], "zero": [0.0], "flag": [{"a": 1}], "nested": [[1], 2], "long": [10**5000]})
    ours = {"same": ({"a": 1},), "zero": [-0.0], "flag": [{"a": True}], "nested": [1, [2]], "long": [1]}
    found = joiner.compare(donor.ticket, ours)
    assert found == ["zero.0", "flag.0.a", "nested.0", "nested.1.0", "long.0", "nested.0.0", "nested.1"]


def test_compare_asks_for_no_hash_of_small_tensors_that_are_all_equal(donor, joiner, monkeypatch):
    donor.publish(state := {f"t{i}": torch.full((5,), i) for i in range(100)})
    monkeypatch.delattr("p2psync._fetch.compare._digests")
    assert joiner.compare(donor.ticket, state) == []
