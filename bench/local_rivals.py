"""The update rules of torchft's DiLoCo and of hivemind's local updates, on the simulator's clock.

Their code does not run here. Both are taken at their best: values cost 8 bits and lose nothing by it, the all-reduce
fills the link, and a round takes no time to form.
"""

from __future__ import annotations

import math

import torch
from torch.nn.utils import parameters_to_vector

from bench.local_simulator import Link, Run, Trainer, first_model
from bench.local_tasks import Task

BITS = 8


def all_reduce_time(bits: float, members: int, link: Link) -> float:
    """In steps, for `bits` for each parameter."""
    return bits * 2 * (members - 1) / members / link.bits + link.delay


def diloco(
    task: Task,
    members: int,
    link: Link,
    seed: int = 0,
    *,
    sync_every: int,
    rate: float,
    momentum: float,
    alpha: float,
    fragments: int = 10,
    every: int,
) -> Run:
    """As `torchft.local_sgd.DiLoCo`. A fragment travels while training goes on, for as long as torchft allows."""
    trainers, weights = _team(task, members, seed)
    shared = weights[0].clone().chunk(fragments)
    outer = [torch.optim.SGD([part], rate, momentum, nesterov=momentum > 0) for part in shared]
    turn, sending = sync_every // fragments, all_reduce_time(BITS / fragments, members, link)
    lag, now, run = min(math.ceil(sending), turn - 1), 0.0, Run()
    for step in range(1, task.steps + 1):
        _step(trainers, step)
        now, which = now + 1, (step - 1) // turn % fragments
        own = weights.chunk(fragments, dim=1)[which]
        if (step + lag) % turn == 0:
            shared[which].grad = shared[which] - own.mean(0)
        if step % turn == 0:
            outer[which].step()
            own.lerp_(shared[which].expand_as(own), 1 - alpha)
            now += max(sending - lag, 0)
        if step % every == 0:
            run.curve.append((now, task.loss(trainers[0].model)))
    return run


def hivemind(task: Task, members: int, link: Link, seed: int = 0, *, sync_every: int, behind: bool, every: int) -> Run:
    """As `hivemind.Optimizer(use_local_updates=True)`. `behind` is `delay_state_averaging` with the delta rule."""
    trainers, weights = _team(task, members, seed)
    sending, now, run = all_reduce_time(BITS, members, link), 0.0, Run()
    due, correction = 0, None
    for step in range(1, task.steps + 1):
        _step(trainers, step)
        now += 1
        if step % sync_every == 0 and correction is None:
            due, correction = step + behind * math.ceil(sending), weights.mean(0) - weights
            now += 0 if behind else sending
        if correction is not None and step == due:
            weights += correction
            correction = None
        if step % every == 0:
            run.curve.append((now, task.loss(trainers[0].model)))
    return run


def _team(task: Task, members: int, seed: int) -> tuple[list[Trainer], torch.Tensor]:
    """The trainers, and one row for each that holds its weights."""
    model = first_model(task, seed)
    trainers = [Trainer(task, model, seed, number) for number in range(members)]
    rows = torch.stack([parameters_to_vector(trainer.weights).detach() for trainer in trainers])
    for trainer, row in zip(trainers, rows, strict=True):
        torch.nn.utils.vector_to_parameters(row, trainer.weights)
    return trainers, rows


def _step(trainers: list[Trainer], step: int) -> None:
    for trainer in trainers:
        trainer.step(step - 1)
