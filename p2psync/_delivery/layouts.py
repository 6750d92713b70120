"""Where the shard of a DTensor lies in the whole tensor."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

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
            match words_of(name):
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


def describe_layout(layout: ShardLayout | None) -> str:
    if layout is None:
        return "not sharded"
    return printable(
        f"{list(layout.shape)} as {' x '.join(layout.placements)} over a mesh of {list(layout.mesh)}, "
        f"at {list(layout.coordinate)}"
    )


def words_of(name: str) -> list[str | int]:
    return [word if word.isalpha() else int(word) for word in re.findall(r"[A-Za-z]+|-?[0-9]{1,9}", name)]
