"""How soon a job trains again once its first machine has vanished."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.distributed import LINK
from bench.lab import new_lab
from bench.results import Result, Settings
from netlab import GLOBAL_LOOKING_NET, Host

TARGET_S = 10
IMPORTS = "import os, time, torch, torch.distributed as dist\n"
SCRIPT = (
    IMPORTS
    + """
dist.init_process_group()
dist.all_reduce(torch.ones(1))
if os.path.exists("output/model.pt"):
    torch.load("output/model.pt")
elif not dist.get_rank():
    os.makedirs("output", exist_ok=True)
    torch.save(torch.ones(1000), "output/model.pt")
dist.barrier()
print("training", flush=True)
while True:
    time.sleep(0.1)
    dist.all_reduce(torch.ones(1))
"""
)


def _start(stack: contextlib.ExitStack, host: Host, *words: str) -> subprocess.Popen[str]:
    """`p2psync`, on an empty disk."""
    disk = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (disk / "train.py").write_text(SCRIPT)
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    options = {"cwd": disk, "env": variables, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    process = stack.enter_context(host.spawn(sys.executable, "-m", "p2psync", *words, **options))
    stack.callback(process.kill)
    return process


def _line(process: subprocess.Popen[str], start: str) -> str:
    for line in process.stdout or ():
        if line.startswith(start):
            return line.strip()
    raise AssertionError(f"p2psync has ended with status {process.wait()}, and without the line {start!r}")


def replacement(settings: Settings) -> Iterator[Result]:
    """Every machine is behind NAT, and has the default stall timeout. The replacement has only the first ticket.

    It starts at the moment when the machine goes silent, which is the worst one. The checkpoint is a few kilobytes.
    """
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", IMPORTS + "os._exit(0)"], check=True)
    own_start, times = time.monotonic() - began, []
    with new_lab(GLOBAL_LOOKING_NET) as lab, contextlib.ExitStack() as stack:
        start = functools.partial(_start, stack)
        hosts = [lab.host(f"site{number}", nat=("cone",), link=LINK) for number in range(2 + settings.runs)]
        relay = _line(start(lab.host("relay"), "relay", "--listen", ":7100"), "p2ps")
        first = start(hosts[0], "run", "--nnodes", "2", "--share", "output", "--relay", relay, "train.py")
        join = "run", "--join", _line(first, "p2ps"), "train.py"
        launchers = [first, start(hosts[1], *join)]
        _line(launchers[1], "training")
        for run in range(settings.runs):
            stack.enter_context(hosts[run].blackhole())
            launchers[run].kill()
            began = time.monotonic()
            launchers.append(start(hosts[run + 2], *join))
            _line(launchers[-1], "training")
            times.append(time.monotonic() - began - own_start)
    yield Result("beyond the script's start", statistics.median(times), "the target", TARGET_S, "s", at_most=1)
