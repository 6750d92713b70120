"""Many members of `average=True` in one process. The training and the method are real; the clock and the links are not.

Time is counted in steps of the fastest member. A member sends a copy of its message to each other member through its
uplink. A round ends a round trip after the last member's last byte has left. Each member applies it at the end of its
next step, and then makes its next message.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from bench.local_tasks import Task
from p2psync._training.averaging.method import Change, Method
from p2psync._training.averaging.method_settings import Averaging


@dataclass(frozen=True)
class Link:
    bits: float
    """What an uplink carries in one step, for each parameter."""
    delay: float = 0.2
    """A round trip, in steps."""


@dataclass
class Run:
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Times, and the first member's held-out loss at each. The last is the merged model's."""
    bits: float = 0.0
    """The size of a member's messages, the last included, for each parameter and step."""

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


class Trainer:
    updating: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def __init__(self, task: Task, model: nn.Module, seed: int, number: int) -> None:
        self.task, self.model = task, copy.deepcopy(model)
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = task.optimizer(self.weights)
        self._rate = self.optimizer.defaults["lr"]
        self.data = torch.Generator().manual_seed(1000 * seed + number)

    def step(self, run_step: float, batch: torch.Tensor | None = None) -> None:
        self.optimizer.param_groups[0]["lr"] = self._rate * self.task.rate_at(run_step)
        self.model(self.task.draw(self.data) if batch is None else batch).backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        with self.updating():
            self.optimizer.step()
        self.optimizer.zero_grad()


def first_model(task: Task, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return task.model()


def ddp(task: Task, members: int, seed: int = 0, *, every: int = 0) -> Run:
    """The members' batches as one, which is what DDP computes. One member is training alone. Time is in steps."""
    trainer, run = Trainer(task, first_model(task, seed), seed, 0), Run(bits=32.0)
    streams = [torch.Generator().manual_seed(1000 * seed + number) for number in range(members)]
    for step in range(1, task.steps + 1):
        trainer.step(step - 1, torch.cat([task.draw(stream) for stream in streams]))
        if step == task.steps or (every and step % every == 0):
            run.curve.append((step, task.loss(trainer.model)))
    return run


class Member(Trainer):
    method: Method
    speed: float
    due: float
    """When its next step ends."""
    corrections: list[Change]
    ready: float
    """A newcomer has the state from this time on."""


def averaged(
    task: Task,
    speeds: Sequence[float],
    link: Link,
    seed: int = 0,
    *,
    settings: Averaging = Averaging(),  # noqa: B008
    period: float = 3,
    churn: int = 0,
    join: int = 0,
    every: int = 0,
) -> Run:
    """A message is as large as leaves in `period` steps. Every `churn` steps the oldest member dies and a newcomer
    comes, which trains from `join` steps later."""
    model, numbers, run = first_model(task, seed), itertools.count(), Run()
    members: dict[int, Member] = {}
    flying: dict[int, tuple[float, Change]] = {}
    sent = 0

    def add(speed: float, now: float) -> Member:
        number = next(numbers)
        member = members[number] = Member(task, model, seed, number)
        member.method, member.corrections = Method(member.weights, settings), []
        member.speed, member.ready, member.due = speed, now, now + 1 / speed
        return member

    def others(number: int, now: float) -> list[float]:
        return [each.speed for key, each in members.items() if key != number and each.ready <= now]

    def land(now: float) -> None:
        awaited = [number for number, member in members.items() if member.ready <= now]
        if all(flying.get(number, (math.inf,))[0] <= now for number in awaited):
            changes = {number: change for number, (_, change) in flying.items() if number in members}
            flying.clear()
            for number, member in members.items():
                member.corrections.append(member.method.merge(changes, number))

    for speed in speeds:
        add(speed / max(speeds), 0)
    next_churn, next_look = churn or math.inf, every or math.inf
    while True:
        number, member = min(members.items(), key=lambda item: item[1].due)
        now = member.due
        if now > task.steps + 1e-6:
            break
        if now > next_look:
            run.curve.append((next_look, task.loss(next(iter(members.values())).model)))
            next_look += every
        if now > next_churn:
            gone, donor = members.pop(min(members)), members[min(members)]
            newcomer = add(gone.speed, now + join)
            newcomer.method.shared.copy_(donor.method.shared)
            newcomer.method.reset()
            newcomer.optimizer.load_state_dict(copy.deepcopy(donor.optimizer.state_dict()))
            next_churn += churn
            continue
        member.step(now - 1 / member.speed)
        member.due += 1 / member.speed
        land(now)
        while member.corrections:
            member.method.correct(member.corrections.pop(0))
        if number not in flying:
            rate = link.bits * member.method.total / 8 / (len(members) - 1)
            message = member.method.propose(int(rate * period), member.speed, others(number, now))
            flying[number] = now + len(message) / rate + link.delay, member.method.read(message)
            sent += len(message)
    land(math.inf)
    last = {}
    for number, member in members.items():
        while member.corrections:
            member.method.correct(member.corrections.pop(0))
        if member.ready < task.steps:
            message = member.method.propose_last(member.speed, others(number, task.steps))
            sent += len(message)
            last[number] = member.method.read(message)
    for member in members.values():
        member.method.merge(last, None)
        member.method.reset()
    assert all(torch.equal(each.method.shared, member.method.shared) for each in members.values())
    run.curve.append((task.steps, task.loss(member.model)))
    run.bits = 8 * sent / len(speeds) / member.method.total / task.steps
    return run
