"""Lightning's Trainer, Fabric and FSDP1. An epoch has four steps, the last of them short."""

import lightning
import pytest
import torch

import p2psync
from tests.frameworks.lightning_peer import QUIET, LightningPeer, loader_of, module_of
from tests.frameworks.peers import assert_joins, join_at
from tests.training.sides import sides_of


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    yield from sides_of(LightningPeer, tmp_path_factory)


@pytest.fixture
def pair(side):
    return side(1), side(1, "other")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"averages": True},
        {"val_check_interval": 2, "max_steps": 10**6},
        {"package": "pytorch_lightning", "loader": "own", "accumulate_grad_batches": 1},
        {"loop": "fabric"},
    ],
    ids=str,
)
def test_a_joiner_stays_bit_identical_from_any_step_of_an_epoch(pair, options):
    assert_joins(*pair, holds=[0, 1, 3, 4, 6, 7, 8], **options)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loop", ["trainer", "fabric"])
def test_a_donor_that_keeps_stepping_is_joined(side, loop, ranks):
    assert_joins(side(ranks), side(ranks, "other"), loop=loop)


@pytest.mark.parametrize("loader", ["plain", "no length"])
def test_a_plain_loader_goes_on_from_the_donors_batch(pair, loader):
    assert_joins(*pair, holds=[0, 1, 3, 4, 7], loader=loader)


def test_plain_loaders_of_several_ranks_go_on_too(side):
    assert_joins(side(2), side(2, "other"), loader="plain", use_distributed_sampler=True)


def test_all_ranks_call_a_slow_hook_together_and_only_for_a_peer(side):
    assert_joins(side(2), side(2, "other"), more=3, slow_hook=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_finished_run_is_taken_further(donor, joiner, make_node):
    def fit(node, seed, epochs, join=None):
        module = module_of(lightning.pytorch, seed)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, limit_val_batches=0, **QUIET)
        p2psync.lightning.attach(trainer, node, join=join)
        trainer.fit(module, loader_of("stateful"))
        return trainer.global_step, list(module.parameters())

    fit(donor, 0, 2)
    for epochs in (2, 4):
        (step, ours), (expected, theirs) = fit(joiner, 1, epochs, donor.ticket), fit(make_node(), 0, epochs)
        assert step == expected and all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_joins_on_as_many_ranks(side, use_orig_params):
    assert_joins(side(2), side(2, "other"), more=4, loop="fsdp1", use_orig_params=use_orig_params)


@pytest.mark.parametrize(
    ("ranks", "joiner", "words"), [(3, {}, "Join on as many ranks"), (2, {"units": (3, 4)}, "_flat_param only")]
)
def test_fsdp1_refuses_other_ranks_or_units(side, ranks, joiner, words):
    _, [errors] = join_at(side(2), side(ranks, "other"), joiner=joiner, loop="fsdp1", use_orig_params=True)
    assert all(isinstance(error, p2psync.StateMismatchError) and words in str(error) for error in errors), errors


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_on_a_gpu_with_a_scaler(side):
    options = {"accelerator": "cuda", "precision": "16-mixed", "loader": "own"}
    assert_joins(side(1, "gpu"), side(1, "other gpu"), holds=[1, 4], **options)


def test_a_donor_whose_state_cannot_travel_is_told_as_it_attaches(donor):
    class Keeper(lightning.Callback):
        def state_dict(self):
            return {"thing": object()}

    trainer = lightning.Trainer(accelerator="cpu", callbacks=[Keeper()], **QUIET)
    with pytest.raises(p2psync.UnsupportedValueError, match="Keeper.thing"):
        p2psync.lightning.attach(trainer, donor)


def test_a_release_that_is_too_old_to_join_is_refused_by_name_and_still_serves(donor, monkeypatch):
    monkeypatch.setattr(lightning.pytorch, "__version__", "2.5.1.post0")
    with pytest.raises(TypeError, match=r"needs lightning 2\.5\.3 or later, and this is 2\.5\.1\.post0"):
        p2psync.lightning.attach(lightning.Trainer(**QUIET), donor, join=donor.ticket)
    p2psync.lightning.attach(lightning.Trainer(**QUIET), donor)
