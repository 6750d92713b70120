"""Objects with a state_dict, which travel along with a load."""

import copy
import threading
import time

import pytest
import torch

import p2psync.hivemind
from p2psync import StateMismatchError, UnsupportedValueError
from p2psync._store.live import Patience, Torn
from p2psync.hivemind._state.extra import ExtraState
from tests.hivemind.peer import digest, random_tensors
from tests.support import wait_until


class Ema:
    """Like that of diffusers, it keeps a copy of whatever it is given."""

    def __init__(self, seed=0, shapes=((300, 300), (5,))):
        self.state = {"updates": seed, "shadow": random_tensors(shapes, seed)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = copy.deepcopy(state)


class Fussy(Ema):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        if state["updates"] == 7:
            raise ValueError("not seven")


def extras(peer):
    states = {name: subject.state_dict() for name, subject in peer.averager._extra.objects.items()}
    return torch.utils._pytree.tree_map_only(torch.Tensor, digest, states)


def meet(peers, run, at_donor, at_joiner):
    donor, joiner, _ = peers
    donor.build("optimizer", run, **at_donor)
    donor.step(2)
    joiner.build("optimizer", run, seed=1, **at_joiner)
    joiner.await_donors(1)
    return donor, joiner


def test_objects_and_modules_arrive_with_the_parameters(peers, run):
    options = ({"extra_state": {"ema": Ema(seed), "head": torch.nn.Linear(3, 3)}} for seed in (7, 8))
    donor, joiner = meet(peers, run, *options)
    assert joiner.run(extras) != donor.run(extras)
    joiner.load()
    assert joiner.state() == donor.state() and joiner.run(extras) == donor.run(extras)
    assert not joiner.log("WARNING", "ERROR")


def load_by_the_averager(peer):
    peer.averager.load_state_from_peers()


def served_when_away(peer):
    with peer.averager._extra.still(Patience()) as (states, _):
        return torch.utils._pytree.tree_map_only(torch.Tensor, digest, states)


def test_what_the_averager_alone_has_loaded_is_served_on(peers, run):
    donor, joiner = meet(peers, run, *({"extra_state": Ema(seed, shapes=[(5,)])} for seed in (7, 8)))
    joiner.run(load_by_the_averager)
    assert joiner.run(served_when_away) == donor.run(extras)


def test_what_is_restored_before_the_first_step_is_not_served_as_it_was():
    extra = ExtraState(head := torch.nn.Linear(3, 3))
    head.load_state_dict(torch.nn.Linear(3, 3).state_dict())
    with pytest.raises(Torn), extra.still(Patience()):
        pass


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "ours, without any"])
def test_other_peers_load_the_rest_from_such_a_donor(peers, run, stock):
    donor, joiner = meet(peers, run, {"extra_state": Ema(7)}, {"stock": stock})
    joiner.load()
    assert joiner.state() == donor.state()
    assert stock or joiner.report().wire_bytes < 300 * 300


@pytest.mark.parametrize("theirs", [None, {"other": Ema()}])
def test_a_p2psync_donor_that_lacks_it_is_a_mismatch(peers, run, theirs):
    _, joiner = meet(peers, run, {"extra_state": theirs}, {"extra_state": {"ema": Ema()}})
    before = joiner.state()
    with pytest.raises(StateMismatchError, match="extra_state 'ema' is only here"):
        joiner.load()
    assert joiner.state() == before


def test_a_stock_donor_is_warned_of(peers, run):
    donor, joiner = meet(peers, run, {"stock": True}, {"extra_state": {"ema": Ema()}})
    before = joiner.run(extras)
    joiner.load()
    assert joiner.state() == donor.state() and joiner.run(extras) == before
    assert "The donor sent no ema, so this peer keeps its own" in joiner.log("WARNING")


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (Ema(shapes=[(300, 300), (6,)]), r"extra_state.shadow.1 is .*\[5\] at the peer, and .*\[6\] here"),
        (Ema(shapes=[(300, 300)]), "extra_state.shadow.1 is only at the peer"),
        (Fussy(), "extra_state refused the peer's state .*not seven"),
    ],
)
def test_one_that_does_not_fit_changes_nothing(peers, run, own, message):
    _, joiner = meet(peers, run, {"extra_state": Ema(7)}, {"extra_state": own})
    before = joiner.state(), joiner.run(extras)
    with pytest.raises(StateMismatchError, match=message):
        joiner.load()
    assert (joiner.state(), joiner.run(extras)) == before


def keep_updating(peer, in_closure):
    """Slowly, so that a copy that is taken at any moment is nearly sure to be torn."""
    ema = peer.averager._extra.objects["extra_state"]

    def update():
        for tensor in ema.state["shadow"]:
            tensor.fill_(ema.state["updates"] + 1)
            time.sleep(0.01)
        ema.state["updates"] += 1

    def train():
        while not peer.stop.is_set():
            for parameter in peer.parameters:
                parameter.grad = torch.zeros_like(parameter)
            peer.subject.step(update) if in_closure else (update(), peer.subject.step())

    update()
    peer.subject.step(lambda: [setattr(p, "grad", torch.zeros_like(p)) for p in peer.parameters])
    peer.stop.clear()
    peer.stepper = threading.Thread(target=train, daemon=True)
    peer.stepper.start()


def counts(peer):
    state = peer.averager._extra.objects["extra_state"].state
    return {state["updates"], *map(int, state["shadow"])}


@pytest.mark.parametrize("in_closure", [False, True], ids=["between steps", "in the closure"])
def test_one_that_training_keeps_updating_arrives_whole(peers, run, in_closure):
    donor, joiner, _ = peers
    for peer in (donor, joiner):
        peer.build("optimizer", run, target_batch_size=10**9, extra_state=Ema(shapes=[()] * 8))
    donor.run(keep_updating, in_closure)
    joiner.await_donors(1)
    seen = set()
    while len(seen) < 4:
        joiner.load()
        (count,) = joiner.run(counts)
        seen.add(count)


def shadows(peer):
    return peer.averager._extra.objects["extra_state"].state["shadow"]


def add_to(peer, which, amount):
    """Through `data`, which moves no version counter."""
    for tensor in shadows(peer)[which]:
        tensor.data.add_(amount)


def fill(peer):
    for tensor in shadows(peer):
        tensor.fill_(0)
    peer.batch()


def values(peer):
    return set(torch.cat(shadows(peer)).tolist())


@pytest.mark.parametrize(("rest", "then_steps", "expected"), [((slice(2, 4), 1), True, 1), ((slice(2), -1), False, 0)])
def test_one_that_is_half_changed_is_not_served_until_a_step_or_until_it_is_back(
    peers, run, rest, then_steps, expected
):
    donor, joiner, _ = peers
    for peer in (donor, joiner):
        peer.build("optimizer", run, target_batch_size=10**9, extra_state=Ema(shapes=[(50_000,)] * 4))
    donor.run(fill)
    donor.run(add_to, slice(2), 1)
    joiner.await_donors(1)
    loading = joiner.begin("load")
    wait_until(lambda: "has changed since the last" in donor.run(obstacle))
    donor.run(add_to, *rest)
    if then_steps:
        donor.keep_stepping()
    loading.result()
    assert joiner.run(values) == {expected}


def obstacle(peer):
    return peer.averager._extra._obstacle


def change_during_the_next_copy(peer):
    """And change it back, so that only a look at the copy can tell."""
    stager = peer.averager._endpoint.core.stager
    peer.copies = 0

    def gather(*args, **options):
        del stager.gather
        add_to(peer, slice(2), 1)
        stager.gather(*args, **options)
        add_to(peer, slice(2), -1)
        peer.copies += 1

    stager.gather = gather


def copies(peer):
    return peer.copies


def test_a_copy_that_tears_while_training_is_away_is_made_again(peers, run):
    donor, joiner, _ = peers
    for peer in (donor, joiner):
        peer.build("optimizer", run, target_batch_size=10**9, extra_state=Ema(shapes=[(50_000,)] * 4))
    donor.run(fill)
    donor.run(change_during_the_next_copy)
    joiner.await_donors(1)
    joiner.load()
    assert donor.run(copies) == 1 and joiner.run(values) == {0}


def install_with_a_function(peer, seed):
    p2psync.hivemind.install(extra_state=lambda: {"ema": peer.ema})
    peer.ema = Ema(seed)


def test_install_gives_it_to_optimizers_that_are_built_later(peers, make_peer, run):
    joiner = make_peer(peers[0].addresses())
    joiner.run(install_with_a_function, 1)
    donor, _ = meet([peers[0], joiner, None], run, {"extra_state": {"ema": Ema(7)}}, {})
    joiner.load()
    assert joiner.run(extras) == donor.run(extras)


def test_what_cannot_travel_is_refused_when_the_optimizer_is_built(peers, run):
    with pytest.raises(TypeError, match="'ema' is a Tensor.*extra_tensors"):
        peers[0].build("optimizer", run, extra_state={"ema": torch.ones(1)})
    (unfit := Ema()).state["updates"] = object()
    with pytest.raises(UnsupportedValueError, match="extra_state.ema.updates"):
        peers[0].build("optimizer", run, extra_state={"ema": unfit})
