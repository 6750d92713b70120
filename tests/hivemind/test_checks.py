"""A state that does not fit is refused before it moves, and changes nothing."""

import functools

import hivemind
import pytest
import torch

from p2psync import LimitExceededError, StateMismatchError
from tests.hivemind.peer import digest, power_sgd
from tests.support import wait_until

SHAPES = [(8, 4), (4,)]
MISFITS = {
    "a shape that would broadcast": (
        {"shapes": [(1, 4), (4,)]},
        r"parameter 0 is .*\[1, 4\] at the peer.*\[8, 4\] here",
    ),
    "more parameters": (
        {"shapes": [*SHAPES, (4,)]},
        r"state\.2\.exp_avg is only at the peer|optimizer has \d+ entries",
    ),
    "another optimizer": (
        {"optimizer": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)},
        r"dampening is only at the peer|optimizer has \d+ entries",
    ),
    "more extra tensors": ({"extras": [(5,), (5,)]}, r"has 10 tensors, and this peer has 9|\[5\] at the peer"),
}


def bytes_moved(peer):
    return peer.averager._last_load.most_bytes


@pytest.mark.parametrize("stock", [False, True], ids=["our donor", "stock donor"])
@pytest.mark.parametrize("misfit", MISFITS)
def test_a_misfit_is_named_and_changes_nothing(peers, run, misfit, stock):
    donor, joiner, _ = peers
    options, message = MISFITS[misfit]
    donor.build("state", run, stock=stock, **{"shapes": SHAPES, **options})
    donor.step(2)
    joiner.build("state", run, seed=1, shapes=SHAPES)
    joiner.await_donors(1)
    before = joiner.state()
    with pytest.raises(StateMismatchError, match=message) as caught:
        joiner.load()
    assert donor.id() in str(caught.value)
    assert joiner.state() == before
    assert stock or joiner.run(bytes_moved) == 0


def test_a_mismatch_with_every_donor_raises_out_of_the_optimizer(peers, run):
    *donors, joiner = peers
    for donor in donors:
        donor.build("state", f"{run}_state_averager", stock=donor is donors[0], shapes=[(3,)])
    joiner.build("optimizer", run, shapes=[(4,)])
    joiner.await_donors(2)
    with pytest.raises(StateMismatchError) as caught:
        joiner.load()
    assert all(f"peer {donor.id()} has a state that does not fit" in str(caught.value) for donor in donors)


@pytest.mark.parametrize("priority", [0, 1], ids=["beside it", "ahead of it"])
def test_a_donor_that_fits_is_found_behind_one_that_does_not(peers, run, priority):
    wrong, right, joiner = peers
    wrong.build("state", run, shapes=[(3,)])
    wrong.step(2)
    wrong.set(state_sharing_priority=priority)
    right.build("state", run)
    joiner.build("state", run, seed=1)
    joiner.await_donors(2)
    joiner.await_donors(2 - priority, priority=priority)
    joiner.load()
    assert joiner.state() == right.state()


@pytest.mark.parametrize("stock", [False, True], ids=["our donor", "stock donor"])
def test_a_wild_epoch_is_refused(peers, run, stock):
    donor, joiner, _ = peers
    donor.build("state", run, stock=stock)
    donor.set(local_epoch=2**60)
    joiner.build("state", run)
    joiner.await_donors(1)
    with pytest.raises(StateMismatchError, match=f"epoch {2**60}, which is not plausible"):
        joiner.load()


def test_a_newcomer_with_the_wrong_model_is_no_error_to_a_peer_that_is_ahead(peers, run):
    newcomer, leader, _ = peers
    newcomer.build("state", run, shapes=[(3,)])
    leader.build("state", run)
    leader.step(3)
    leader.await_donors(1)
    before = leader.state()
    leader.load()
    assert leader.state() == before and "is at epoch 0, behind this peer's 3" in leader.log("ERROR")


def test_another_floating_point_dtype_is_converted(peers, run):
    donor, joiner, _ = peers
    donor.build("state", run)
    joiner.build("state", run, seed=1, dtype=torch.bfloat16)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state()["model"] == donor.run(as_bfloat16)


def as_bfloat16(peer):
    return [digest(parameter.bfloat16()) for parameter in peer.parameters]


def test_another_power_sgd_rank_is_refused(peers, run):
    donor, joiner, _ = peers
    donor.build("optimizer", run, grad_averager_factory=power_sgd(1))
    joiner.build("optimizer", run, grad_averager_factory=power_sgd(2))
    joiner.await_donors(1, prefix=f"{run}_grad_averager")
    with pytest.raises(StateMismatchError, match=r"PowerSGD matrix 0 is .*\[32, 1\] at the peer"):
        joiner.load()


@pytest.mark.parametrize("stock", [False, True], ids=["our donor", "stock donor"])
def test_max_state_size_holds_on_both_paths(peers, run, stock):
    donor, joiner, _ = peers
    donor.build("plain", run, stock=stock, shapes=[(1000, 1000)])
    joiner.build("plain", run, node_options={"max_state_size": 10**6})
    joiner.await_donors(1)
    with pytest.raises(LimitExceededError, match="max_state_size"):
        joiner.load()


def test_parameters_that_the_joiner_already_holds_do_not_travel(peers, run):
    donor, joiner, _ = peers
    options = {"shapes": [(1000, 1000)], "optimizer": functools.partial(torch.optim.SGD, lr=0.1)}
    donor.build("state", run, **options)
    joiner.build("state", run, **options)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.report().wire_bytes < 0.01 * joiner.report().total_bytes


def test_another_newcomer_does_not_hide_a_mismatch_with_the_run(peers, run):
    leader, newcomer, joiner = peers
    leader.build("optimizer", run, shapes=[(3,)], target_batch_size=2)
    leader.step(4)
    leader.announce_epoch()
    newcomer.build("state", f"{run}_state_averager")
    joiner.build("optimizer", run)
    joiner.await_donors(2)
    wait_until(lambda: joiner.run(global_epoch) >= 2)
    with pytest.raises(StateMismatchError, match="has yet to catch up with the run"):
        joiner.load()


def global_epoch(peer):
    return peer.subject.tracker.global_epoch


class Padding(hivemind.compression.NoCompression):
    def compress(self, *args, **kwargs):
        tensor = super().compress(*args, **kwargs)
        tensor.buffer += bytes(8 << 20)
        return tensor


def test_a_stock_donor_cannot_send_more_than_a_tensor_holds(peers, run):
    donor, joiner, _ = peers
    donor.build("plain", run, stock=True, state_compression=Padding())
    joiner.build("plain", run)
    joiner.await_donors(1)
    assert joiner.load() is None
    assert "more data than a tensor of shape [64, 32] can hold" in joiner.log("ERROR")
