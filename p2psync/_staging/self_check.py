"""Compares the extension with torch's own copies on a device, before any real state depends on it."""

from __future__ import annotations

import random

import torch

from p2psync import _native
from p2psync._native import ALIGNMENT
from p2psync._staging.placements import Placement
from p2psync._staging.streams import Streams
from p2psync._staging.table import describe

# Large enough that the copy engine takes it rather than the kernel.
_LARGE_BYTES = 2 << 20
_SMALL_BYTES = 1 << 12


def round_trip_matches(handle: _native._Device, device: torch.device, *, strided: bool) -> bool:
    """Gather what torch put on the device, scatter it to a second tensor, and let torch read that back."""
    try:
        return _matches(handle, device, _LARGE_BYTES, strided)
    except torch.OutOfMemoryError:  # torch keeps small tensors apart, and nearly always has room among them
        return _matches(handle, device, _SMALL_BYTES, strided)


def _matches(handle: _native._Device, device: torch.device, first_bytes: int, strided: bool) -> bool:
    # Only whole tensors go through torch, since loading its kernels would cost device memory.
    noise = bytearray(random.Random(0).randbytes(first_bytes + 2 * _SMALL_BYTES))
    original = torch.frombuffer(noise, dtype=torch.uint8)
    blank = torch.zeros_like(original)
    source, target = original.to(device), blank.to(device)

    expected = b"".join(view.numpy().tobytes() for view, _ in _views(original, strided))
    packed = bytearray(len(noise))
    stream = Streams.capture().cuda_handle(device.index)
    for gather, tensor in [(True, source), (False, target)]:
        table, _ = describe(_views(tensor, strided))
        _native.copy(gather, memoryview(packed), 0, [], [(handle, stream, True, table)], 1)
    return packed == expected and torch.equal(target.cpu(), original)


def _views(flat: torch.Tensor, strided: bool) -> list[Placement]:
    first_bytes = len(flat) - 2 * _SMALL_BYTES
    first, small, last = flat.split([first_bytes, _SMALL_BYTES, _SMALL_BYTES])
    if strided:
        last = last.view(torch.int16).view(ALIGNMENT, -1).t()
    return [(first, 0), (small, first_bytes), (last, first_bytes + _SMALL_BYTES)]
