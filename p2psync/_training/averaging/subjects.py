"""What of a training state is averaged, and which states cannot be."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn import Parameter

from p2psync._delivery import shards
from p2psync._errors import StateMismatchError, SyncError
from p2psync._training.module_part import ModelPart, ModulePart
from p2psync._training.state import Parts

_UNSHARDED = "Each member needs the whole model: use one process or DDP, or leave average out"


class Subjects:
    def __init__(self, parts: Parts) -> None:
        model = parts["model",]
        if ("deepspeed",) in parts:
            raise TypeError(f"average cannot be used with DeepSpeed, which keeps the weights itself. {_UNSHARDED}")
        if not isinstance(model, ModulePart) or any(part.is_partitioned for part in parts.values()):
            raise TypeError(f"average cannot be used with a model that FSDP has sharded. {_UNSHARDED}")
        self.model: torch.nn.Module = model.subject
        self._modules = [part for part in parts.values() if isinstance(part, ModelPart)]
        stepped = itertools.chain.from_iterable(part.stepped() for part in parts.values())
        tensors = list({id(each): each for each in (*self.model.parameters(), *stepped)}.values())
        if any(map(shards.is_sharded, tensors)):
            raise TypeError(f"average cannot be used with DTensors, as of FSDP2 or tensor parallelism. {_UNSHARDED}")
        self.weights = [tensor for tensor in tensors if tensor.requires_grad and tensor.numel()]
        self._frozen = [tensor for tensor in tensors if not tensor.requires_grad]
        if not self.weights:
            raise ValueError("average needs a parameter that requires a gradient, and this model has none")
        for tensor in self.weights:
            is_plain = type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided and not tensor.is_meta
            if not (is_plain and tensor.is_floating_point()):
                raise TypeError(
                    f"average needs dense real parameters, and one is a {type(tensor).__name__} of {tensor.dtype} on "
                    f"{tensor.device}. Freeze it, or leave average out"
                )

    def buffers(self) -> list[Tensor]:
        """The model's persistent ones."""
        held = {id(buffer) for buffer in self.model.buffers()}
        return list({id(each): each for each in self._modules[0].own().values() if id(each) in held}.values())

    def check_unchanged(self) -> None:
        if any(tensor.requires_grad for tensor in self._frozen):
            raise SyncError(
                "a parameter has been unfrozen since averaging began, and the members would train it apart. Have it "
                "require a gradient when the TrainingSync is made, and freeze it after that."
            )

    def check_finite(self) -> None:
        if not all(bool(torch.stack(tensor.detach().aminmax()).isfinite().all()) for tensor in self.weights):
            raise StateMismatchError("the peer's weights are not finite. Join another member, or start the run again.")
