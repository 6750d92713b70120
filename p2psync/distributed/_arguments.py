"""The arguments of torch's collectives, in their many forms, checked and turned into a call's segments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from p2psync._collectives.job.messages import Call
from p2psync._format.torch_dtypes import DTYPE_NAMES

Tensors = Tensor | Sequence[Tensor]


def listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def only(tensors: Tensors) -> Tensor:
    (tensor,) = listed(tensors)
    return tensor


def flattened(tensors: Sequence[Tensor] | Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """C++ wraps a list of tensors in another list, and the short forms do not."""
    return [tensor for item in tensors for tensor in listed(item)]


def dense(tensor: Tensor) -> Tensor:
    """Writing to it is no more visible to autograd than with gloo."""
    if hasattr(type(tensor), "trigger_wait"):  # the pending result of a functional collective
        tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or is_wrapper:
        kind = (
            type(tensor).__name__ if is_wrapper else f"tensor of {tensor.layout} and {tensor.dtype} on {tensor.device}"
        )
        raise ValueError(
            f"p2psync's collectives take plain dense tensors, not a {kind}. Convert it, as with to_dense()"
        )
    return tensor.data


def _text(tensor: Tensor, *, counted: bool) -> str:
    """A single value has one shape here, since scripts mix up `[]` and `[1]`."""
    return f"{DTYPE_NAMES[tensor.dtype]}{[tensor.numel()] if counted or tensor.numel() == 1 else list(tensor.shape)}"


def check_holds(whole: Tensor, like: Tensor, count: int) -> None:
    if whole.dtype != like.dtype or whole.numel() != count * like.numel():
        raise ValueError(
            f"the larger tensor must hold {count} of the smaller, one for each rank. "
            f"They are {whole.dtype} {list(whole.shape)} and {like.dtype} {list(like.shape)}"
        )


def pieces(whole: Tensor, like: Tensor, count: int) -> list[Tensor]:
    check_holds(whole, like, count)
    if not whole.is_contiguous():
        raise ValueError(f"the larger tensor must be contiguous, and it has the strides {whole.stride()}")
    return list(dense(whole).view(count, *like.shape).unbind())


def sources(
    inputs: list[Tensor], whole: Tensor | None, factor: Tensor | float | None
) -> tuple[list[Tensor], Callable[[], list[Tensor]] | None]:
    """The tensors that a call reads, and how its inputs are made of them, if they are not those tensors.

    That has to wait until the call's turn, since an earlier call may have yet to write them.
    """
    if whole is None and factor is None:
        return inputs, None
    reads = list(inputs) if whole is None else [whole]
    if isinstance(factor, Tensor):
        reads.append(factor := dense(factor).view(()))

    def make() -> list[Tensor]:
        made = inputs if whole is None else pieces(whole.contiguous(), inputs[0], len(inputs))
        scale = factor.to(made[0].device) if isinstance(factor, Tensor) else factor
        return made if scale is None else [(tensor * scale).to(tensor.dtype) for tensor in made]

    return reads, make


def rows_of(whole: Tensor, sizes: Sequence[int], count: int) -> list[Tensor]:
    rows = whole.shape[0] if whole.dim() else 0
    if len(sizes := list(sizes) or [rows // count] * count) != count or sum(sizes) != rows or not whole.dim():
        raise ValueError(f"a tensor of shape {list(whole.shape)} cannot be split among {count} ranks as {sizes}")
    return list(dense(whole).split(sizes))


def operation(given: Any) -> tuple[str, Any]:
    """The name of the reduce operation that options or a `ReduceOp` stand for, and any factor that it has."""
    op = getattr(given, "reduceOp", given)
    if op is None or isinstance(op, int):
        return "SUM", None
    name: str = getattr(op, "op", op).name
    return name, op.__getstate__()[1] if name == "PREMUL_SUM" else None


def filled_in(call: Call, inputs: list[Tensor], outputs: list[Tensor], dtype: torch.dtype) -> Call:
    counted = call.kind in ("send", "recv", "all_to_all")  # these only hand values over, in whatever shape
    sides = inputs, outputs
    texts = [tuple(_text(tensor, counted=counted) for tensor in side) for side in sides]
    # A list that holds the one tensor once for each rank may do so in another shape, such as flat.
    for one, many in ((0, 1), (1, 0)):
        if len(sides[one]) == 1 and len({(t.dtype, t.numel()) for t in (*inputs, *outputs)}) == 1:
            texts[many] = texts[one] * len(sides[many])
    return dataclasses.replace(
        call,
        inputs=texts[0],
        outputs=texts[1],
        input_sizes=tuple(tensor.nbytes for tensor in inputs),
        output_sizes=tuple(tensor.nbytes for tensor in outputs),
        dtype=DTYPE_NAMES[dtype],
    )
