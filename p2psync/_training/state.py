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
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from p2psync._delivery import header, shards, tensors
from p2psync._errors import StateMismatchError
from p2psync._format import manifest, tree
from p2psync._staging import Streams
from p2psync._training.adapters import deepspeed
from p2psync._training.adapters.partitions import Fsdp1Model, is_fsdp1
from p2psync._training.adapters.wrappers import unwrapped
from p2psync._training.fingerprint import Fingerprinter
from p2psync._training.module_part import ModelPart, ModulePart
from p2psync._training.optimizer_part import LooseParameters, NamesOf, OptimizerPart
from p2psync._training.part import Part, is_stateful, tensors_in
from p2psync._training.small_parts import ScalerPart, SchedulerPart

LOOSE = ("parameters",)

Parts = Mapping[tree.Path, Part]


def subjects_by_path(named: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[tree.Path, Any]:
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must map names to objects, as in extra={'ema': ema}")
    subjects: dict[tree.Path, Any] = {(key,): subject for key, subject in named.items() if subject is not None}
    return subjects | {("extra", key): subject for key, subject in extra.items()}


def parts_for(subjects: Mapping[tree.Path, Any], *, trainable_only: bool) -> Parts:
    parts: dict[tree.Path, Part] = {}

    def parameter_names() -> dict[int, str]:
        return {
            key: tree.dotted((*path, name))
            for path, part in reversed(parts.items())
            if isinstance(part, ModelPart)
            for key, name in part.parameter_names().items()
        }

    def held_by_modules() -> set[int]:
        return set().union(*(part.parameter_names() for part in parts.values() if isinstance(part, ModelPart)))

    if deepspeed.is_engine(subjects["model",]):
        subjects = deepspeed.subjects_of(subjects, parameter_names, trainable_only=trainable_only)
    for path, subject in subjects.items():
        parts[path] = _part_for(path, subject, parameter_names, trainable_only=trainable_only and path == ("model",))
    if any(isinstance(part, Fsdp1Model) for part in parts.values()):
        for part in parts.values():
            part.is_partitioned |= isinstance(part, OptimizerPart)
    optimizers = {tree.dotted(path): part for path, part in parts.items() if isinstance(part, OptimizerPart)}
    parts[LOOSE] = LooseParameters(optimizers, held_by_modules)
    return parts


def _part_for(path: tree.Path, subject: Any, names_of: NamesOf, *, trainable_only: bool) -> Part:
    if isinstance(subject, Part):
        return subject
    name, inner = tree.dotted(path), unwrapped(subject)
    _check_stateful(path, subject)
    if deepspeed.is_zero_optimizer(inner):
        raise TypeError(f"{name} is DeepSpeed's, and has only part of its state. {deepspeed.PASS_THE_ENGINE}")
    if isinstance(subject, Module):
        if deepspeed.is_engine(subject):
            raise TypeError(f"{name} is a DeepSpeed engine. Give each engine a TrainingSync of its own, with name=")
        if deepspeed.has_placeholders(subject):
            raise TypeError(
                f"under ZeRO-3 the parameters of {name} are empty placeholders. {deepspeed.PASS_THE_ENGINE}"
            )
        return (Fsdp1Model if is_fsdp1(subject) else ModulePart)(subject, trainable_only=trainable_only)
    if isinstance(inner, Optimizer):
        return OptimizerPart(subject, names_of)
    if isinstance(inner, LRScheduler):
        return SchedulerPart(subject)
    return ScalerPart(subject) if isinstance(subject, torch.amp.GradScaler) else Part(subject)


def _check_stateful(path: tree.Path, subject: object) -> None:
    if not is_stateful(subject):
        raise TypeError(
            f"{tree.dotted(path)} needs state_dict() and load_state_dict(), which a {type(subject).__name__} "
            "lacks. Give further optimizers and schedulers names of their own in extra="
        )


def check_ahead(subjects: Mapping[tree.Path, Any], *, trainable_only: bool) -> None:
    """Raise what a run of these objects will, as far as that shows before a framework has set them up."""
    for path, subject in subjects.items():
        _check_stateful(path, subject)
        if isinstance(subject, Module) and is_fsdp1(subject):  # reading it would set it up
            continue
        try:
            part = _part_for(path, subject, dict, trainable_only=trainable_only and path == ("model",))
            state = tree.map_leaves(part.finished(part.keep().state()), _as_far_as_made)
        except Exception:  # it may have no state yet. If that lasts, the run will raise it
            continue
        manifest.draft(tree.nested({path: state}))


def _as_far_as_made(_: tree.Path, leaf: Any) -> Any:
    return None if isinstance(leaf, torch.Tensor) and (is_lazy(leaf) or leaf.is_meta) else tensors.plain(leaf)


def check_loadable(parts: Parts) -> None:
    """DeepSpeed may have taken a module over since it was given."""
    for path, part in parts.items():
        if not isinstance(part, ModulePart) or (path == ("model",) and ("deepspeed",) in parts):
            continue
        if deepspeed.has_placeholders(part.subject) or deepspeed.has_master_weights(part.subject):
            raise StateMismatchError(
                f"DeepSpeed keeps the master weights of {tree.dotted(path)} apart from it, and its next step would "
                f"undo the load. {deepspeed.PASS_THE_ENGINE}."
            )


def _notes(part: Part, state: Any) -> dict[str, Any]:
    strides = part.strides_in(state)
    return part.notes() | ({"strides": strides} if strides else {})


class Capture:
    """The state as one block ended. The training thread makes it, and a server thread publishes it."""

    def __init__(
        self, parts: Parts, step: int, fingerprinter: Fingerprinter | None = None, rewritten: Set[int] = frozenset()
    ) -> None:
        self.step = step
        self._parts = parts
        if isinstance(model := parts["model",], ModelPart) and model.has_base:
            model.count_as_trained({id(parameter) for part in parts.values() for parameter in part.stepped()})
        self._kept = {path: part.keep() for path, part in parts.items()}
        self._fingerprint = (fingerprinter or Fingerprinter()).take(self._watched(), rewritten)
        self.streams = Streams.capture()
        self.is_guarded = False
        """The training thread has been waiting ever since, so nothing can have changed."""

    def _watched(self) -> list[torch.Tensor]:
        watched: list[torch.Tensor] = []
        for kept in self._kept.values():
            watched += kept.watched()
        return watched

    def rewritten_buffers(self) -> set[int]:
        has_any = any(part.has_large_buffers for part in self._parts.values())
        return self._fingerprint.rewritten_buffers(self._watched()) if has_any else set()

    def _state(self) -> Any:
        with self._on_training_streams():
            return tree.nested({path: self._parts[path].finished(kept.state()) for path, kept in self._kept.items()})

    def published(self) -> object:
        state = self._state()
        if not state[LOOSE[0]]:
            del state[LOOSE[0]]
        layouts = {tree.dotted(path): shards.layout_of(tensor) for path, tensor in tensors_in(state).items()}
        fields: dict[str, Any] = {
            "format": header.FORMAT,
            "parts": {
                tree.dotted(path): _notes(part, tree.subtree(state, path))
                for path, part in self._parts.items()
                if path != LOOSE
            },
            "shards": {name: layout._asdict() for name, layout in layouts.items() if layout},
        }
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            partitioned = [tree.dotted(path) for path, part in self._parts.items() if part.is_partitioned]
            fields |= {"rank": (dist.get_rank(), dist.get_world_size()), "partitioned": partitioned}
        state = {**tree.map_leaves(state, lambda _, leaf: tensors.plain(leaf)), "step": self.step, header.KEY: fields}
        return manifest.Divisible(state) if fields["shards"] else state

    def changed(self, read: Callable[[torch.Tensor], torch.Tensor] | None = None) -> str | None:
        """The name of a tensor that is not as the block left it: now, or in the copy that `read` gives."""
        watched = self._watched()
        with self._on_training_streams():
            if (index := self._fingerprint.first_change(watched, read)) is None:
                return None
        paths = (path for path, leaf in tree.leaves(self._state()) if watched and leaf is watched[index])
        return tree.show(next(paths, ()))

    @contextlib.contextmanager
    def _on_training_streams(self) -> Iterator[None]:
        devices = self._fingerprint.devices | {copy.device for kept in self._kept.values() for copy in kept.copies}
        with contextlib.ExitStack() as stack:
            for device in devices:
                stack.enter_context(self.streams.activate(device))
            yield
