"""Delivering a peer's training state into our own objects: all of it, or none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from p2psync._delivery.delivery import Plan, Received
from p2psync._delivery.in_place import InPlace, mismatch
from p2psync._errors import LimitExceededError, ProtocolError, StateMismatchError
from p2psync._format import tree
from p2psync._format.slots import Slot, signature
from p2psync._text import printable
from p2psync._training import shards
from p2psync._training.part import Create, Overwrite, tensors_in
from p2psync._training.shards import ShardLayout
from p2psync._training.state import FORMAT, HEADER, Parts

_ADVICE = "Build the model, the optimizer and the rest as the peer built its own, and give TrainingSync the same ones."
_SHARDING_ADVICE = "Shard the model as the peer does, over as many ranks, and give each rank its counterpart's ticket."


class Loading:
    """A `Destination`. Once the fetch has downloaded, call `load`, and then the fetch's `commit`."""

    def __init__(self, parts: Parts) -> None:
        """Call it in the training thread."""
        self._parts = parts
        self._own = {path: part.own() for path, part in parts.items()}
        self._states: dict[tree.Path, Any] = {}

    @property
    def is_sharded(self) -> bool:
        return any(map(shards.is_sharded, tensors_in(self._own).values()))

    def plan(self, skeleton: Any) -> Plan:
        header = _header(skeleton)
        try:
            wanted = self._wanted(skeleton, header["parts"])
            targets = {(*top, *path): leaf for top, state in wanted.items() for path, leaf in tree.leaves(state)}
            layouts = {
                name: ShardLayout(*map(tuple, map(fields.get, ShardLayout._fields)))
                for name, fields in header["shards"].items()
            }
            _compare_layouts(targets, layouts)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ProtocolError(f"the peer sent an invalid training state ({printable(repr(error))}).") from None
        in_place = _in_place({p: leaf for p, leaf in targets.items() if isinstance(leaf, Overwrite)})
        creations = [leaf for leaf in targets.values() if isinstance(leaf, Create)]
        slots = [leaf.slot if isinstance(leaf, Overwrite | Create) else leaf for leaf in targets.values()]
        replaced = [(shards.local(new.replaces), new.slot) for new in creations if new.replaces is not None]
        alike = [
            (old, slot.blobs[0]) for old, slot in replaced if slot.kind == "tensor" and signature(old) == slot.signature
        ]
        return Plan(
            blobs=[blob for slot in slots if isinstance(slot, Slot) for blob in slot.blobs],
            prepare=functools.partial(self._prepare, wanted, layouts, in_place, skeleton.get("step")),
            own=[*in_place.own, *alike],
            gpu=in_place.gpu,
        )

    def _wanted(self, skeleton: Any, notes: dict[str, Any]) -> dict[tree.Path, Any]:
        names = set(map(tree.dotted, self._parts))
        differences = [f"{printable(name)} is only at the peer" for name in notes if name not in {*names, "rng"}]
        wanted = {}
        for path, part in self._parts.items():
            name = tree.dotted(path)
            found = [] if name in notes else ["is only here"]
            if not found:
                wanted[path] = part.plan(self._own[path], tree.subtree(skeleton, path), notes[name], found)
            differences += [f"{name} {difference}" for difference in found]
        if differences:
            raise mismatch(differences, _ADVICE)
        return wanted

    def _prepare(
        self,
        wanted: dict[tree.Path, Any],
        layouts: dict[str, ShardLayout],
        in_place: Plan,
        step: int,
        received: Received,
    ) -> Callable[[], Any]:
        overwrite = in_place.prepare(received)
        created: dict[object, Tensor] = {}
        writes: list[tuple[Tensor, int]] = []

        def build(path: tree.Path, leaf: Any) -> Any:
            if isinstance(leaf, Overwrite):
                return leaf.tensor
            if isinstance(leaf, Create) and leaf.slot.kind == "tensor":
                if (key := (leaf.slot, leaf.device)) not in created:
                    shard = _allocate(leaf, received)
                    writes.append((shard, leaf.slot.blobs[0]))
                    layout = layouts.get(tree.dotted(path))
                    created[key] = leaf.slot.dress(shard if layout is None else shards.wrap(shard, leaf.like, layout))
                return created[key]
            if isinstance(leaf, Create):
                return received.value(leaf.slot, leaf.device, copy=True)
            return received.value(leaf, copy=True) if isinstance(leaf, Slot) else leaf

        self._states = states = {path: tree.map_leaves(state, build, path) for path, state in wanted.items()}
        received.write(writes)

        def commit() -> Any:
            overwrite()
            for path, part in self._parts.items():
                part.commit(states[path])
            return {**tree.nested(states), "step": step}

        return commit

    def load(self, undo: contextlib.ExitStack) -> None:
        """Run the objects' own loading code, which may fail. What reverses it goes on the stack."""
        for path, part in self._parts.items():
            try:
                part.load(self._states[path], undo)
            except Exception as error:
                raise StateMismatchError(
                    f"{tree.dotted(path)} refused the peer's state ({printable(repr(error), 400)}). {_ADVICE}"
                ) from error


def _header(skeleton: Any) -> dict[str, Any]:
    header = tree.subtree(skeleton, (HEADER,))
    if not isinstance(header, dict):
        raise StateMismatchError(
            "the peer has a state that no TrainingSync published. Use node.fetch(ticket, into=...) for it."
        )
    if header.get("format") != FORMAT:
        raise ProtocolError(
            f"the peer sent a training state in format {printable(header.get('format'), 20)}. Upgrade p2psync."
        )
    return header


def _compare_layouts(targets: dict[tree.Path, Any], layouts: dict[str, ShardLayout]) -> None:
    differences = []
    for path, target in targets.items():
        theirs = layouts.get(tree.dotted(path))
        if isinstance(target, Overwrite):
            ours = shards.layout_of(target.tensor)
            fits = ours == theirs
        elif isinstance(target, Create) and theirs is not None:
            ours = shards.layout_of(target.like)
            fits = shards.placements_beside(target.like, theirs) is not None
        else:
            continue
        if not fits:
            there, here = shards.describe(theirs), shards.describe(ours)
            differences.append(f"{tree.show(path)} is {there} at the peer, and {here} here")
    if differences:
        raise mismatch(differences, _SHARDING_ADVICE)


def _in_place(overwrites: dict[tree.Path, Overwrite]) -> Plan:
    if not overwrites:
        return Plan([], lambda _: lambda: None)
    try:
        destination = InPlace(tree.nested({path: shards.local(own.tensor) for path, own in overwrites.items()}))
        return destination.plan(tree.nested({path: own.slot for path, own in overwrites.items()}))
    except StateMismatchError as error:  # its last line advises the options of `fetch`
        raise StateMismatchError("\n".join([*str(error).splitlines()[:-1], _ADVICE])) from None


def _allocate(new: Create, received: Received) -> Tensor:
    """As torch would have. Kernels may round otherwise, or be slower, for other strides or alignments."""
    assert isinstance(new.slot.dtype, torch.dtype)
    like = None if new.like is None else shards.local(new.like)
    try:
        with received.streams.activate(new.device):
            if like is not None and like.layout == torch.strided and like.shape == new.slot.shape:
                return torch.empty_like(like, dtype=new.slot.dtype, device=new.device)
            return torch.empty(new.slot.shape, dtype=new.slot.dtype, device=new.device)
    except torch.OutOfMemoryError:
        raise LimitExceededError(
            f"{new.device} has no room for the optimizer's and the other objects' state. Free some of its memory. "
            "What has arrived is kept."
        ) from None
