"""`average=True` between two processes on a home link: how long training is held, and what the rounds carry."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterator

import torch
from torch import nn

from bench.lab import new_lab
from bench.results import Result, Settings
from netlab import Link
from p2psync import Node, TrainingSync

# Each site's link delays both directions, so the round trip is four times this.
_HOME, _WHILE_JOINING = Link(20, 20, delay_ms=25), Link(400, 400, delay_ms=25)
_WIDTH, _LAYERS, _TOKENS = 256, 6, 256
_WARM_UP_S, _MEASURED_S = 5.0, 10.0


def held_on_a_home_link(_: Settings) -> Iterator[Result]:
    with new_lab() as lab:
        hosts, members, ticket = [lab.host(name, link=_WHILE_JOINING) for name in ("one", "other")], [], ""
        for host in hosts:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            members.append(host.spawn(sys.executable, "-m", "bench.together", **pipes))
        for member in members:
            print(ticket, file=member.stdin, flush=True)
            ticket = member.stdout.readline().strip()  # type: ignore[union-attr]
        for host, member in zip(hosts, members, strict=True):
            host.shape(_HOME)
            print(file=member.stdin, flush=True)
        facts = max((json.loads(member.communicate()[0]) for member in members), key=lambda each: each["held"])
    yield Result("training held", facts["held"], "all of its time", facts["seconds"], "s", at_most=0.03)
    yield Result("a step, with rounds on its core", facts["step"], "a step alone", facts["alone"], "ms")
    yield Result("sent in rounds", facts["mbit"], "the uplink", _HOME.up_mbit, "Mbit/s")
    yield Result("a round's delay", facts["delay"], "the round trip", 4 * _HOME.delay_ms, "ms")


def _member() -> None:
    torch.set_num_threads(1)
    layers = (nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, batch_first=True) for _ in range(_LAYERS))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(sync: TrainingSync, seconds: float) -> tuple[float, float, int]:
        """The seconds in all, those in the block but outside the optimizer, and the steps."""
        start, held, before = time.perf_counter(), 0.0, sync.step
        while time.perf_counter() - start < seconds:
            batch = torch.randn(1, _TOKENS, _WIDTH)
            nn.functional.mse_loss(model(batch), batch.roll(1, 1)).backward()
            held -= time.perf_counter()
            with sync.updating():
                held += time.perf_counter()
                optimizer.step()
                held -= time.perf_counter()
            held += time.perf_counter()
            optimizer.zero_grad()
        return time.perf_counter() - start, held, sync.step - before

    with Node() as node:
        sync = TrainingSync(node, model=model, optimizer=optimizer, average=True)
        train(sync, 0.3)
        alone, _, steps_alone = train(sync, 2)
        if ticket := input():
            sync.load(ticket)
        torch.manual_seed(sync.member)
        print(node.ticket, flush=True)
        input()
        train(sync, _WARM_UP_S)
        first = sync.last_round
        seconds, held, steps = train(sync, _MEASURED_S)
        if first is None or (last := sync.last_round) is None or last.totals.own_rounds < first.totals.own_rounds + 5:
            raise AssertionError(f"the members made hardly any rounds: {sync.last_round}")
        facts = {"seconds": seconds, "held": held, "step": 1e3 * seconds / steps, "alone": 1e3 * alone / steps_alone}
        facts["mbit"] = 8e-6 * (last.totals.sent_bytes - first.totals.sent_bytes) / seconds
        print(json.dumps(facts | {"delay": 1e3 * (last.seconds or 0)}))


if __name__ == "__main__":
    _member()
