"""A member's own weights as one long vector, read and written a piece at a time on their devices."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from p2psync._training.averaging.method_messages import BLOCK, Change, Positions

# A piece's scratch takes up to 12 bytes for each weight in it, and the smallest run (bf16, plain SGD) holds 4 for each
# weight of the model. So 128 pieces take under 3% more memory.
PIECES = 128
# Below this, launching the kernels costs more than running them.
SMALLEST_PIECE = 1 << 17
LARGEST_PIECE = 1 << 24


class Weights:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = [tensor for tensor in tensors if tensor.numel()]
        self._starts = [0, *itertools.accumulate(tensor.numel() for tensor in self.tensors)]
        self.total = self._starts[-1]
        self.piece = min(max(self.total // PIECES // BLOCK * BLOCK, SMALLEST_PIECE), LARGEST_PIECE)
        self._streams = {gpu: torch.cuda.Stream(gpu) for gpu in {each.device for each in self.tensors if each.is_cuda}}

    @contextlib.contextmanager
    def beside_training(self) -> Iterator[None]:
        """Work on GPUs in streams of our own, which wait for our writes but not for the steps queued since."""
        with contextlib.ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def minus(self, other: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Each piece's start, and these weights less `other` there, on the weights' device."""
        for start in range(0, self.total, self.piece):
            parts = list(self._parts(start, min(start + self.piece, self.total)))
            piece = other[start : start + self.piece].to(parts[0][0].device, copy=True).neg_()
            for tensor, inside, outside in parts:
                piece[outside.start - start : outside.stop - start].add_(tensor.reshape(-1)[inside].to(piece.device))
            yield start, piece

    def copy_to(self, out: torch.Tensor) -> None:
        for tensor, inside, outside in self._pieces():
            out[outside].copy_(tensor.reshape(-1)[inside])

    def assign(self, values: torch.Tensor) -> None:
        """The host does the rounding, so the bits do not depend on the device."""
        for tensor, (start, stop) in zip(self.tensors, itertools.pairwise(self._starts), strict=True):
            most = min(torch.finfo(tensor.dtype).max, torch.finfo(values.dtype).max)
            tensor.detach().copy_(values[start:stop].clamp(-most, most).to(tensor.dtype).view(tensor.shape))
        self.catch_up()

    def add(self, change: Change) -> None:
        if change.positions is None:
            self._add_everywhere(torch.from_numpy(change.values))
        else:
            self._add_sparse(change.positions, torch.from_numpy(change.values))
        self.catch_up()

    def catch_up(self) -> None:
        """Make later reads wait for what this thread has queued on the GPUs."""
        for gpu, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(gpu))

    def _add_everywhere(self, values: torch.Tensor) -> None:
        for tensor, inside, outside in self._pieces():
            if tensor.is_contiguous():
                tensor.view(-1)[inside].add_(values[outside].to(tensor.device))
            else:
                _add_at(tensor, torch.arange(inside.start, inside.stop), values[outside])

    def _add_sparse(self, positions: Positions, values: torch.Tensor) -> None:
        edges = np.searchsorted(positions, self._starts)
        within = torch.from_numpy(positions - np.repeat(self._starts[:-1], np.diff(edges)))
        cuts = edges.tolist()
        for first in range(0, len(values), self.piece // 2):
            last = min(first + self.piece // 2, len(values))
            device = self.tensors[bisect.bisect_right(cuts, first) - 1].device
            where, what = _upload(within[first:last], device), _upload(values[first:last], device)
            for index, begin, end in _overlaps(cuts, first, last):
                part = slice(begin - first, end - first)
                _add_at(self.tensors[index].detach(), where[part], what[part])

    def _pieces(self) -> Iterator[tuple[torch.Tensor, slice, slice]]:
        for start in range(0, self.total, self.piece):
            yield from self._parts(start, min(start + self.piece, self.total))

    def _parts(self, start: int, stop: int) -> Iterator[tuple[torch.Tensor, slice, slice]]:
        """The tensors in a range, each with its part of the range, counted within it and within the vector."""
        for index, begin, end in _overlaps(self._starts, start, stop):
            base = self._starts[index]
            yield self.tensors[index].detach(), slice(begin - base, end - base), slice(begin, end)


def _overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    for index in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        begin, end = max(start, edges[index]), min(stop, edges[index + 1])
        if begin < end:
            yield index, begin, end


def _upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned would make the training thread wait for its GPU."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def _add_at(tensor: torch.Tensor, where: torch.Tensor, what: torch.Tensor) -> None:
    where, what = where.to(tensor.device), what.to(tensor.device, tensor.dtype)
    if tensor.is_contiguous():
        tensor.view(-1).index_add_(0, where, what)
    else:
        tensor.index_put_(torch.unravel_index(where, tensor.shape), what, accumulate=True)
