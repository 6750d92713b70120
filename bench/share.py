"""`p2psync run --share`, with a folder for each machine. `python -m bench.share TASK` is a rank of these rows."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench.lab import new_lab
from bench.results import MB, Result, Settings
from netlab import Host, Link

LINK = Link(up_mbit=1000, down_mbit=1000, delay_ms=10)
SIZE, MACHINES = 64 * MB, 3
STEPS, STEP_S, FILES = 150, 0.02, 200
OUTPUT = Path("output")


@contextlib.contextmanager
def _launcher(host: Host | None, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "p2psync", "run", *(() if host else ("--listen", "127.0.0.1:0"))]
    command += map(str, arguments)
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as disk:
        options = {"env": os.environ | variables, "cwd": disk, "stdout": subprocess.PIPE, "text": True}
        with host.spawn(*command, **options) if host else subprocess.Popen(command, **options) as launcher:
            try:
                yield launcher
            finally:
                launcher.kill()


def _report(launcher: subprocess.Popen[str]) -> Any:
    assert launcher.stdout is not None
    return json.loads(next(line for line in launcher.stdout if line.startswith("{")))


def _job(hosts: Sequence[Host | None], *task: object, shares: bool = True) -> list[Any]:
    """What each machine's rank reports."""
    script = "-m", __name__, *task
    with contextlib.ExitStack() as stack:
        options = "--nnodes", len(hosts), *("--share", OUTPUT) * shares
        launchers = [stack.enter_context(_launcher(hosts[0], *options, *script))]
        ticket = launchers[0].stdout.readline().strip()
        launchers += [stack.enter_context(_launcher(host, "--join", ticket, *script)) for host in hosts[1:]]
        reports = [_report(launcher) for launcher in launchers]
        if any(launcher.wait() for launcher in launchers):
            raise AssertionError(f"the ranks of {task[0]} have failed")
    return reports


def checkpoint_bytes(settings: Settings) -> Iterator[Result]:
    """Three machines, of which each saves a shard of bf16 weights. What comes in on one's link, packets and all."""
    size = min(settings.size, SIZE)
    with new_lab() as lab:
        reports = _job([lab.host(f"site{number}", link=LINK) for number in range(MACHINES)], "saves", size)
    others = size * (MACHINES - 1) / MACHINES / MB
    for what, most in (("a checkpoint", 0.8), ("its rename", 0.01), ("the next, a tenth changed", 0.12)):
        yield Result(what, max(it[what] for it in reports) / MB, "the others' shards", others, "MB", at_most=most)


def step_time(settings: Settings) -> Iterator[Result]:
    """Two ranks that keep a core busy each, beside a folder of 200 files."""
    rounds = [[_job([None, None], "steps", shares=it)[0]["step"] for it in (True, False)] for _ in range(settings.runs)]
    ours, plain = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    yield Result("a step with --share", ours, "without", plain, "ms", at_most=1.01)


def replacement(settings: Settings) -> Iterator[Result]:
    """From a replacement's command until its script begins. That includes the link's time for the checkpoint."""
    size = min(settings.size, SIZE)
    script = "-m", __name__, "waits", size
    with new_lab() as lab, contextlib.ExitStack() as stack:
        hosts = [lab.host(f"site{number}", link=LINK) for number in range(3)]
        first = stack.enter_context(_launcher(hosts[0], "--nnodes", 2, "--share", OUTPUT, *script))
        ticket = first.stdout.readline().strip()
        with _launcher(hosts[1], "--join", ticket, *script) as lost:
            _report(lost)
        began = time.monotonic()
        seconds = _report(stack.enter_context(_launcher(hosts[2], "--join", ticket, *script)))["began"] - began
    yield Result("until it trains", seconds, "the target", 10, "s", at_most=1)


# The ranks


def _shard(size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(size // 2 // dist.get_world_size(), generator=generator).mul(0.02).bfloat16()


def _save(shard: torch.Tensor, folder: str) -> None:
    (OUTPUT / folder).mkdir(parents=True, exist_ok=True)
    torch.save({"weight": shard}, OUTPUT / folder / f"model_rank{dist.get_rank()}.pt")


def saves(size: str) -> dict[str, int]:
    def received() -> int:
        dist.barrier()
        [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if "wan:" in line]
        dist.barrier()
        return int(line.split(":")[1].split()[0])

    shard, counts = _shard(int(size)), [received()]
    _save(shard, "tmp-checkpoint-1")
    counts.append(received())
    if dist.get_rank() == 0:
        (OUTPUT / "tmp-checkpoint-1").rename(OUTPUT / "checkpoint-1")
    counts.append(received())
    shard[: len(shard) // 10].neg_().add_(0.01)
    _save(shard, "checkpoint-2")
    counts.append(received())
    names = "a checkpoint", "its rename", "the next, a tenth changed"
    return {name: counts[number + 1] - counts[number] for number, name in enumerate(names)}


def steps() -> dict[str, float]:
    for number in range(dist.get_rank(), FILES, dist.get_world_size()):
        (folder := OUTPUT / f"checkpoint-{number // 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.json").write_text("{}")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    batch, times = torch.randn(4096, 256), []
    dist.barrier()
    for _ in range(STEPS):
        began = time.perf_counter()
        model(batch).square().mean().backward()
        times.append(time.perf_counter() - began)
    return {"step": statistics.mean(times[STEPS // 10 :])}


def waits(size: str) -> dict[str, float]:
    if not OUTPUT.exists():
        dist.barrier()
        _save(_shard(int(size)), "checkpoint-1")
    dist.barrier()
    print(json.dumps({"began": time.monotonic()}))
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(STEP_S)


if __name__ == "__main__":
    dist.init_process_group()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
