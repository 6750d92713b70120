"""Sub-groups whose ranks are all on one machine. They get the backend that the script asked for."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from p2psync._collectives.job.messages import Call
from p2psync.distributed._arguments import flattened, listed
from p2psync.distributed._base import NAME

# Unless the script sets one. A rank may wait here for a neighbour that is sending a model through a home's uplink.
TIMEOUT = datetime.timedelta(days=1)
# Earlier, torch may end a gloo group with the GIL held, and then waits for ever for a thread that is freeing a tensor.
CAN_FREE_GLOO = torch.__version__ >= "2.8"
_LOOPBACK = "lo"
# By how their methods' names start. The longer name comes first.
_REDUCTIONS = {"allreduce": "all_reduce", "reduce_scatter": "reduce_scatter", "reduce": "reduce"}


def _by_device(asked: str) -> dict[str, str]:
    return dict(c10d.BackendConfig(dist.Backend(asked)).get_device_backend_map())


def backend_for(asked: str) -> str | None:
    """None if it cannot run here, as NCCL cannot without a GPU."""
    if asked == dist.Backend.UNDEFINED:
        asked = "cpu:gloo,cuda:nccl" if _can_run("nccl") else "gloo"
    elif ":" in asked:
        asked = ",".join(f"{device}:{name}" for device, name in _by_device(asked).items() if _can_run(name))
    return asked if ":" in asked or _can_run(asked) else None


def _can_run(name: str) -> bool:
    """Other backends need a launcher of their own, or cannot be kept to loopback."""
    if name == dist.Backend.NCCL:
        return dist.is_nccl_available() and torch.cuda.is_available()
    return name == dist.Backend.GLOO and dist.is_gloo_available()


def default_device(asked: str) -> torch.device:
    """What `_get_pg_default_device` would say of that backend."""
    is_for_gpus = asked in (dist.Backend.UNDEFINED, NAME) or ("nccl" in asked and "cpu:" not in asked)
    return torch.device("cuda" if is_for_gpus and torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def on_loopback(backend: str) -> Iterator[None]:
    """Make the group in here. Both backends would listen on the machine's network, where anybody could connect."""
    if "nccl" in backend:
        os.environ["NCCL_SOCKET_IFNAME"] = _LOOPBACK  # it is read later, in the first collective
    before, os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME"), _LOOPBACK
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
        if before is not None:
            os.environ["GLOO_SOCKET_IFNAME"] = before


def reduction(name: bytes, ranks: Sequence[int], method: str, inputs: Any) -> Call | None:
    """As much of a call on such a group as the drift check needs. It counts values, and each is a byte here."""
    for start, kind in _REDUCTIONS.items():
        if method.lstrip("_").startswith(start):
            sizes = tuple(tensor.numel() for tensor in flattened(listed(inputs)) if not tensor.is_sparse)
            return Call(kind, name, tuple(ranks), input_sizes=sizes) if sizes else None
    return None
