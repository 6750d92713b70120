"""A DeepSpeed engine as parts of a training state.

ZeRO hands its float32 master partitions to an ordinary optimizer. So they travel as that optimizer's parameters, its
statistics travel as any optimizer's do, and all is written in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from p2psync._format.tree import Path
from p2psync._text import printable
from p2psync._training.adapters.partitions import PartitionedModel
from p2psync._training.adapters.wrappers import derives_from, unwrapped
from p2psync._training.module_part import ModulePart
from p2psync._training.optimizer_part import NamesOf, OptimizerPart
from p2psync._training.part import Part

PASS_THE_ENGINE = "Give TrainingSync the engine that deepspeed.initialize returns, as model=engine"

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_UNREACHABLE = {
    "swap_optimizer": "offload_optimizer to NVMe",
    "params_in_nvme_and_cpu": "offload_param to NVMe",
    "backup_optimizer": "offload_optimizer with a ratio under 1",
    "zenflow": "ZenFlow",
}


def is_engine(subject: object) -> bool:
    return derives_from(subject, "DeepSpeedEngine")


def has_placeholders(module: Module) -> bool:
    """Whether ZeRO-3 has emptied its parameters."""
    return any(hasattr(parameter, "ds_tensor") for parameter in module.parameters())


def has_master_weights(module: Module) -> bool:
    """Whether DeepSpeed steps copies of its parameters, and overwrites these with them.

    ZeRO marks the parameters. Without ZeRO there are copies in 16 bits, and only the engine's hook tells of it.
    """
    hooks = (hook for child in module.modules() for hook in child._forward_pre_hooks.values())
    in_engine = any(getattr(hook, "__module__", None) == "deepspeed.runtime.engine" for hook in hooks)
    trained = (parameter for parameter in module.parameters() if parameter.requires_grad)
    return any(hasattr(parameter, "_hp_mapping") or (in_engine and parameter.itemsize == 2) for parameter in trained)


def is_zero_optimizer(subject: object) -> bool:
    """Whether it is one of those that DeepSpeed puts around the optimizer that it is given."""
    is_deepspeeds = type(subject).__module__.startswith("deepspeed.")
    return is_deepspeeds and hasattr(subject, "optimizer") and hasattr(subject, "param_groups")


def subjects_of(subjects: Mapping[Path, Any], names_of: NamesOf, *, trainable_only: bool) -> dict[Path, Any]:
    """The engine, which is given as the model, taken apart. What it holds need not be given again, but may."""
    engine = subjects["model",]
    zero, scheduler = engine.optimizer, engine.lr_scheduler
    for attribute, feature in _UNREACHABLE.items():
        if getattr(zero, attribute, None):
            raise TypeError(f"DeepSpeed keeps part of its state out of reach under {feature}. Turn that off")
    stage3 = engine.zero_optimization_stage() == 3
    model = _Stage3Model(engine, trainable_only) if stage3 else ModulePart(engine.module, trainable_only=trainable_only)
    model.is_partitioned |= engine.pipeline_parallelism or engine.has_moe_layers or engine.mp_world_size > 1
    own: dict[Path, Any] = {("model",): model, ("deepspeed",): _EnginePart(engine)}
    if zero is not None:
        own["optimizer",] = _ZeroOptimizer(engine, names_of)
    if scheduler is not None:
        own["scheduler",] = scheduler
    scaler = getattr(engine, "torch_autocast_z0_gradscaler", None) or getattr(zero, "torch_autocast_gradscaler", None)
    if scaler is not None:
        own["scaler",] = scaler
    held = (engine, zero, engine.basic_optimizer, scheduler, scaler)
    others = {path: subject for path, subject in subjects.items() if not any(unwrapped(subject) is it for it in held)}
    if clashes := [path[0] for path in others if path in own]:
        raise TypeError(f"the DeepSpeed engine has another {clashes[0]} than the one given. Leave {clashes[0]}= out")
    return own | others


class _Stage3Model(PartitionedModel):
    def __init__(self, engine: Any, trainable_only: bool) -> None:
        self._zero = engine.optimizer
        parameters = dict(engine.module.named_parameters())
        if any(hasattr(parameter.ds_tensor, "ds_quant_scale") for parameter in parameters.values()):
            raise TypeError("DeepSpeed keeps part of its state out of reach in quantized weights. Turn those off")
        super().__init__(
            engine.module,
            lambda: {name: parameter.ds_tensor for name, parameter in parameters.items()},
            {name: f"part of a tensor of shape {list(parameter.ds_shape)}" for name, parameter in parameters.items()},
            {name: [one] for name, one in parameters.items() if trainable_only and not one.requires_grad},
        )

    def settle(self) -> None:
        """Drop the gathered copies of the old weights, and gather again those that stay gathered."""
        self._zero.checkpoint_event_prologue()
        self._zero.checkpoint_event_epilogue()


class _ZeroOptimizer(OptimizerPart):
    def __init__(self, engine: Any, names_of: NamesOf) -> None:
        zero = engine.optimizer
        super().__init__(zero.optimizer if is_zero_optimizer(zero) else zero, names_of)
        self.is_partitioned = self.subject is not zero
        self._stage3 = zero if engine.zero_optimization_stage() == 3 else None
        if self._stage3 is not None and not self._is_stock:
            raise TypeError(f"under ZeRO-3, {type(self.subject).__name__} must not have saving code of its own")

    def current_groups(self) -> list[list[Tensor]]:
        """ZeRO-3 takes the master partitions out of the groups between steps."""
        if (zero := self._stage3) is None:
            return super().current_groups()
        masters = list(enumerate(zero.fp32_partitioned_groups_flat))
        groups = range(len(self.subject.param_groups))
        return [[master for at, master in masters if zero.sub_group_to_group_id[at] == group] for group in groups]


class _EnginePart(Part):
    """The engine's counters and loss scale, and the settings that decide what a partition holds."""

    is_partitioned = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        zero = engine.optimizer
        self._scaler = getattr(zero, "loss_scaler", None) or getattr(zero, "loss_scale_config", None)
        kinds = ("round_robin_bit16_groups", "fp16_groups", "bf16_groups")
        groups: Any = next((getattr(zero, kind) for kind in kinds if hasattr(zero, kind)), ())
        self._stepped: list[Tensor] = [parameter for group in groups for parameter in group]
        self._notes = {
            "ZeRO stage": int(engine.zero_optimization_stage()),
            "order of parameters": [[engine.param_names.get(parameter) for parameter in group] for group in groups],
        }
        self._boundary = (engine.global_steps, engine.micro_steps)

    def own(self) -> dict[str, Any]:
        scale = {name: getattr(self._scaler, name) for name in _LOSS_SCALE if hasattr(self._scaler, name)}
        return {name: getattr(self.subject, name) for name in _COUNTERS} | scale

    def stepped(self) -> list[Tensor]:
        """The optimizer itself holds only master copies of these."""
        return self._stepped

    def is_accumulating(self) -> bool:
        """Accelerate counts micro steps otherwise than a bare loop, so only a change in the counts tells."""
        now = (self.subject.global_steps, self.subject.micro_steps)
        if now[0] != self._boundary[0]:
            self._boundary = now
        return now != self._boundary

    def notes(self) -> dict[str, Any]:
        return self._notes

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        differences += [
            f"has the {name} {printable(notes.get(name))} at the peer, and {printable(ours)} here"
            for name, ours in self._notes.items()
            if notes.get(name) != ours
        ][:1]
        if not differences and theirs.keys() != own.keys():
            differences.append("scales the loss in another way at the peer")
        return {name: theirs.get(name) for name in own}

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        undo.callback(self._set, self.own())
        self._set(state)

    def _set(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self.subject if name in _COUNTERS else self._scaler, name, value)

    def settle(self) -> None:
        self._boundary = (self.subject.global_steps, self.subject.micro_steps)
        self.subject.zero_grad()
