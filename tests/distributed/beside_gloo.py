"""Running the workloads under `p2psync run` and under gloo, and comparing their weights."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.distributed.launching import Launcher
from tests.support import holding_port

WORKLOADS = Path(__file__).with_name("workloads.py")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}


def under_gloo(folder, size, names, device="cpu"):
    """As torchrun would start them, one to a machine."""
    folder.mkdir()
    shared = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": size}
    shared |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "gloo", "PL_TRAINER_NUM_NODES": size}
    with contextlib.ExitStack() as stack:
        processes, shared["MASTER_PORT"] = [], stack.enter_context(holding_port())
        for rank in range(size):
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "GROUP_RANK": rank}).items()}
            command = [sys.executable, WORKLOADS, folder, device, *names]
            processes.append(stack.enter_context(subprocess.Popen(command, env={**os.environ, **ENVIRONMENT, **own})))
            stack.callback(processes[-1].kill)
        assert [process.wait() for process in processes] == [0] * size
    return folder


def under_p2psync(folder, machines, names, device="cpu", environment=ENVIRONMENT):
    """Each machine is its site, or None for this one, and its launcher's options. Returns the launchers."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        launchers = []
        for number, (site, *options) in enumerate(machines):
            place = ("--join", launchers[0].ticket, "--node-rank", number) if number else ("--nnodes", len(machines))
            arguments = *place, *options, WORKLOADS, folder, device, *names
            launcher = Launcher(folder, *arguments, site=site, environment=environment)
            launchers.append(stack.enter_context(contextlib.closing(launcher)))
        for launcher in launchers:
            launcher.finish()
    assert (folder / "backend.0").read_text() == "p2psync"
    return launchers


def weights(folder, name, rank=0):
    return torch.load(folder / f"{name}.{rank}.pt")
