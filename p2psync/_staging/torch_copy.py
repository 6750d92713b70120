"""Staging with torch's own copies: slower than the extension, but right for any tensor on any device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from p2psync._native import ALIGNMENT

# Torch makes a contiguous temporary on the device for a strided copy.
BOX_BYTES = 16 << 20

# Torch cannot copy every dtype, and would normalise the bytes of a bool.
_RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@torch.inference_mode()
def gather(tensor: torch.Tensor, offset: int, window: memoryview) -> None:
    """Write what falls inside `window` of a tensor that starts at `offset`, which may be negative."""
    at, end = max(offset, 0), min(offset + tensor.nbytes, len(window))
    if at >= end:
        return
    for box in _boxes(_raw(tensor), (at - offset) // tensor.itemsize, (end - offset) // tensor.itemsize):
        packed = window[at : at + box.nbytes]
        host = packed if _torch_can_wrap(packed) else memoryview(bytearray(len(packed)))
        _apply_lazy_bits(tensor, _shaped_like(box, host).copy_(box))
        if host is not packed:
            packed[:] = host
        at += box.nbytes
    padding = -end % ALIGNMENT
    window[end : end + padding] = bytes(padding)


def reserve(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The memory that `scatter` needs on these tensors' device, if any. Torch would ask for it in mid-write."""
    strided = [tensor for tensor in tensors if not (tensor.is_cpu or tensor.is_contiguous())]
    size = min(BOX_BYTES, max((tensor.nbytes for tensor in strided), default=0))
    return torch.empty(size, dtype=torch.uint8, device=strided[0].device) if size else None


@torch.inference_mode()
def scatter(tensor: torch.Tensor, offset: int, buffer: memoryview, room: torch.Tensor | None) -> None:
    """Fill a tensor from the bytes at `offset`. `room` is from `reserve`."""
    lazy = tensor.is_conj() or tensor.is_neg()
    for box in _boxes(_raw(tensor), 0, tensor.numel()):
        packed = buffer[offset : offset + box.nbytes]
        host = packed if _torch_can_wrap(packed) and not lazy else memoryview(bytearray(packed))
        values = _apply_lazy_bits(tensor, _shaped_like(box, host))
        if room is None or box.is_contiguous():
            box.copy_(values)
        else:
            box.copy_(room[: box.nbytes].view(box.dtype).view(box.shape).copy_(values))
        offset += box.nbytes


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    """The stored bits, without lazy conjugation or negation, which strided CUDA copies get wrong."""
    raw = tensor.detach()
    raw = raw.conj() if raw.is_conj() else raw
    raw = torch._neg_view(raw) if raw.is_neg() else raw
    return raw.view(_RAW_DTYPES.get(raw.itemsize, raw.dtype))


def _apply_lazy_bits(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Turn the tensor's stored bits into its values, or back, in place."""
    if tensor.is_conj():
        host.view(tensor.dtype).conj_physical_()
    if tensor.is_neg():
        host.view(tensor.dtype).neg_()
    return host


def _boxes(tensor: torch.Tensor, first: int, last: int) -> Iterator[torch.Tensor]:
    """Views of at most BOX_BYTES that hold the elements [first, last), in row-major order."""
    if tensor.dim() == 0:
        yield tensor
        return
    while first < last:
        row_items = tensor.numel() // len(tensor)
        row, column = divmod(first, row_items)
        rows = min(last - first, BOX_BYTES // tensor.itemsize) // row_items
        if column == 0 and rows > 0:
            yield tensor[row : row + rows]
            first += rows * row_items
        else:
            count = min(last - first, row_items - column)
            yield from _boxes(tensor[row], column, column + count)
            first += count


def _torch_can_wrap(packed: memoryview) -> bool:
    address = np.frombuffer(packed, np.uint8).ctypes.data
    return not packed.readonly and address % torch.complex128.itemsize == 0


def _shaped_like(box: torch.Tensor, packed: memoryview) -> torch.Tensor:
    return torch.frombuffer(packed, dtype=box.dtype).view(box.shape)
