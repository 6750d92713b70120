"""A torchft replica's transport."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from p2psync.torchft import Transport
from tests.compat.programs import held
from tests.compat.programs.surface import describe_module  # noqa: F401

AMPLE = timedelta(seconds=60)

dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
MESH = DeviceMesh("cpu", [0], mesh_dim_names=("shards",))


def _transport(**options):
    transport = Transport(listen="127.0.0.1:0", **options)
    held.callback(transport.shutdown)
    return transport


def _state(plain, shard):
    return {"plain": plain, "sharded": DTensor.from_local(shard, MESH, [Shard(0)])}


def send(step, plain, shard):
    transport = _transport()
    transport.send_checkpoint([1], step, _state(plain, shard), AMPLE)
    return transport.metadata()


def receive(metadata, step, shapes=None):
    """With `shapes`, into tensors of its own."""
    target = shapes and _state(*map(torch.zeros, shapes))
    got = _transport(state_dict=target and (lambda: target)).recv_checkpoint(0, metadata, step, AMPLE)
    state = target or got
    assert state["sharded"].placements == (Shard(0),)
    return state["plain"], state["sharded"].to_local()
