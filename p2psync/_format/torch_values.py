"""Torch's values: how each is taken apart into blobs and rebuilt. Importing this adds them to the tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from p2psync._format.dtypes import QUANTIZED, Unsupported
from p2psync._format.slots import (
    DECODERS,
    ENCODERS,
    PARAMETER,
    REQUIRES_GRAD,
    BlobSpec,
    BlobTable,
    ReadBlob,
    Slot,
    checked_shape,
    spec_of,
)
from p2psync._format.torch_dtypes import DTYPE_NAMES, DTYPES, OURS, as_torch
from p2psync._format.values import ATOM_DECODERS, ATOM_ENCODERS

_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_LAYOUTS = {str(layout).removeprefix("torch."): layout for layout in _PARTS}


def view(spec: BlobSpec, data: memoryview) -> torch.Tensor:
    """A blob as a tensor. It has a storage of its own, so saving it saves no more than it."""
    dtype, shape = as_torch(spec.dtype), spec.shape
    if not spec.nbytes:
        return torch.empty(shape, dtype=dtype)
    flat = torch.frombuffer(data, dtype=dtype)
    # Not `view`: that would leave it tied to `flat` in autograd's eyes.
    return flat if len(shape) == 1 else flat.resize_(shape)


def build(slot: Slot, read: ReadBlob, copy: bool) -> torch.Tensor:
    parts = [view(*read(blob)) for blob in slot.blobs]
    return dress(slot, slot.assemble(*([part.clone() for part in parts] if copy else parts)))


def dress(slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    """Make it a `Parameter`, or have it require a gradient, as the original did."""
    if slot.flags & PARAMETER:
        return Parameter(tensor, requires_grad=bool(slot.flags & REQUIRES_GRAD))
    return tensor.requires_grad_() if slot.flags & REQUIRES_GRAD else tensor


def signature(value: torch.Tensor | np.ndarray[Any, Any]) -> tuple[str, object, tuple[int, ...]]:
    """What `Slot.signature` would be for this value."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape
    kind = "tensor" if value.layout == torch.strided else str(value.layout).removeprefix("torch.")
    return "quantized" if value.is_quantized else kind, OURS[value.dtype], tuple(value.shape)


def parts_of_sparse(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its indices and values, in its own memory. A layout that cannot travel has none."""
    return [getattr(tensor.detach(), part)() for part in _PARTS.get(tensor.layout, ())]


def _flags(tensor: torch.Tensor) -> int:
    return PARAMETER * (type(tensor) is Parameter) | REQUIRES_GRAD * tensor.requires_grad


def _add(part: torch.Tensor, blobs: BlobTable) -> int:
    return blobs.add_tensor(part, OURS[part.dtype], _flags(part))


def _encode_tensor(tensor: torch.Tensor, blobs: BlobTable) -> object:
    flags = _flags(tensor)
    if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized):
        return ("tensor", blobs.add_tensor(tensor, OURS[tensor.dtype], flags), flags)
    if tensor.is_meta:
        raise Unsupported("it is on the meta device and has no data. Load or initialise it first.")
    if tensor.is_nested or (tensor.layout != torch.strided and tensor.layout not in _PARTS):
        raise Unsupported("nested and mkldnn tensors cannot travel. Convert it to dense tensors.")
    if tensor.is_quantized:
        return _encode_quantized(tensor, blobs)
    parts = tuple(_add(part, blobs) for part in parts_of_sparse(tensor))
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return ("sparse", signature(tensor)[0], tuple(tensor.shape), parts, coalesced, flags)


def _encode_quantized(tensor: torch.Tensor, blobs: BlobTable) -> object:
    head = ("quantized", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), _add(tensor.int_repr(), blobs))
    if tensor.qscheme() == torch.per_tensor_affine:
        return (*head, None, tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return (*head, tensor.q_per_channel_axis(), _add(scales, blobs), _add(zero_points, blobs))


def _decode_sparse(
    blobs: Sequence[BlobSpec], kind: str, shape: Any, parts: tuple[int, ...], coalesced: bool, flags: int
) -> Slot:
    layout = _LAYOUTS[kind]
    *_, values = (spec_of(blobs, part) for part, _ in zip(parts, _PARTS[layout], strict=True))

    def assemble(*tensors: Any) -> torch.Tensor:
        # Unchecked, an index out of range would make later operations write outside the tensor.
        if layout == torch.sparse_coo:
            indices, data = tensors
            return torch.sparse_coo_tensor(indices, data, shape, check_invariants=True, is_coalesced=coalesced)
        compressed, plain, data = tensors
        return torch.sparse_compressed_tensor(compressed, plain, data, shape, layout=layout, check_invariants=True)

    return Slot(kind, values.dtype, checked_shape(shape), parts, assemble, int(flags))


def _decode_quantized(
    blobs: Sequence[BlobSpec], name: str, shape: Any, blob: int, axis: int | None, scale: Any, zero_point: Any
) -> Slot:
    dtype = DTYPES[name]
    if spec_of(blobs, blob).nbytes != -(-math.prod(checked_shape(shape)) * dtype.itemsize // QUANTIZED[name]):
        raise ValueError("a quantized tensor of the wrong size")
    if axis is not None and not spec_of(blobs, scale).shape == spec_of(blobs, zero_point).shape == (shape[axis],):
        raise ValueError("a quantized tensor with the wrong number of scales")

    def assemble(data: torch.Tensor, *channels: torch.Tensor) -> torch.Tensor:
        if axis is None:
            tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype)
        else:
            tensor = torch._empty_per_channel_affine_quantized(
                shape, scales=channels[0].clone(), zero_points=channels[1].clone(), axis=axis, dtype=dtype
            )
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        raw[: data.nbytes] = data.reshape(-1).view(torch.uint8)
        return tensor

    return Slot("quantized", OURS[dtype], shape, (blob,) if axis is None else (blob, scale, zero_point), assemble)


DECODERS.update(sparse=_decode_sparse, quantized=_decode_quantized)
ATOM_DECODERS.update(
    dtype=DTYPES.__getitem__, device=lambda text: torch.device(str(text)), size=lambda *dims: torch.Size(dims)
)
ENCODERS[torch.Tensor] = ENCODERS[Parameter] = _encode_tensor
ATOM_ENCODERS[torch.dtype] = "dtype", lambda value: (DTYPE_NAMES[value],)
ATOM_ENCODERS[torch.device] = "device", lambda value: (str(value),)
ATOM_ENCODERS[torch.Size] = "size", tuple
