"""A joiner takes over the donor's state, and then stays bit-identical with it."""

import functools
import inspect
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim import swa_utils

import p2psync
from tests.support import assert_same
from tests.training.runs import Box, Ema, Net, Run, assert_joins, two_groups, warm_up


def classes_in(module, base):
    found = (value for name, value in vars(module).items() if inspect.isclass(value) and not name.startswith("_"))
    return [kind for kind in found if issubclass(kind, base) and kind is not base]


SETTINGS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "centered": True}, "Adam": {"amsgrad": True}}
OPTIMIZERS = [
    pytest.param(kind, {flag: True} if flag else {}, id=f"{kind.__name__}-{flag or 'plain'}")
    for kind in classes_in(optim, optim.Optimizer)
    for flag in ("", "foreach", "fused")
    if not flag or flag in inspect.signature(kind).parameters
]


class Lookup(nn.Embedding):
    def __init__(self):
        super().__init__(32, 16, sparse=True)

    def forward(self, x):
        return super().forward(x.argmax(1))


@pytest.mark.parametrize(("kind", "flags"), OPTIMIZERS)
def test_every_optimizer_joined_in_mid_warm_up(donor, joiner, kind, flags):
    def optimizer(model):
        groups = two_groups(model)
        if kind.__name__ in ("LBFGS", "Muon", "SparseAdam"):  # one group, matrices only
            groups = groups[:1]
        return kind(groups, lr=0.01, **flags, **SETTINGS.get(kind.__name__, {}))

    options = {"optimizer": optimizer, "model": Lookup if kind is optim.SparseAdam else Net}
    assert_joins(Run(donor, 0, **options).train(4), Run(joiner, 1, **options))


class Ramp:
    """A callable with state, which LambdaLR saves."""

    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return self.calls / 10


def decay(optimizer):
    return schedulers.ExponentialLR(optimizer, 0.9)


SCHEDULERS = {
    "ChainedScheduler": lambda o: {"schedulers": [warm_up(o), decay(o)]},
    "ConstantLR": lambda o: {"total_iters": 6},
    "CosineAnnealingLR": lambda o: {"T_max": 10},
    "CosineAnnealingWarmRestarts": lambda o: {"T_0": 3, "T_mult": 2},
    "CyclicLR": lambda o: {"base_lr": 0.001, "max_lr": 0.01, "step_size_up": 5, "scale_fn": lambda x: 0.9**x},
    "ExponentialLR": lambda o: {"gamma": 0.9},
    "LambdaLR": lambda o: {"lr_lambda": [functools.partial(min, 3), Ramp()]},
    "LinearLR": lambda o: {"total_iters": 10},
    "MultiStepLR": lambda o: {"milestones": [2, 6]},
    "MultiplicativeLR": lambda o: {"lr_lambda": lambda step: 1.1},
    "OneCycleLR": lambda o: {"max_lr": 0.01, "total_steps": 20},
    "PolynomialLR": lambda o: {"total_iters": 10, "power": 2},
    "ReduceLROnPlateau": lambda o: {"patience": 1},
    "SWALR": lambda o: {"swa_lr": 0.05},
    "SequentialLR": lambda o: {"schedulers": [warm_up(o), decay(o)], "milestones": [6]},
    "StepLR": lambda o: {"step_size": 3},
}


@pytest.mark.parametrize("kind", [*classes_in(schedulers, schedulers.LRScheduler), swa_utils.SWALR])
def test_every_scheduler(donor, joiner, kind):
    def scheduler(optimizer):
        return kind(optimizer=optimizer, **SCHEDULERS[kind.__name__](optimizer))

    assert_joins(Run(donor, 0, scheduler=scheduler).train(4), Run(joiner, 1, scheduler=scheduler))


def test_a_scheduler_keeps_its_own_functions(donor, joiner):
    class Shaped(schedulers.LRScheduler):
        def __init__(self, optimizer):
            self.shape = lambda step: (step + 1) / 10
            super().__init__(optimizer)

        def get_lr(self):
            return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]

    old, new = Run(donor, 0, scheduler=Shaped).train(4), Run(joiner, 1, scheduler=Shaped)
    new.sync.load(donor.ticket)
    assert_same(new.train(2).state()["optimizer"], old.train(2).state()["optimizer"])


@pytest.mark.parametrize("kind", [optim.NAdam, optim.ASGD])
def test_float32_scalars_are_not_rounded_in_a_bfloat16_run(donor, joiner, kind):
    options = {"model": lambda: Net().bfloat16(), "optimizer": lambda model: kind(model.parameters())}
    assert_joins(Run(donor, 0, **options).train(4), Run(joiner, 1, **options))


def test_an_optimizer_with_its_own_loading_code_gets_to_run_it(donor, joiner):
    class Counting(optim.Adam):
        loaded = None

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.loaded = int(state["state"][0]["step"])

    new = Run(joiner, 1, optimizer=lambda model: Counting(model.parameters())).train()
    assert_joins(Run(donor, 0, optimizer=lambda model: Counting(model.parameters())).train(4), new)
    assert new.optimizer.loaded == 4


@pytest.mark.parametrize("steps_before", [0, 2])
def test_grad_scaler(donor, joiner, steps_before):
    old, new = (
        Run(node, seed, scaler=torch.amp.GradScaler("cpu", growth_interval=3))
        for seed, node in enumerate([donor, joiner])
    )
    assert_joins(old.train(4), new.train(steps_before))
    assert new.scaler.get_scale() == 4 * 2**16


def test_extra_objects_of_every_kind(donor, joiner):
    def extra(model):
        return {
            "ema": Ema(model),
            "swa": swa_utils.AveragedModel(model, use_buffers=False),
            "loader": Box(order=np.random.permutation(10), seen={random.random()}, token=random.randbytes(5000)),
        }

    options = {"model": lambda: Net(64), "extra": extra}
    assert_joins(Run(donor, 0, **options).train(4), Run(joiner, 1, **options))


def test_a_modules_extra_state(donor, joiner):
    class Counting(Net):
        batches = 0

        def forward(self, x):
            self.batches += 1
            return super().forward(x) / self.batches

        def get_extra_state(self):
            return {"batches": self.batches}

        def set_extra_state(self, state):
            self.batches = state["batches"]

    assert_joins(Run(donor, 0, model=Counting).train(4), Run(joiner, 1, model=Counting))


@pytest.mark.parametrize("wanted", [True, False])
def test_random_numbers_are_taken_over_on_request(donor, joiner, wanted):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    Run(donor, 0, rng=True).train(2)
    theirs = draw()
    Run(joiner, 1, rng=wanted).sync.load(donor.ticket)
    assert [a == b for a, b in zip(draw(), theirs, strict=True)] == [wanted] * 3


def test_before_the_first_block_a_stepped_joiner_goes_back_to_the_start(donor, joiner):
    assert assert_joins(Run(donor, 0), Run(joiner, 1).train(2)).step == 0


def test_tensors_and_groups_keep_their_identity(donor, joiner):
    def optimizer(model):
        return optim.Adam(model.parameters(), lr=torch.tensor(0.01))

    def objects(run):
        statistics = [value for state in run.optimizer.state.values() for value in state.values()]
        (group,) = run.optimizer.param_groups
        return [group, group["lr"], *group["params"], *statistics, *run.model.state_dict(keep_vars=True).values()]

    old, new = Run(donor, 0, optimizer=optimizer).train(4), Run(joiner, 1, optimizer=optimizer).train()
    before = objects(new)
    new.sync.load(donor.ticket)
    assert list(map(id, objects(new))) == list(map(id, before))
    assert new.model.last.weight is new.model.first.weight
    assert_same(new.train(2).state(), old.train(2).state())


def test_new_optimizer_state_is_laid_out_like_its_parameter(donor, joiner):
    def transposed():
        model = Net()
        model.middle.weight.data = model.middle.weight.data.t()
        return model

    new = Run(joiner, 1, model=transposed)
    assert_joins(Run(donor, 0, model=transposed).train(2), new)
    for parameter, state in new.optimizer.state.items():
        moment = state["exp_avg"]
        assert moment.stride() == parameter.stride()
        assert moment.untyped_storage().resizable()  # torch allocated it


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled_inside():
    model = Net()
    model.middle = torch.compile(model.middle, backend="eager")
    return model


WRAPPED = {
    "plain": Net,
    "ddp": lambda: nn.parallel.DistributedDataParallel(Net()),
    "compiled": lambda: torch.compile(Net(), backend="eager"),
    "compiled ddp": lambda: torch.compile(nn.parallel.DistributedDataParallel(Net()), backend="eager"),
    "ddp compiled inside": lambda: nn.parallel.DistributedDataParallel(compiled_inside()),
}


@pytest.mark.parametrize("wrapped", list(WRAPPED)[1:])
@pytest.mark.parametrize("side", ["donor", "joiner"])
def test_wrappers_make_no_difference(one_rank, donor, joiner, wrapped, side):
    there, here = (wrapped, "plain") if side == "donor" else ("plain", wrapped)
    with torch.compiler.set_stance("force_eager"):
        assert_joins(Run(donor, 0, model=WRAPPED[there]).train(2), Run(joiner, 1, model=WRAPPED[here]))


def test_a_layer_that_is_really_called_module_keeps_its_name(donor, joiner):
    p2psync.TrainingSync(donor, model=nn.ModuleDict({"module": nn.Linear(2, 2)}))
    assert list(joiner.fetch(donor.ticket).state["model"]) == ["module.weight", "module.bias"]


def test_a_plain_fetch_gives_state_dicts(donor, joiner):
    old = Run(donor, 0, model=WRAPPED["compiled"], extra=lambda model: {"ema": Ema(model)}, step=100)
    with torch.compiler.set_stance("force_eager"):
        old.train(2)
    state = joiner.fetch(donor.ticket).state
    assert list(state) == ["model", "optimizer", "scheduler", "extra", "step", "training_sync"]
    assert (state["step"], state["extra"]["ema"]["updates"], state["training_sync"]["format"]) == (102, 2, 1)
    model = Net()
    model.load_state_dict(state["model"])
    assert_same(state["optimizer"], old.optimizer.state_dict())
    assert_same(list(model.state_dict().values()), old.state()["model"])


def test_the_furthest_of_several_donors_is_taken_and_passed_on(make_node):
    behind, ahead, middle, last = (Run(make_node(), seed, name="run") for seed in range(4))
    behind.train(2)
    ahead.train(5)
    assert middle.sync.load([behind.node.ticket, ahead.node.ticket]).step == 5
    assert_joins(middle, last)
    assert_same(last.state(), ahead.train(3).state())


def test_a_restored_checkpoint_is_served_once_the_step_is_set(donor, joiner):
    old = Run(donor, 0)
    joiner.fetch(donor.ticket)
    old.model.load_state_dict(Net().state_dict())
    old.sync.step = 40
    assert assert_joins(old, Run(joiner, 1)).step == 40


def diloco(node, seed):
    """The outer optimizer steps copies of the weights, which belong to no module."""
    torch.manual_seed(seed)
    model = nn.Linear(8, 8)
    anchors = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    extra = {"outer": optim.SGD(anchors, lr=0.7, momentum=0.9)}
    return anchors, p2psync.TrainingSync(node, model=model, extra=extra)


def test_parameters_that_only_an_optimizer_holds_travel_too(donor, joiner):
    (theirs, _), (ours, sync) = diloco(donor, 0), diloco(joiner, 1)
    sync.load(donor.ticket)
    assert_same(ours, theirs)


def test_a_peer_that_leaves_such_parameters_out_is_refused(donor, joiner):
    diloco(donor, 0)
    state = joiner.fetch(donor.ticket).state
    del state["parameters"]
    donor.unpublish()
    donor.publish(state)
    _, sync = diloco(joiner, 1)
    with pytest.raises(p2psync.StateMismatchError, match="parameters of extra.outer .* no synced module"):
        sync.load(donor.ticket)
