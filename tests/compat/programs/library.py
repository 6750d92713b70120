"""Nodes and training loops."""

import contextlib
import dataclasses
import random

import torch
import trio

import p2psync
from tests.compat.programs import held

nodes, followers, runs = {}, {}, {}


def open_node(label="node", **options):
    nodes[label] = held.enter_context(p2psync.Node(**{"listen": "127.0.0.1:0", **options}))
    return nodes[label].ticket


def call(method, *args, label="node", **options):
    return getattr(nodes[label], method)(*args, **options)


def attribute(name, label="node"):
    return getattr(nodes[label], name)


def fetch(ticket, label="node", **options):
    return _plain(nodes[label].fetch(ticket, **options))


def fetch_in_trio(ticket):
    async def main():
        async with p2psync.open_node(listen=None) as node:
            return await node.fetch(ticket)

    return _plain(trio.run(main))


def fetch_part(ticket, least_bytes, label="node"):
    """Break a fetch off once this much is there. Returns the phases that it went through."""
    phases = []

    def watch(progress):
        phases.append(progress.phase)
        if progress.done_bytes >= least_bytes:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        nodes[label].fetch(ticket, progress=watch)
        raise AssertionError("the fetch was too quick to break off")
    return phases


def follow(ticket, **options):
    followers["node"] = held.enter_context(contextlib.closing(nodes["node"].follow(ticket, **options)))


def next_version():
    return _plain(next(followers["node"]))


def _plain(fetched):
    return {"state": fetched.state, "version": fetched.version, **dataclasses.asdict(fetched.report)}


class _Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        layers = torch.nn.Linear(8, 300), torch.nn.BatchNorm1d(300), torch.nn.Dropout(), torch.nn.Linear(300, 300)
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.sync = p2psync.TrainingSync(nodes["node"], **parts, extra={"average": self.average}, rng=True)


def start_run(seed):
    runs["node"] = _Run(seed)


def join(ticket):
    return runs["node"].sync.load(ticket).step


def train(steps):
    """Returns all that a join must carry over."""
    run = runs["node"]
    for _ in range(steps):
        (run.model(torch.randn(4, 8)).square().mean() * random.random()).backward()
        with run.sync.updating():
            run.optimizer.step()
            run.scheduler.step()
            run.average.update_parameters(run.model)
        run.optimizer.zero_grad()
    return [run.sync.step, *(part.state_dict() for part in (run.model, run.optimizer, run.scheduler, run.average))]
