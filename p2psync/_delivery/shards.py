"""DTensors travel as their local shards, each with a `ShardLayout` that gives its place in the whole."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from p2psync._delivery.layouts import ShardLayout, words_of


def is_sharded(value: object) -> bool:
    # Importing DTensor takes a second, and there can be none unless it has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, in the same memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        shard: torch.Tensor = tensor.to_local().detach()  # type: ignore[attr-defined]
    return Parameter(shard, tensor.requires_grad) if isinstance(tensor, Parameter) else shard


def layout_of(tensor: Any) -> ShardLayout | None:
    if not is_sharded(tensor):
        return None
    mesh, placements = tensor.device_mesh, tuple(map(_name, tensor.placements))
    return ShardLayout(tuple(tensor.shape), placements, tuple(mesh.shape), tuple(mesh.get_coordinate() or ()))


def _name(placement: Any) -> str:
    """Not its repr, which differs between releases of torch."""
    fields = [getattr(placement, field, None) for field in ("dim", "split_factor", "reduce_op")]
    return f"{type(placement).__name__.lstrip('_')}({', '.join(str(f) for f in fields if f is not None)})"


def placements_named(names: Iterable[str], known: Sequence[Any] = ()) -> list[Any] | None:
    """None if one is of a kind that cannot be rebuilt, and is not among the `known` placements."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    def build(name: str) -> Any:
        match words_of(name):
            case ["Replicate"]:
                return Replicate()
            case ["Partial", "sum" | "avg" | "product" | "min" | "max" as operation]:
                return Partial(operation)
            case ["Shard", int(dim)]:
                return Shard(dim)
            case ["StridedShard", int(dim), int(factor)]:
                return _StridedShard(dim, split_factor=factor)
        return None

    by_name = {_name(placement): placement for placement in known}
    placements = [by_name.get(name) or build(name) for name in names]
    return None if None in placements else placements


def as_dtensor(
    shard: torch.Tensor, mesh: Any, placements: Iterable[Any], shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    """It shares the shard's memory, and runs no collective.

    `DTensor.from_local` would copy an offloaded shard to the mesh's device, or drop it on a rank outside the mesh.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), stride, shard.dtype))
    dtensor = DTensor(shard, spec, requires_grad=shard.requires_grad)
    return Parameter(dtensor, shard.requires_grad) if isinstance(shard, Parameter) else dtensor
