"""Small training runs, and exact comparison of them."""

import copy
import threading

import torch
from torch import nn

import p2psync
from tests.support import assert_same


class Net(nn.Module):
    """It has buffers and tied weights."""

    def __init__(self, width=16):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.middle = nn.Linear(width, width)
        self.last = nn.Linear(width, width)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.middle(self.norm(self.first(x)).relu()).tanh())


def two_groups(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in parameters if parameter.dim() > 1]},
        {"params": [parameter for parameter in parameters if parameter.dim() < 2], "lr": 0.003},
    ]


def adamw(model):
    return torch.optim.AdamW(two_groups(model), lr=0.01)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)


class Run:
    """Runs with different seeds start from different weights, and get the same batch at each step."""

    def __init__(self, node, seed, *, model=Net, optimizer=adamw, scheduler=warm_up, extra=None, **options):
        torch.manual_seed(seed)
        self.model = model()
        self.optimizer = optimizer(self.model)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.extra = extra(self.model) if extra else {}
        self.scaler = options.get("scaler")
        self.node = node
        self.sync = p2psync.TrainingSync(
            node, model=self.model, optimizer=self.optimizer, scheduler=self.scheduler, extra=self.extra, **options
        )

    def loss(self):
        like = next(self.model.parameters())
        batch = torch.randn(8, like.shape[-1], generator=torch.Generator().manual_seed(self.sync.step))
        batch = batch.to(like.device, like.dtype)
        return (self.model(batch) - batch).square().mean()

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss

    def update(self):
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step(*[self.backward] * isinstance(self.optimizer, torch.optim.LBFGS))
        if self.scheduler:
            plateau = isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            self.scheduler.step(*[float(self.sync.step)] * plateau)
        for subject in self.extra.values():
            if hasattr(subject, "update_parameters"):
                subject.update_parameters(self.model)

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            with self.sync.updating():
                self.update()
        return self

    def state(self):
        """A copy of everything, with the model's names left out, since wrappers change them."""
        others = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler, **self.extra}
        state = {name: subject.state_dict() for name, subject in others.items() if subject is not None}
        return copy.deepcopy({"model": list(self.model.state_dict().values()), **state})


def assert_joins(donor, joiner, **options):
    """The joiner gets the donor's state, and stays with it."""
    got = joiner.sync.load(donor.node.ticket, **options)
    assert joiner.sync.step == donor.sync.step == got.step
    assert_same(joiner.state(), donor.state())
    assert_same(joiner.train(3).state(), donor.train(3).state())
    return got


class Ema:
    """Not a module. As many are, it is written through `.data`, and keeps the tensors that it is given."""

    def __init__(self, model):
        self.updates = 0
        self.shadows = [parameter.detach().clone() for parameter in model.parameters()]

    def update_parameters(self, model):
        self.updates += 1
        for shadow, parameter in zip(self.shadows, model.parameters(), strict=True):
            shadow.data.lerp_(parameter.data, 0.1)

    def state_dict(self):
        return {"updates": self.updates, "shadows": self.shadows}

    def load_state_dict(self, state):
        self.updates, self.shadows = state["updates"], state["shadows"]


class Box:
    """Any state at all."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Phases:
    """A progress callback that other threads can wait on."""

    def __init__(self):
        self._seen = set()
        self._changed = threading.Condition()

    def __call__(self, progress):
        with self._changed:
            self._seen.add(progress.phase)
            self._changed.notify_all()

    def wait_for(self, words):
        with self._changed:
            assert self._changed.wait_for(lambda: any(words in phase for phase in self._seen), 30), self._seen
