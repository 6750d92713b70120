"""DTensors travel as their local shards, each with a `ShardLayout` that gives its place in the whole."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from p2psync._format.slots import checked_shape
from p2psync._text import printable

Box = tuple[range, ...]
"""The indices that a shard has of each dimension of the whole tensor."""


def whole(shape: Iterable[int]) -> Box:
    return tuple(map(range, shape))


class ShardLayout(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole tensor."""
    placements: tuple[str, ...]
    mesh: tuple[int, ...]
    coordinate: tuple[int, ...]
    """Empty on a rank that is outside the mesh."""

    @classmethod
    def parse(cls, fields: Iterable[Any]) -> ShardLayout:
        """A peer's layout. What is wrong with it raises `ValueError` or `TypeError`."""
        shape, placements, mesh, coordinate = map(tuple, fields)
        if {*map(type, placements)} - {str} or 0 in checked_shape(mesh):
            raise ValueError("an invalid layout")
        return cls(checked_shape(shape), placements, mesh, checked_shape(coordinate))

    @property
    def box(self) -> Box | None:
        """None if the shard is no box of the whole: a partial sum, say, or every other block of rows."""
        if not len(self.placements) == len(self.mesh) == len(self.coordinate):
            return None
        splits: list[tuple[int, int, int]] = []  # in the order in which they are made
        for name, count, index in reversed(list(zip(self.placements, self.mesh, self.coordinate, strict=True))):
            match _words(name):
                case ["Replicate"]:
                    pass
                case ["Shard", int(dim)] if 0 <= dim < len(self.shape) and index < count:
                    splits.insert(0, (dim, count, index))
                # FSDP2 splits what tensor parallelism has split already, though it comes first in the mesh.
                case ["StridedShard", int(dim), int(factor)] if 0 <= dim < len(self.shape) and index < count:
                    if factor != math.prod(parts for other, parts, _ in splits if other == dim):
                        return None
                    splits.append((dim, count, index))
                case _:
                    return None
        box = list(whole(self.shape))
        for dim, count, index in splits:  # as torch.chunk: the last ones may be short or empty
            size = -(-len(box[dim]) // count)
            box[dim] = box[dim][index * size : (index + 1) * size]
        return tuple(box)


def describe(layout: ShardLayout | None) -> str:
    if layout is None:
        return "not sharded"
    return printable(
        f"{list(layout.shape)} as {' x '.join(layout.placements)} over a mesh of {list(layout.mesh)}, "
        f"at {list(layout.coordinate)}"
    )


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


def _words(name: str) -> list[str | int]:
    return [word if word.isalpha() else int(word) for word in re.findall(r"[A-Za-z]+|-?[0-9]{1,9}", name)]


def placements_named(names: Iterable[str], known: Sequence[Any] = ()) -> list[Any] | None:
    """None if one is of a kind that cannot be rebuilt, and is not among the `known` placements."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    def build(name: str) -> Any:
        match _words(name):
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
