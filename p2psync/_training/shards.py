"""DTensors travel as their local shards, each with a note of its place in the whole."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from p2psync._text import printable


class ShardLayout(NamedTuple):
    shape: tuple[int, ...]
    placements: tuple[str, ...]
    mesh: tuple[int, ...]
    coordinate: tuple[int, ...]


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


def placements_named(names: Iterable[str]) -> list[Any]:
    """None stands for one of a kind that cannot be rebuilt."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    def build(name: str) -> Any:
        match re.findall(r"[A-Za-z]+|-?[0-9]{1,9}", name):
            case ["Replicate"]:
                return Replicate()
            case ["Partial", "sum" | "avg" | "product" | "min" | "max" as operation]:
                return Partial(operation)
            case ["Shard", dim] if not dim.isalpha():
                return Shard(int(dim))
            case ["StridedShard", dim, factor] if not (dim.isalpha() or factor.isalpha()):
                return _StridedShard(int(dim), split_factor=int(factor))
        return None

    return [build(name) for name in names]


def describe(layout: ShardLayout | None) -> str:
    if layout is None:
        return "not sharded"
    return printable(
        f"{list(layout.shape)} as {' x '.join(layout.placements)} over a mesh of {list(layout.mesh)}, "
        f"at {list(layout.coordinate)}"
    )


def placements_beside(model: Any, layout: ShardLayout) -> list[Any] | None:
    """The layout's placements, if a tensor on the mesh of `model` can have them."""
    own = layout_of(model)
    if own is None or (own.mesh, own.coordinate) != (layout.mesh, layout.coordinate):
        return None
    known = {_name(placement): placement for placement in model.placements}
    built = zip(layout.placements, placements_named(layout.placements), strict=True)
    placements = [known.get(name, placement) for name, placement in built]
    return None if None in placements else placements


def wrap(shard: torch.Tensor, model: Any, layout: ShardLayout) -> torch.Tensor:
    """A DTensor around a shard, on the mesh of `model`."""
    whole = model if tuple(model.shape) == layout.shape else torch.empty(layout.shape, device="meta")
    placements = placements_beside(model, layout)
    assert placements is not None
    return as_dtensor(shard, model.device_mesh, placements, layout.shape, whole.stride())


def as_dtensor(
    shard: torch.Tensor, mesh: Any, placements: Iterable[Any], shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    """It shares the shard's memory, and runs no collective.

    `DTensor.from_local` would copy an offloaded shard to the mesh's device, or drop it on a rank outside the mesh.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), stride, shard.dtype))
    return DTensor(shard, spec, requires_grad=shard.requires_grad)
