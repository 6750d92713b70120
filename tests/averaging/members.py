"""Members that fit a small model on threads of their own."""

import threading
import time

import torch

import p2psync
from tests.support import assert_same, wait_until

INPUTS = 32
_TEACHER = torch.randn(INPUTS, 4, generator=torch.Generator().manual_seed(0))


def batch(seed):
    inputs = torch.randn(16, INPUTS, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs @ _TEACHER / INPUTS**0.5


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(INPUTS, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 4))


class Trainee:
    def __init__(self, node, ticket=None, *, model=None, pause=0.004, lr=3e-3, **options):
        self.node, self.model, self.pause = node, model or new_model(), pause
        self.optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], lr=lr)
        self.sync = p2psync.TrainingSync(
            node, model=self.model, optimizer=self.optimizer, **{"average": True, **options}
        )
        self.rounds = {}
        """Who was in each round that it has seen as its last."""
        self.thread = self.error = None
        self.jobs = []
        if ticket:
            self.sync.load(ticket)

    def seed(self):
        return self.sync.member * 1_000_000 + self.sync.step

    def step(self):
        self._loss_on(self.seed()).backward()
        with self.sync.updating():
            self.optimizer.step()
            while self.jobs:
                self.jobs.pop()()
        self.optimizer.zero_grad()
        if last := self.sync.last_round:
            self.rounds[last.number] = last.members

    def start(self):
        self._stops = False
        self.thread = threading.Thread(target=self._loop, daemon=True)
        self.thread.start()
        return self

    def _loop(self):
        try:
            while not self._stops:
                self.step()
                time.sleep(self.pause)
        except Exception as error:
            self.error = error

    def stop(self):
        self._stops = True
        if self.thread:
            self.thread.join()
        error, self.error = self.error, None
        if error:
            raise error

    def await_rounds(self, *trainees, count=3):
        """Until so many more rounds have had exactly these members."""
        wanted, known = tuple(sorted(each.sync.member for each in trainees)), set(self.rounds.copy())

        def is_done():
            assert self.error is None
            return sum(who == wanted for number, who in self.rounds.copy().items() if number not in known) >= count

        wait_until(is_done, 60)

    def loss(self):
        with torch.no_grad():
            return self._loss_on(-1).item()

    def _loss_on(self, seed):
        inputs, targets = (each.to(next(self.model.parameters())) for each in batch(seed))
        return torch.nn.functional.mse_loss(self.model(inputs), targets)


def finish(*trainees):
    """They must end with the same bits."""
    for each in trainees:
        each.stop()
    errors = []

    def end(trainee):
        try:
            trainee.sync.finish(timeout=60)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=end, args=(each,), daemon=True) for each in trainees]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors
    for each in trainees[1:]:
        assert_same(each.model.state_dict(), trainees[0].model.state_dict())
    assert all(tensor.isfinite().all() for tensor in trainees[0].model.state_dict().values())
