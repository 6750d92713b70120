"""An optimizer's part in a training state."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import ASGD, Optimizer

from p2psync._delivery import shards, tensors
from p2psync._delivery.plan import Misfit
from p2psync._delivery.tensors import CPU
from p2psync._delivery.writes import can_write
from p2psync._format import tree
from p2psync._text import printable
from p2psync._training import strides
from p2psync._training.keeper import Kept, detached
from p2psync._training.part import Part, noted_layout, tensors_in
from p2psync._training.small_parts import ClassedPart

# Torch reads these on every step, so it keeps them on the host unless its kernels read them instead.
_HOST_SCALARS = ("step", "mu_product")
# Every weight is watched. What changes statistics and no weight, such as a reset, changes them throughout.
# So the statistics of about this many parameters are enough.
_WATCHED_PARAMETERS = 4

NamesOf = Callable[[], dict[int, str]]
"""Gives the dotted path of each parameter that a synced module holds, by its id."""


class OptimizerPart(ClassedPart):
    def __init__(self, subject: Optimizer, parameter_names: NamesOf) -> None:
        super().__init__(subject)
        self._parameter_names = parameter_names
        self._groups: list[list[Tensor]] = []

    def own(self) -> Any:
        self._groups = self.current_groups()
        return self.finished(self._unnumbered()) if self._is_stock else self.subject.state_dict()

    def current_groups(self) -> list[list[Tensor]]:
        return [list(group["params"]) for group in self.subject.param_groups]

    def _unnumbered(self) -> dict[str, Any]:
        groups = [{key: group[key] for key in group if key != "params"} for group in self.subject.param_groups]
        return {"by_parameter": self.subject.state.copy(), "groups": groups}

    @property
    def parameters(self) -> list[Tensor]:
        """As they were when the state was last read, in the order in which a state_dict numbers them."""
        return list(itertools.chain.from_iterable(self._groups))

    def notes(self) -> dict[str, Any]:
        names = self._parameter_names()
        groups = [[names.get(id(p), f"a tensor of shape {list(p.shape)}") for p in group] for group in self._groups]
        return super().notes() | {"parameters": groups}

    def strides_in(self, state: Any) -> dict[str, strides.Strides]:
        """A statistic that lies as its parameter does follows the joiner's parameter, as fused kernels demand."""
        owners = self._owners(state)

        def noted(path: tree.Path, leaf: object) -> strides.Strides | None:
            return strides.noted(leaf, owners[path[1]][0] if _is_statistic(path, owners) else None)

        return {tree.dotted(path): found for path, leaf in tree.leaves(state) if (found := noted(path, leaf))}

    def _owners(self, state: Any) -> dict[int, tuple[Tensor, dict[str, Any]]]:
        """Each parameter and its group, by its number. None if the optimizer saves itself in a form of its own."""
        return {
            number: (parameter, group)
            for parameters, group in zip(self._groups, state.get("param_groups", ()), strict=False)
            for parameter, number in zip(parameters, group.get("params", ()), strict=False)
        }

    def stepped(self) -> Iterable[Tensor]:
        return itertools.chain.from_iterable(self.current_groups())

    def keep(self) -> Kept:
        """Learning rates are set from anywhere, so the settings are copied."""
        settings: dict[int, Tensor] = {}
        if self._is_stock:  # numbering the parameters can wait until `finished`
            self._groups, state = self.current_groups(), self._unnumbered()
            state["groups"] = detached(state["groups"], settings)
        else:
            state = {key: value if key == "state" else detached(value, settings) for key, value in self.own().items()}
        statistics = state.get("by_parameter" if self._is_stock else "state", {})
        entries = list(statistics.values()) if isinstance(statistics, Mapping) else [statistics]
        watched = entries[:: max(1, len(entries) // _WATCHED_PARAMETERS)]
        # Only their containers are held, so that statistics which are offloaded meanwhile free their memory.
        return self._keeper.keep(state, list(settings.values()), functools.partial(_tensors_among, watched))

    def finished(self, kept: Any) -> Any:
        if "by_parameter" not in kept:
            return kept
        numbers: dict[object, int] = {}
        for number, parameter in enumerate(self.parameters):
            numbers.setdefault(parameter, number)
        groups = zip(kept["groups"], self._groups, strict=True)
        return {
            "state": {numbers.get(key, key): value for key, value in kept["by_parameter"].items()},
            "param_groups": [{**group, "params": [numbers[p] for p in own]} for group, own in groups],
        }

    @property
    def _is_stock(self) -> bool:
        """Whether it is saved and loaded by torch's own code. `load` then takes the place of `load_state_dict`.

        That casts every tensor to its parameter's dtype, which rounds the float32 scalars of NAdam and
        ASGD in a bfloat16 run, and replaces tensors to which a CUDA graph may point.
        """
        optimizer = self.subject
        return (
            getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict
            and getattr(optimizer.state_dict, "__func__", None) is Optimizer.state_dict
            and not optimizer._optimizer_state_dict_pre_hooks
            and not optimizer._optimizer_state_dict_post_hooks
            and not optimizer._optimizer_load_state_dict_pre_hooks
            and not optimizer._optimizer_load_state_dict_post_hooks
        )

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        if self.is_of_class(notes, differences):
            differences += _compare_groups(notes["parameters"], self.notes()["parameters"])
        if differences:
            return {}
        in_place = self._is_stock
        if in_place:
            _check_form(theirs, own)
        owners = self._owners(theirs)
        existing = tensors_in(own)
        targets: dict[object, object] = {}  # by the peer's tensor, so that what is tied there is tied here
        taken: set[object] = set()

        def target(path: tree.Path, leaf: Any) -> object:
            old = like = existing.get(path)
            parameter = None
            device = CPU if old is None else old.device
            if _is_statistic(path, owners):
                like, group = owners[path[1]]
                parameter = like
                device = CPU if self._stays_on_host(path[-1], group) else like.device
                if tensors.owner_of(leaf) not in (None, shards.layout_of(like)):
                    return Misfit("is no DTensor, and belongs to a shard that is another here", tensors.LOCAL_ADVICE)
            pattern = noted_layout(notes, path, leaf, like)
            lies_alike = strides.noted(old, parameter) == strides.noted(pattern, parameter)
            if in_place and old is not None and old.device == device and lies_alike:
                overwrite = tensors.overwrite(leaf, old)
                if can_write(overwrite, taken):
                    return overwrite
            return tensors.create(leaf, device, like if pattern is None else pattern, old)

        def replace(path: tree.Path, leaf: Any) -> Any:
            if not tensors.is_tensor(leaf):
                return leaf
            if leaf not in targets:
                targets[leaf] = target(path, leaf)
            return targets[leaf]

        return tree.map_leaves(theirs, replace)

    def _stays_on_host(self, key: object, group: dict[str, Any]) -> bool:
        on_device = group.get("fused") or group.get("capturable") or isinstance(self.subject, ASGD)
        return key in _HOST_SCALARS and not on_device

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        optimizer = self.subject
        if not self._is_stock:
            return super().load(state, undo)
        for table in (vars(optimizer), optimizer.state, *optimizer.param_groups):
            undo.callback(_refill, table, dict(table))
        state = tree.map_leaves(state, lambda _, leaf: leaf)  # the optimizer gets containers of its own
        parameters: dict[int, Tensor] = {}
        for group, own, theirs in zip(optimizer.param_groups, self._groups, state["param_groups"], strict=True):
            parameters.update(zip(theirs.pop("params"), own, strict=True))
            theirs.pop("param_names", None)  # they may have a wrapper's prefix
            group.update(theirs)
        # Torch's own optimizers set this only when they are built, and GradScaler goes by it.
        if "fused" in optimizer.defaults and type(optimizer).step.__module__.startswith("torch.optim."):
            vars(optimizer)["_step_supports_amp_scaling"] = any(group["fused"] for group in optimizer.param_groups)
        _refill(optimizer.state, {parameters.get(key, key): value for key, value in state["state"].items()})


class LooseParameters(Part):
    """The tensors that an optimizer steps and no synced module holds, such as those of DiLoCo's outer optimizer.

    They are under the optimizer's dotted path, by their numbers in its state_dict.
    """

    def __init__(self, optimizers: dict[str, OptimizerPart], held_by_modules: Callable[[], set[int]]) -> None:
        super().__init__(optimizers)
        self._held_by_modules = held_by_modules
        self.is_partitioned = any(part.is_partitioned for part in optimizers.values())

    def own(self) -> Any:
        held = self._held_by_modules()
        loose = {
            name: {number: tensor for number, tensor in enumerate(part.parameters) if id(tensor) not in held}
            for name, part in self.subject.items()
        }
        return {name: numbered for name, numbered in loose.items() if numbered}

    def keep(self) -> Kept:
        own = self.own()
        return self._keeper.keep(own, (), functools.partial(_tensors_among, own))

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        wanted: dict[str, dict[int, object]] = {name: {} for name in own}
        for (name, number), tensor in tensors_in(own).items():
            if tensors.is_tensor(leaf := (theirs or {}).get(name, {}).get(number)):
                wanted[name][number] = tensors.overwrite(leaf, tensor)
            else:
                differences.append(f"of {name} include number {number}, which belongs to no synced module only here")
        return wanted

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        """They are all overwritten."""


def _is_statistic(path: tree.Path, owners: Mapping[int, object]) -> bool:
    return len(path) > 2 and path[0] == "state" and path[1] in owners


def _tensors_among(container: Any) -> list[Tensor]:
    """It is three times as fast as `tensors_in`."""
    found = []
    for item in list(container.values() if isinstance(container, Mapping) else container):
        if isinstance(item, Tensor):
            found.append(item)
        elif tree.is_container(item):
            found += _tensors_among(item)
    return found


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)


def _check_form(theirs: Any, own: Any) -> None:
    """Raises a built-in exception unless the peer's state_dict is one that our optimizer could have written."""
    numbers = set()
    for group, ours in zip(theirs["param_groups"], own["param_groups"], strict=True):
        if group["params"] != ours["params"] or ("lr" in ours and "lr" not in group):
            raise ValueError("a parameter group that contradicts the optimizer's notes")
        numbers.update(group["params"])
    if not all(isinstance(entry, dict) for number, entry in theirs["state"].items() if number in numbers):
        raise TypeError("a parameter's statistics that are not a dict")


def _compare_groups(theirs: list[list[str]], ours: list[list[str]]) -> list[str]:
    if len(theirs) != len(ours):
        return [f"has {len(theirs)} parameter groups at the peer, and {len(ours)} here"]
    differences = []
    for group, names in enumerate(zip(theirs, ours, strict=True)):
        pairs = enumerate(itertools.zip_longest(*names, fillvalue="missing"))
        differences += [
            f"has {printable(there)} as parameter {index} of group {group} at the peer, where here it is {here}"
            for index, (there, here) in pairs
            if there != here
        ][:1]
    return differences
