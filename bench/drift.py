"""What the drift check adds to a step of DDP. `python -m bench.drift` is a rank.

A difference of 1% between two runs is lost in the noise. So the check's own time is added up within one run: that of
its hooks on the training thread, and the CPU time of the thread that compares the samples.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.results import Result, Settings
from p2psync.distributed import _backend

# The check costs a fixed time in each step, and more for each tensor in the steps that it samples.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "transformer": (lambda: _transformer(2, 384), (4, 64, 384)),
    "300 small tensors": (lambda: _transformer(25, 32), (4, 64, 32)),
    "a toy, for the fixed time": (lambda: nn.Linear(16, 16), (8, 16)),
}
# From the first step on, so the many early samples count.
STEPS = 400


def _transformer(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers)))


def step_overhead(_: Settings) -> Iterator[Result]:
    for name in MODELS:
        command = [sys.executable, "-m", "p2psync", "run", "--nproc-per-node", "2", "-m", __name__, name, str(STEPS)]
        options: dict[str, Any] = {"cwd": Path(__file__).parents[1], "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        lines = subprocess.check_output(command, text=True, **options).splitlines()
        whole, check = max(map(json.loads, lines), key=lambda times: times[1])
        with_it, without = (1000 * seconds / STEPS for seconds in (whole, whole - check))
        target = None if name.startswith("a toy") else 1.01
        yield Result(f"step, {name}", with_it, "less the check's time", without, "ms", at_most=target)


def _train(name: str, steps: int) -> None:
    spent = 0.0

    def timed(function: Callable[..., object]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            nonlocal spent
            began = time.thread_time()
            function(*arguments)
            spent += time.thread_time() - began

        return call

    hooks = sys.modules["torch.optim.optimizer"]
    for table in (hooks._global_optimizer_pre_hooks, hooks._global_optimizer_post_hooks):
        table.update({key: timed(hook) for key, hook in table.items()})
    rank = _backend._current[0]._rank
    rank.on_call = timed(rank.on_call)

    dist.init_process_group()
    make, shape = MODELS[name]
    model = nn.parallel.DistributedDataParallel(make())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    torch.manual_seed(dist.get_rank())
    dist.barrier()
    began = time.perf_counter()
    for _ in range(steps):
        (model(batch := torch.randn(shape)) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = time.perf_counter() - began
    (comparing,) = (thread.ident for thread in threading.enumerate() if thread.name == "p2psync drift")
    spent += time.clock_gettime(time.pthread_getcpuclockid(comparing or 0))
    os.write(1, f"{json.dumps([whole, spent])}\n".encode())


if __name__ == "__main__":
    _train(sys.argv[1], int(sys.argv[2]))
