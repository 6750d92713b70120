"""What the pieces of a training state have in common, and the piece that works for any object."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from p2psync._delivery.delivery import CPU
from p2psync._format import tree
from p2psync._format.slots import Slot
from p2psync._training.change_tracker import ChangeTracker, Kept, detached
from p2psync._training.shards import is_sharded

# Counters and seeds are copied on every step. The weights of an EMA, but for the odd bias, are not.
SMALL_STATE_BYTES = 2 << 10


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True, eq=False)
class Overwrite:
    """Stands in a plan for a tensor of ours, which takes the slot's bytes once nothing can fail any more."""

    slot: Slot
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Create:
    """Stands in a plan for a new tensor, which is filled before any `load_state_dict` sees it."""

    slot: Slot
    device: torch.device
    like: Tensor | None
    """Lends its strides and its mesh."""
    replaces: Tensor | None
    """May hold the same bytes already."""


def is_tensor_slot(leaf: object) -> bool:
    return isinstance(leaf, Slot) and isinstance(leaf.dtype, torch.dtype) and leaf.kind != "bytes"


def tensors_in(state: Any) -> dict[tree.Path, Tensor]:
    return {path: leaf for path, leaf in tree.leaves(state) if isinstance(leaf, Tensor)}


class Part:
    """An object that is known only by its `state_dict` and `load_state_dict`."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self._keeper = ChangeTracker(SMALL_STATE_BYTES)

    def own(self) -> Any:
        """Its state now, sharing its memory. Only for the training thread, as are all but `finished` and `plan`."""
        return self.subject.state_dict()

    def notes(self) -> dict[str, Any]:
        """What a joiner needs, besides the state, to tell whether it fits. They are in the published format."""
        return {}

    def begin(self) -> None:
        self._keeper.begin()

    def keep(self) -> Kept:
        return self._keeper.keep_copy(self.own())

    def finished(self, kept: Any) -> Any:
        """The state to publish. This is the place for work that is too slow for every step."""
        return kept

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        """What is wanted of a peer's skeleton, with an `Overwrite` or a `Create` for each tensor."""
        existing = tensors_in(own)

        def target(path: tree.Path, leaf: Any) -> Any:
            old = existing.get(path)
            return Create(leaf, CPU if old is None else old.device, old, old) if is_tensor_slot(leaf) else leaf

        return tree.map_leaves(theirs, target)

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        """Make the changes that may fail, and put what reverses them on the stack."""
        own = self.own()
        devices = {path: tensor.device for path, tensor in tensors_in(own).items()}
        backup = tree.map_leaves(own, lambda _, leaf: _spare_copy(leaf))

        def restore() -> None:
            self.subject.load_state_dict(
                tree.map_leaves(backup, lambda path, leaf: leaf.to(devices[path]) if path in devices else leaf)
            )

        undo.callback(restore)
        # It gets containers of its own, since some objects take theirs apart.
        self.subject.load_state_dict(tree.map_leaves(state, lambda _, leaf: leaf))

    def commit(self, state: Any) -> None:
        """Make the changes that cannot fail."""


def _spare_copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        # In host memory, of which there is more to spare. A DTensor cannot leave the devices of its mesh.
        return leaf.detach().clone() if is_sharded(leaf) else leaf.detach().to(CPU, copy=True)
    return detached(leaf, {})
