"""Running an object's own `load_state_dict` so that it can be undone."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module, Parameter

from p2psync._delivery.fit import is_dense, why_unwritable
from p2psync._delivery.tensors import CPU
from p2psync._errors import StateMismatchError
from p2psync._format import tree
from p2psync._text import printable


class NotUndone(StateMismatchError):
    """An object would take neither the peer's state nor its own back."""


def load_undoably(own: Any, load: Callable[[Any], object], state: Any, undo: contextlib.ExitStack) -> None:
    """Call `load` with the state. Undoing calls it with a copy of `own`."""
    devices = {path: leaf.device for path, leaf in tree.leaves(own) if type(leaf) is Tensor}
    backup = tree.map_leaves(own, lambda _, leaf: _spare_copy(leaf))

    def restore() -> None:
        try:
            load(tree.map_leaves(backup, lambda path, leaf: leaf.to(devices[path]) if path in devices else leaf))
        except Exception as error:
            raise NotUndone(
                f"the load failed, and an object then refused its own earlier state ({printable(repr(error), 400)}). "
                "That object's state is undefined, and all else is as it was. Fix its load_state_dict."
            ) from error

    undo.callback(restore)
    load(tree.map_leaves(state, lambda _, leaf: leaf))  # in containers of its own, since some objects take theirs apart


def _spare_copy(leaf: Any) -> Any:
    if type(leaf) is Tensor:  # in host memory, of which there is more to spare
        return leaf.detach().to(CPU, copy=True)
    if isinstance(leaf, Tensor):  # a subclass may be bound to its device, as a DTensor is to its mesh
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, set | np.ndarray) else leaf


class ModuleEntries:
    """One call of a module's `state_dict`, and how each of its entries can be written.

    Attributes:
        derived: The keys of entries that are made on request, so that writing to them does nothing. Extra state is of
            this kind, and so is what a state_dict hook converts.
        constants: The keys of what a frozen, quantised parameter adds beside itself, such as its scales.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self.state = state = module.state_dict(keep_vars=True)
        members = list(itertools.chain(module.parameters(), module.buffers()))
        identities = set(map(id, members))
        self.others = {key for key, value in state.items() if id(value) not in identities}
        """The keys of all but parameters and buffers."""
        self.constants: set[str] = set()
        self.derived: set[str] = set()
        if self.others:
            self._sort(members)

    def _sort(self, members: list[Tensor]) -> None:
        state = self.state
        quantised = {key for key, value in state.items() if key not in self.others and _is_quantised(value)}
        owners = {*quantised, *(key.rpartition(".")[0] for key in quantised)}
        for key in self.others:
            owner = key.partition(".quant_state.")[0] if ".quant_state." in key else key.rpartition(".")[0]
            if owner in owners and is_dense(state[key]) and not key.endswith("_extra_state"):
                self.constants.add(key)
        again = self._module.state_dict(keep_vars=True) if self.constants else {}
        storages = {_storage(tensor) for tensor in members} - {None}
        self.derived = {
            key for key in self.others if again.get(key) is not state[key] and _storage(state[key]) not in storages
        }

    def load(self, entries: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
        """Take over some of the derived entries."""
        whole = self._module.state_dict(keep_vars=True)

        def load(values: Mapping[str, Any]) -> None:
            state = copy.copy(whole)  # with its `_metadata`, and all its keys, on which some modules insist
            for key in self.constants:
                state.pop(key, None)
            state.update(values)
            self._module.load_state_dict(state, strict=False)

        if free := {key: value for key, value in entries.items() if key not in self.constants}:
            load_undoably({key: whole[key] for key in free}, load, free, undo)
        if changed := [key for key in entries.keys() & self.constants if not _equal(whole[key], entries[key])]:
            for key in changed:
                _set_offset(whole, key, entries[key], undo)
            now = self._module.state_dict(keep_vars=True)
            if refused := sorted(key for key in changed if not _equal(now[key], entries[key])):
                raise ValueError(f"{refused[0]} differs, so the peer is quantised with other settings")


def _is_quantised(value: object) -> bool:
    return isinstance(value, Parameter) and type(value) is not Parameter and not value.requires_grad


def _storage(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if is_dense(value) and why_unwritable(value) is None else None


def _equal(ours: Tensor, theirs: object) -> bool:
    return isinstance(theirs, Tensor) and ours.dtype == theirs.dtype and ours.cpu().equal(theirs.cpu())


def _set_offset(state: Mapping[str, Any], key: str, packed: Tensor, undo: contextlib.ExitStack) -> None:
    """bitsandbytes saves one number that depends on the weights as JSON among its settings, and never loads it."""
    name, found, _ = key.partition(".quant_state.bitsandbytes__")
    if found and (quantisation := state[name].quant_state).nested:
        offset = quantisation.offset
        undo.callback(offset.copy_, offset.clone())
        offset.fill_(json.loads(packed.cpu().numpy().tobytes())["nested_offset"])
