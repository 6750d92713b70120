"""Any state with DTensors in it, on its way to a replica that is sharded alike."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch

from p2psync._delivery import shards, tensors
from p2psync._delivery.fit import is_dense
from p2psync._delivery.layouts import ShardLayout, describe_layout
from p2psync._delivery.mismatch import invalid
from p2psync._delivery.plan import Misfit, WritePlan
from p2psync._delivery.tensors import CPU
from p2psync._delivery.writes import plan_writes
from p2psync._errors import ProtocolError, UnsupportedValueError
from p2psync._format import tree
from p2psync._format.slots import checked_shape
from p2psync._training import strides

FORMAT = 1


def wrap(state: object) -> dict[str, Any]:
    """What a replica publishes: each DTensor as its local shard, and by its path its layout, strides and mesh.

    Of other tensors it notes the strides that are not row-major.
    """
    notes: dict[tree.Path, Any] = {}

    def localise(path: tree.Path, leaf: Any) -> Any:
        if layout := shards.layout_of(leaf):
            if shards.placements_named(layout.placements) is None:
                raise UnsupportedValueError(f"cannot publish {tree.show(path)}: its placement is of an unknown kind.")
            notes[path] = {"layout": tuple(layout), "stride": leaf.stride(), "mesh": _mesh_key(leaf.device_mesh)}
        return tensors.plain(leaf)

    unusual = {path: noted for path, leaf in tree.leaves(state) if (noted := strides.noted(leaf))}
    return {"format": FORMAT, "state": tree.map_leaves(state, localise), "sharded": notes, "strides": unusual}


def _mesh_key(mesh: Any) -> tuple[Any, ...]:
    return mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names, tuple(mesh.get_coordinate() or ())


class Recovery:
    """The destination of a fetch. Tensors go into the target's where it has one at that path, and else are new."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._meshes: dict[str, Any] = {}

    def plan(self, skeleton: Any) -> WritePlan:
        with invalid("state for a replica"):
            if skeleton["format"] != FORMAT:
                raise ProtocolError("the peer sent its state in a later format. Upgrade p2psync.")
            notes = skeleton["sharded"]
            layouts = {path: ShardLayout.parse(note["layout"]) for path, note in notes.items()}
            meshes = {path: (note["mesh"], checked_shape(note["stride"])) for path, note in notes.items()}
            state = tensors.recognise(skeleton["state"], layouts.get)
            patterns = {
                path: strides.pattern(tree.subtree(state, path), note)
                for path, note in skeleton.get("strides", {}).items()
            }
        own = self._tensors_for(state)

        def place(path: tree.Path, leaf: Any) -> Any:
            if not tensors.is_tensor(leaf):
                return leaf
            if path in own:
                # Through `data`: the trainer may be in a forward pass whose backward must not fail.
                return tensors.overwrite(leaf, own[path], lambda tensor: tensor.data if is_dense(tensor) else tensor)
            if not isinstance(leaf, tensors.Shard):
                pattern = patterns.get(path)
                is_as_it_arrives = pattern is None and not isinstance(leaf, tensors.Wrapper)
                return leaf if is_as_it_arrives else tensors.create(leaf, CPU, pattern)
            key, stride = meshes[path]
            if (mesh := self._mesh(key, own)) is None:
                reason = f"is {describe_layout(leaf.layout)} at the peer, and this process has no such mesh"
                return Misfit(reason, "Shard all replicas alike, and build the mesh before recovering.")
            return tensors.create_on_mesh(leaf, mesh, stride, CPU)

        return plan_writes(tree.map_leaves(state, place), advice="Build and shard all replicas alike.")

    def _tensors_for(self, state: Any) -> dict[tree.Path, Any]:
        """torchft puts what the user's function returns beside its own state. The target may be of either form."""
        target = self._target
        if tree.subtree(state, ("user", "default")) is not None and tree.subtree(target, ("user",)) is None:
            target = {"user": {"default": target}}
        return {path: leaf for path, leaf in tree.leaves(target) if isinstance(leaf, torch.Tensor)}

    def _mesh(self, key: object, own: dict[tree.Path, Any]) -> Any:
        if repr(key) not in self._meshes:
            self._meshes[repr(key)] = next((mesh for mesh in _live_meshes(own) if _mesh_key(mesh) == key), None)
        return self._meshes[repr(key)]


def _live_meshes(own: dict[tree.Path, Any]) -> Iterator[Any]:
    """Those of the target, and only then all others.

    Making a mesh is a collective, a copy would lack its process groups, and torch keeps no list of them. So without a
    target that has the mesh, asking the garbage collector is the only way. That changes nothing in it.
    """
    from torch.distributed.device_mesh import DeviceMesh

    yield from (tensor.device_mesh for tensor in own.values() if shards.is_sharded(tensor))
    yield from (thing for thing in reversed(gc.get_objects()) if issubclass(type(thing), DeviceMesh))
