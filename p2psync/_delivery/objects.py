"""Running an object's own `load_state_dict` so that it can be undone."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

from p2psync._delivery.received import CPU
from p2psync._format import tree


def load_undoably(own: Any, load: Callable[[Any], object], state: Any, undo: contextlib.ExitStack) -> None:
    """Call `load` with the state. Undoing calls it with a copy of `own`."""
    devices = {path: leaf.device for path, leaf in tree.leaves(own) if type(leaf) is Tensor}
    backup = tree.map_leaves(own, lambda _, leaf: _spare_copy(leaf))
    undo.callback(lambda: load(tree.map_leaves(backup, lambda at, old: old.to(devices[at]) if at in devices else old)))
    load(tree.map_leaves(state, lambda _, leaf: leaf))  # in containers of its own, since some objects take theirs apart


def _spare_copy(leaf: Any) -> Any:
    if type(leaf) is Tensor:  # in host memory, of which there is more to spare
        return leaf.detach().to(CPU, copy=True)
    if isinstance(leaf, Tensor):  # a subclass may be bound to its device, as a DTensor is to its mesh
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, set | np.ndarray) else leaf


def load_entries(module: Module, entries: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    """Have a module load some entries of its state_dict, such as its extra state."""
    whole = module.state_dict(keep_vars=True)

    def load(values: Mapping[str, Any]) -> None:
        state = copy.copy(whole)  # with its `_metadata`, and all its keys, on which some modules insist
        state.update(values)
        module.load_state_dict(state, strict=False)

    load_undoably({key: whole[key] for key in entries}, load, dict(entries), undo)
