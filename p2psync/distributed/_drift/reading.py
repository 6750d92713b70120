"""Reading a few values of many tensors, without making the training thread wait for a GPU."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from p2psync.distributed._drift.sample import WIDTH, Array

# Its multiples fall on different places of any tensor, and on different columns.
_PRIME = 2_654_435_761
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

Picked = Tensor | float | None


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def pick(tensor: Tensor | None) -> Tensor | None:
    """A copy of `WIDTH` of its values, on its device. None, unless it is a plain dense tensor of floats."""
    if tensor is None or type(plain := local(tensor).detach()) is not Tensor:
        return None
    if plain.dtype in _DTYPES and plain.layout is torch.strided and (plain.is_cpu or plain.is_cuda) and plain.numel():
        stream = torch.cuda.current_stream(plain.device).cuda_stream if plain.is_cuda else 0
        return plain.take(_places(plain.numel(), plain.device, stream))
    return None


def pick_number(value: object) -> Picked:
    """A setting or a counter, which a capturable optimizer keeps on the GPU."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(local(value).detach()) if value.is_cpu else pick(value)
    return float(value) if isinstance(value, int | float) else None


@functools.lru_cache(maxsize=1024)
def _places(size: int, device: torch.device, stream: int) -> Tensor:
    """Each stream has its own, as it could read another's before they are written."""
    return torch.arange(1, WIDTH + 1, device=device) * _PRIME % size


class Reading:
    """Make it on the thread and the stream that picked the values."""

    def __init__(self, picked: Sequence[Picked]) -> None:
        self._rows = np.full((len(picked), WIDTH), np.nan, "<f4")
        self._copies: list[tuple[list[int], Tensor, torch.device, torch.cuda.Event | None]] = []
        alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for row, values in enumerate(picked):
            if isinstance(values, Tensor):
                alike[values.device, values.dtype][row] = values
            elif values is not None:
                self._rows[row] = values
        for (device, _), tensors in alike.items():
            copy = torch.stack(list(tensors.values())).to("cpu", non_blocking=True)
            event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
            self._copies.append((list(tensors), copy, device, event))

    def rows(self) -> Array:
        """A row for each of the picked, with NaN for None. It waits for the GPU, and only one thread may call it."""
        while self._copies:
            rows, copy, device, event = self._copies.pop()
            if event is not None:
                torch.cuda.set_device(device)  # or this thread could make a context on GPU 0
                event.synchronize()
            self._rows[rows] = copy.float().numpy()
        return self._rows
