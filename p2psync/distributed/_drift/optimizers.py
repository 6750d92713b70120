"""What torch's optimizers and the frameworks around them say about their settings and their sharding."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

# For the optimizers that pass their settings on as `**defaults`.
_USUAL_SETTINGS = {"lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "maximize"}
# These choose an implementation, or are each rank's own.
_NO_SETTING = re.compile(r"params|foreach|fused|capturable|differentiable|.*(rank|seed|device|offload).*")
_ZERO_MODULES = "deepspeed.runtime.zero.", "deepspeed.runtime.bf16_optimizer"


def setting_names(optimizer: Optimizer) -> list[str]:
    """The entries of its groups that a constructor takes. The others are state, and may differ by shard."""
    given = set(_USUAL_SETTINGS)
    for kind in type(optimizer).__mro__:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            given.update(inspect.signature(constructor).parameters)
    present = {name for group in optimizer.param_groups for name in group}
    return sorted(name for name in given & present if not _NO_SETTING.fullmatch(name))


def flattened(names: Sequence[str], values: Sequence[object]) -> Iterator[tuple[str, object]]:
    for name, value in zip(names, values, strict=True):
        if isinstance(value, tuple | list):
            yield from ((f"{name}[{index}]", each) for index, each in enumerate(value[:4]))
        else:
            yield name, value


def holder_of_state(optimizer: Optimizer) -> Optimizer:
    """ZeroRedundancyOptimizer has an inner one, for this rank's share of the parameters."""
    return inner if isinstance(inner := getattr(optimizer, "optim", None), Optimizer) else optimizer


def counter(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> object:
    """How many steps its state has had, those before a checkpoint included."""
    state = holder_of_state(optimizer).state.get(parameter)
    return state.get("step", group.get("step")) if isinstance(state, dict) else None  # Apex counts by group


class Sharding(NamedTuple):
    """Whom a parameter group's tensors are spread over."""

    spans: frozenset[frozenset[int]]
    is_flat: bool
    """FSDP1's parameters do not name their ranks, which are those that reduce and scatter the gradients."""

    @classmethod
    def of(cls, parameters: Sequence[Tensor], zero_ranks: frozenset[int] | None) -> Sharding:
        dtensors: list[Any] = [each for each in parameters if hasattr(each, "device_mesh")]
        kinds = {(id(each.device_mesh), each.placements): each for each in dtensors}
        spans = {
            frozenset(dist.get_process_group_ranks(each.device_mesh.get_group(dimension)))
            for each in kinds.values()
            for dimension, placement in enumerate(each.placements)
            if not placement.is_replicate()  # local SGD may leave the replicas to themselves
        }
        is_flat = any(hasattr(each, "_is_flat_param") or hasattr(each, "_fsdp_flattened") for each in parameters)
        return cls(frozenset(spans | ({zero_ranks} if zero_ranks else set())), is_flat)

    def covers(self, ranks: Sequence[int], *, scatters: bool) -> bool:
        return (self.is_flat and scatters) or any(span.issuperset(ranks) for span in self.spans)


def zero_ranks() -> frozenset[int] | None:
    """If it is DeepSpeed that steps a partition, the ranks that have the others. The tensors bear no mark of that."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_zero = frame.f_globals.get("__name__", "").startswith(_ZERO_MODULES)
        if is_zero and hasattr(owner := frame.f_locals.get("self"), "dp_process_group"):
            return frozenset(dist.get_process_group_ranks(vars(owner)["dp_process_group"] or dist.group.WORLD))
        frame = frame.f_back
    return None
