"""An optimizer's part in a training state."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import ASGD, Optimizer

from p2psync._delivery.delivery import CPU
from p2psync._format import tree
from p2psync._format.slots import memory_key, signature
from p2psync._text import printable
from p2psync._training.change_tracker import Kept, detached
from p2psync._training.part import Create, Overwrite, Part, is_tensor_slot, tensors_in
from p2psync._training.shards import local
from p2psync._training.small_parts import compare_classes

# Torch reads these on every step, so it keeps them on the host unless its kernels read them instead.
_HOST_SCALARS = ("step", "mu_product")


class OptimizerPart(Part):
    def __init__(self, subject: Optimizer, parameter_names: Callable[[], dict[int, str]]) -> None:
        super().__init__(subject)
        self._parameter_names = parameter_names
        self._groups: list[list[Tensor]] = []

    def own(self) -> Any:
        self._note_groups()
        return self.subject.state_dict()

    def _note_groups(self) -> None:
        self._groups = [list(group["params"]) for group in self.subject.param_groups]

    def notes(self) -> dict[str, Any]:
        names = self._parameter_names()
        groups = [[names.get(id(p), f"a tensor of shape {list(p.shape)}") for p in group] for group in self._groups]
        return {"class": type(self.subject).__name__, "parameters": groups}

    def keep(self) -> Kept:
        """The statistics change only inside blocks. Learning rates are set from anywhere."""
        settings: dict[int, Tensor] = {}
        if self._is_stock:  # numbering the parameters can wait until `finished`
            self._note_groups()
            groups = [{key: group[key] for key in group if key != "params"} for group in self.subject.param_groups]
            state = {"by_parameter": self.subject.state.copy(), "groups": detached(groups, settings)}
        else:
            state = {key: value if key == "state" else detached(value, settings) for key, value in self.own().items()}
        return self._keeper.keep(state, list(settings.values()), ())

    def finished(self, kept: Any) -> Any:
        if "by_parameter" not in kept:
            return kept
        numbers: dict[object, int] = {}
        for number, parameter in enumerate(itertools.chain.from_iterable(self._groups)):
            numbers.setdefault(parameter, number)
        groups = zip(kept["groups"], self._groups, strict=True)
        return {
            "state": {numbers.get(key, key): value for key, value in kept["by_parameter"].items()},
            "param_groups": [{**group, "params": [numbers[p] for p in own]} for group, own in groups],
        }

    @property
    def _is_stock(self) -> bool:
        """Whether it is saved and loaded by torch's own code. `commit` then takes the place of `load_state_dict`.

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
        if compare_classes(self.subject, notes, differences):
            differences += _compare_groups(notes["parameters"], self.notes()["parameters"])
        if differences:
            return {}
        owners = {  # none if the optimizer saves itself in a form of its own
            number: (parameter, group)
            for parameters, group in zip(self._groups, theirs.get("param_groups", ()), strict=False)
            for parameter, number in zip(parameters, group["params"], strict=True)
        }
        existing, in_place = tensors_in(own), self._is_stock
        targets: dict[object, Overwrite | Create] = {}  # by slot, so that what is tied there is tied here
        taken: set[object] = set()

        def target(path: tree.Path, slot: Any) -> Overwrite | Create:
            old = like = existing.get(path)
            device = CPU if old is None else old.device
            if len(path) > 2 and path[0] == "state" and path[1] in owners:
                like, group = owners[path[1]]
                device = CPU if self._stays_on_host(path[-1], group) else like.device
            if in_place and old is not None and slot.kind == "tensor" and old.device == device:
                shard = local(old)
                if signature(shard) == slot.signature and memory_key(shard) not in taken:
                    taken.add(memory_key(shard))
                    return Overwrite(slot, old)
            return Create(slot, device, like, old)

        def replace(path: tree.Path, leaf: Any) -> Any:
            if is_tensor_slot(leaf) and leaf not in targets:
                targets[leaf] = target(path, leaf)
            return targets[leaf] if is_tensor_slot(leaf) else leaf

        return tree.map_leaves(theirs, replace)

    def _stays_on_host(self, key: object, group: dict[str, Any]) -> bool:
        on_device = group.get("fused") or group.get("capturable") or isinstance(self.subject, ASGD)
        return key in _HOST_SCALARS and not on_device

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        if not self._is_stock:
            super().load(state, undo)

    def commit(self, state: Any) -> None:
        if not self._is_stock:
            return
        state = tree.map_leaves(state, lambda _, leaf: leaf)  # the optimizer gets containers of its own
        parameters: dict[int, Tensor] = {}
        for group, theirs in zip(self.subject.param_groups, state["param_groups"], strict=True):
            parameters.update(zip(theirs.pop("params"), group["params"], strict=True))
            theirs.pop("param_names", None)  # they may have a wrapper's prefix
            group.update(theirs)
        # Torch's own optimizers set this only when they are built, and GradScaler goes by it.
        if "fused" in self.subject.defaults and type(self.subject).step.__module__.startswith("torch.optim."):
            vars(self.subject)["_step_supports_amp_scaling"] = any(g["fused"] for g in self.subject.param_groups)
        self.subject.state.clear()
        self.subject.state.update({parameters.get(key, key): value for key, value in state["state"].items()})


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
