"""`average=True` itself on the lab's links, with the simulator's task and batches. This module is also a member.

A step is padded with sleep, as if a GPU ran it. So a member needs little of the processor, and all groups run at once.
"""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import p2psync
from bench.lab import new_lab
from bench.local_simulator import Trainer, ddp, first_model
from bench.local_tasks import ADAMW, text
from bench.results import Result, Settings
from netlab import Lab, Link

STEP_S = 0.125
# Speeds, and each member's Mbit/s. The model is so small that only the last link limits the rounds.
GROUPS = (((1, 1), 20), ((1, 1, 1, 1), 20), ((3, 1), 2), ((1, 1), 0.12))


def real_links(_: Settings) -> Iterator[Result]:
    text()
    with new_lab() as lab:
        groups = [Group(lab, f"g{number}", *group) for number, group in enumerate(GROUPS)]
        for group in groups:
            group.join()
        for group in groups:
            group.start()
        reports = [group.report() for group in groups]
    alone, best = ddp(ADAMW, 1).loss, {members: ddp(ADAMW, members).loss for members in (2, 4)}
    for (speeds, mbit), (loss, bits) in zip(GROUPS, reports, strict=True):
        name = f"{mbit} Mbit/s, {':'.join(map(str, speeds))}"
        yield Result(name, loss, "the best alone", alone, "", at_most=1)
        if len(set(speeds)) == 1:
            yield Result("  its gain", alone - loss, "DDP's", alone - best[len(speeds)], "", at_least=0.75)
        yield Result("  bits a weight and step", bits, "the target's", 0.1, "")


class Group:
    """Its members are 100 ms apart. They join on a fast link."""

    def __init__(self, lab: Lab, name: str, speeds: Sequence[float], mbit: float) -> None:
        self._link = Link(mbit, mbit, delay_ms=25, queue_ms=max(50, 50 / mbit))  # at least four packets
        self._hosts = [lab.host(f"{name}m{number}", link=Link(delay_ms=25)) for number in range(len(speeds))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        spawning = {"cwd": Path(__file__).parents[1], "env": os.environ | {"OMP_NUM_THREADS": "1"}, **pipes}
        self._members = [
            host.spawn(sys.executable, "-m", __name__, str(number), str(STEP_S * max(speeds) / speed), **spawning)
            for number, (host, speed) in enumerate(zip(self._hosts, speeds, strict=True))
        ]

    def join(self) -> None:
        ticket = ""
        for member in self._members:
            print(ticket, file=member.stdin, flush=True)
            ticket = member.stdout.readline().strip()

    def start(self) -> None:
        for host in self._hosts:
            host.shape(self._link)
        for member in self._members:
            print(file=member.stdin, flush=True)

    def report(self) -> tuple[float, float]:
        """The final model's loss, and the size of the first member's messages."""
        reports = [json.loads(member.communicate()[0]) for member in self._members]
        if len({loss for loss, _ in reports}) > 1:
            raise AssertionError(f"the members ended with different models: {reports}")
        loss, bits = reports[0]
        return loss, bits / (len(reports) - 1)


def _train(number: int, step_s: float) -> None:
    """It reads the ticket to join, if any, prints its own, and starts at the next line."""
    trainer = Trainer(ADAMW, first_model(ADAMW, 0), 0, number)
    ADAMW.loss(trainer.model)  # reads the text
    with p2psync.Node() as node:
        sync = p2psync.TrainingSync(node, model=trainer.model, optimizer=trainer.optimizer, average=True)
        trainer.updating = sync.updating
        if ticket := input():
            sync.load(ticket)
        print(node.ticket, flush=True)
        input()
        phase = random.uniform(0, step_s)  # or all would want the processor at once
        while sync.run_step < ADAMW.steps:
            time.sleep(step_s - (time.monotonic() - phase) % step_s)
            trainer.step(sync.run_step)
        sync.finish()
        bits = 8 * sync.last_round.totals.sent_bytes / ADAMW.steps / sum(weight.numel() for weight in trainer.weights)
    print(json.dumps([ADAMW.loss(trainer.model), bits]))


if __name__ == "__main__":
    _train(int(sys.argv[1]), float(sys.argv[2]))
