"""A whole training state: its parts, and the tree that is published.

    {"model": ..., "optimizer": ..., "scheduler": ..., "scaler": ..., "rng": ..., "extra": {name: ...}, "step": 12,
     "parameters": {optimizer's dotted path: {number: tensor}},
     "training_sync": {"format": 1, "parts": {dotted path: notes}, "shards": {dotted path: layout},
                       "rank": (rank, ranks), "partitioned": [dotted path]}}

Each part is a `state_dict`, and absent if the run has no such object. `parameters` has what an optimizer steps
outside the modules, and is absent if there is none. `rank` and `partitioned` are absent in a run of one process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from p2psync._delivery import header, shards, tensors
from p2psync._format import tree
from p2psync._staging import Streams
from p2psync._training.module_part import ModulePart
from p2psync._training.optimizer_part import LooseParameters, OptimizerPart
from p2psync._training.part import Part, tensors_in
from p2psync._training.small_parts import ScalerPart, SchedulerPart

LOOSE = ("parameters",)

Parts = Mapping[tree.Path, Part]


def parts_for(subjects: Mapping[tree.Path, Any], *, trainable_only: bool) -> Parts:
    parts: dict[tree.Path, Part] = {}

    def parameter_names() -> dict[int, str]:
        return {
            key: tree.dotted((*path, name))
            for path, part in reversed(parts.items())
            if isinstance(part, ModulePart)
            for key, name in part.parameter_names().items()
        }

    def held_by_modules() -> set[int]:
        return set().union(*(part.parameter_names() for part in parts.values() if isinstance(part, ModulePart)))

    for path, subject in subjects.items():
        if not all(callable(getattr(subject, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"{tree.dotted(path)} needs state_dict() and load_state_dict(), which a {type(subject).__name__} "
                "lacks. Give further optimizers and schedulers names of their own in extra="
            )
        if isinstance(subject, Module):
            parts[path] = ModulePart(subject, trainable_only=trainable_only and path == ("model",))
        elif isinstance(subject, Optimizer):
            parts[path] = OptimizerPart(subject, parameter_names)
        elif isinstance(subject, LRScheduler):
            parts[path] = SchedulerPart(subject)
        elif isinstance(subject, torch.amp.GradScaler):
            parts[path] = ScalerPart(subject)
        else:
            parts[path] = Part(subject)
    optimizers = {tree.dotted(path): part for path, part in parts.items() if isinstance(part, OptimizerPart)}
    parts[LOOSE] = LooseParameters(optimizers, held_by_modules)
    return parts


class Capture:
    """The state as one block ended. The training thread makes it, and a server thread publishes it."""

    def __init__(self, parts: Parts, step: int) -> None:
        self.step = step
        self._parts = parts
        self._kept = {path: part.keep() for path, part in parts.items()}
        self.streams = Streams.capture()
        self.is_guarded = False
        """The training thread has been waiting ever since, so nothing can have changed."""

    def published(self) -> dict[str, Any]:
        with self._on_training_streams():
            state = tree.nested({path: self._parts[path].finished(kept.state()) for path, kept in self._kept.items()})
        if not state[LOOSE[0]]:
            del state[LOOSE[0]]
        layouts = {tree.dotted(path): shards.layout_of(tensor) for path, tensor in tensors_in(state).items()}
        fields: dict[str, Any] = {
            "format": header.FORMAT,
            "parts": {tree.dotted(path): part.notes() for path, part in self._parts.items() if path != LOOSE},
            "shards": {name: layout._asdict() for name, layout in layouts.items() if layout},
        }
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            partitioned = [tree.dotted(path) for path, part in self._parts.items() if part.is_partitioned]
            fields |= {"rank": (dist.get_rank(), dist.get_world_size()), "partitioned": partitioned}
        return {**tree.map_leaves(state, lambda _, leaf: tensors.plain(leaf)), "step": self.step, header.KEY: fields}

    def changed(self, *, thorough: bool) -> str | None:
        """The name of a tensor that is no longer as it was, if there is one."""
        with self._on_training_streams():
            for path, kept in self._kept.items():
                if (inner := kept.changed(thorough=thorough)) is not None:
                    return tree.show((*path, *inner))
        return None

    @contextlib.contextmanager
    def _on_training_streams(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device in {device for kept in self._kept.values() for device in kept.devices}:
                stack.enter_context(self.streams.activate(device))
            yield
