"""Any state with DTensors in it, on its way to a replica that is sharded alike."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from p2psync._delivery.delivery import Plan, Received, blobs_in
from p2psync._delivery.in_place import InPlace, mismatch
from p2psync._errors import ProtocolError, UnsupportedValueError
from p2psync._format import tree
from p2psync._format.slots import Slot
from p2psync._text import printable
from p2psync._training import shards

FORMAT = 1


def wrap(state: object) -> dict[str, Any]:
    """What a replica publishes: each DTensor as its local shard, and by its path a note of the rest."""
    notes: dict[tree.Path, Any] = {}

    def localise(path: tree.Path, leaf: Any) -> Any:
        if not shards.is_sharded(leaf):
            return leaf
        notes[path] = note = _note(leaf)
        if None in shards.placements_named(note["layout"][1]):
            raise UnsupportedValueError(f"cannot publish {tree.show(path)}: its placement is of an unknown kind.")
        return shards.local(leaf)

    return {"format": FORMAT, "state": tree.map_leaves(state, localise), "sharded": notes}


def _note(tensor: Any) -> dict[str, Any]:
    layout = shards.layout_of(tensor)
    assert layout is not None
    return {"layout": tuple(layout), "stride": tensor.stride(), "mesh": _mesh_key(tensor.device_mesh)}


def _mesh_key(mesh: Any) -> tuple[Any, ...]:
    return mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names, tuple(mesh.get_coordinate() or ())


class Recovery:
    """The destination of a fetch. Tensors go into the target's where it has one at that path, and else are new."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._meshes: dict[str, Any] = {}

    def plan(self, skeleton: Any) -> Plan:
        state, notes = _unwrap(skeleton)
        own = self._tensors_for(state)
        slots = {path: leaf for path, leaf in tree.leaves(state) if isinstance(leaf, Slot) and path in own}
        _compare_layouts({path: (notes.get(path), own[path]) for path in slots})
        builders = {path: self._builder(path, note, own) for path, note in notes.items() if path not in slots}
        # Through `data`: the trainer may be in a forward pass that it will discard, and whose backward must not fail.
        targets = {path: shards.local(own[path]).data for path in slots}
        in_place = InPlace(tree.nested(targets)).plan(tree.nested(slots)) if slots else None

        def prepare(received: Received) -> Callable[[], Any]:
            def build(path: tree.Path, leaf: Any) -> Any:
                if path in slots or not isinstance(leaf, Slot):
                    return own[path] if path in slots else leaf
                value = received.value(leaf, copy=bool(slots))  # a few leftovers must not hold the whole buffer
                return builders[path](value) if path in builders else value

            result = tree.map_leaves(state, build)
            write = in_place.prepare(received) if in_place else lambda: None
            return lambda: (write(), result)[1]

        return Plan(blobs_in(state), prepare, in_place.own if in_place else (), in_place.gpu if in_place else None)

    def _tensors_for(self, state: Any) -> dict[tree.Path, Any]:
        """torchft puts what the user's function returns beside its own state. The target may be of either form."""
        target = self._target
        if tree.subtree(state, ("user", "default")) is not None and tree.subtree(target, ("user",)) is None:
            target = {"user": {"default": target}}
        return {path: leaf for path, leaf in tree.leaves(target) if isinstance(leaf, torch.Tensor)}

    def _builder(self, path: tree.Path, note: Any, own: dict[tree.Path, Any]) -> Callable[[torch.Tensor], Any]:
        layout, key = shards.ShardLayout(*note["layout"]), repr(note["mesh"])
        if key not in self._meshes:
            self._meshes[key] = next((mesh for mesh in _live_meshes(own) if _mesh_key(mesh) == note["mesh"]), None)
        mesh, placements = self._meshes[key], shards.placements_named(layout.placements)
        if mesh is None or None in placements:
            raise mismatch(
                [f"{tree.show(path)} is {shards.describe(layout)} at the peer, and this process has no such mesh"],
                "Shard all replicas alike, and build the mesh before recovering.",
            )

        def build(shard: torch.Tensor) -> Any:
            try:
                return shards.as_dtensor(shard, mesh, placements, layout.shape, note["stride"])
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                raise ProtocolError(f"the peer sent an invalid DTensor ({printable(error)}).") from None

        return build


def _live_meshes(own: dict[tree.Path, Any]) -> Iterator[Any]:
    """Making a mesh is a collective, and a copy would lack its process groups. Torch keeps no list of them."""
    from torch.distributed.device_mesh import DeviceMesh

    yield from (tensor.device_mesh for tensor in own.values() if shards.is_sharded(tensor))
    yield from (thing for thing in reversed(gc.get_objects()) if issubclass(type(thing), DeviceMesh))


def _compare_layouts(pairs: dict[tree.Path, tuple[Any, torch.Tensor]]) -> None:
    differences = [
        f"{tree.show(path)} is {shards.describe(theirs)} at the peer, and {shards.describe(ours)} here"
        for path, (note, tensor) in pairs.items()
        if (theirs := note and shards.ShardLayout(*note["layout"])) != (ours := shards.layout_of(tensor))
    ]
    if differences:
        raise mismatch(differences, "Shard all replicas alike.")


def _unwrap(skeleton: Any) -> tuple[Any, dict[tree.Path, Any]]:
    try:
        if skeleton["format"] != FORMAT:
            raise ProtocolError("the peer sent its state in a later format. Upgrade p2psync.")
        for path, note in skeleton["sharded"].items():
            shape, placements, mesh, coordinate = note["layout"]
            numbers = (*shape, *mesh, *coordinate, *note["stride"])
            if (
                {*map(type, numbers)} - {int}
                or {*map(type, placements)} - {str}
                or "mesh" not in note
                or type(path) is not tuple
            ):
                raise TypeError
        return skeleton["state"], skeleton["sharded"]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ProtocolError("the peer sent something other than a replica's state.") from None
