"""What a training state says about its own place in a run of several ranks.

Reading an invalid header raises any built-in exception.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from p2psync._delivery.layouts import ShardLayout, whole
from p2psync._delivery.mismatch import invalid
from p2psync._format import tree
from p2psync._format.slots import Slot

KEY = "training_sync"
FORMAT = 1

PARTITION_ADVICE = (
    "The partitions of FSDP1 and DeepSpeed cannot be resharded or put together. Join on as many ranks as the peer has, "
    "or have it save a checkpoint for `p2psync serve`, or shard both runs with fully_shard (FSDP2)."
)


def _fields(skeleton: Any) -> dict[str, Any]:
    fields = tree.subtree(skeleton, (KEY,))
    return fields if isinstance(fields, dict) and fields.get("format") == FORMAT else {}


def layouts(skeleton: Any) -> dict[str, ShardLayout]:
    """Of its DTensors, by their dotted paths."""
    notes = _fields(skeleton).get("shards", {})
    return {name: ShardLayout.parse(map(note.get, ShardLayout._fields)) for name, note in notes.items()}


def with_layouts(skeleton: Any, layouts: dict[str, ShardLayout]) -> Any:
    if not (fields := _fields(skeleton)):
        return skeleton
    return {**skeleton, KEY: {**fields, "shards": {name: layout._asdict() for name, layout in layouts.items()}}}


def rank_of(skeleton: Any) -> tuple[int, int] | None:
    """Its rank and the number of ranks, if it says so."""
    if (place := _fields(skeleton).get("rank")) is None:
        return None
    rank, size = place
    if not 0 <= int(rank) < int(size):
        raise ValueError("an invalid rank")
    return int(rank), int(size)


def partitioned(skeleton: Any) -> list[str]:
    """The dotted paths of the parts of which each rank has a partition that is not a DTensor."""
    return [str(name) for name in _fields(skeleton).get("partitioned", ())]


def tensors_of(skeleton: Any) -> dict[tree.Path, object]:
    """The signature of each of its tensors."""
    return {
        path: leaf.signature for path, leaf in tree.leaves(skeleton) if type(leaf) is Slot and leaf.kind == "tensor"
    }


def sharded_owners(skeleton: Any) -> dict[str, ShardLayout]:
    """By the dotted path of a parameter's statistics in an optimizer: that parameter's layout, if it is split."""
    known, owners = layouts(skeleton), {}
    for part, notes in _fields(skeleton).get("parts", {}).items():
        for number, name in enumerate(itertools.chain.from_iterable(notes.get("parameters", ()))):
            if (layout := known.get(name)) and layout.box != whole(layout.shape):
                owners[f"{part}.state.{number}"] = layout
    return owners


def is_one_ranks_share(skeleton: Any) -> bool:
    """Whether other ranks hold the rest of this state. False for anything but a valid training state."""
    try:
        shares = layouts(skeleton).values()
        return bool(partitioned(skeleton)) or any(layout.box != whole(layout.shape) for layout in shares)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return False


def is_one_share(skeletons: Iterable[Any]) -> bool:
    """Whether these states all hold the same part of the whole, and so only stand in for each other."""
    with invalid("training state"):
        first, *others = ((layouts(one), partitioned(one) and rank_of(one), tensors_of(one)) for one in skeletons)
    return all(other == first for other in others)
