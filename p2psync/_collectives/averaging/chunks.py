"""A round's tensors, cut into the chunks that travel, and the arithmetic on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from blake3 import blake3

from p2psync._codec import Element
from p2psync._collectives.reduction import CHUNK_BYTES, SERIAL
from p2psync._errors import ProtocolError
from p2psync._packing import pack

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TensorPart(NamedTuple):
    values: torch.Tensor
    """A flat view of one of the tensors."""
    note: Any = None
    """For the `Coding`."""


class Chunk:
    """Consecutive parts of one dtype. A flat tensor of `numel` values stands for all of them."""

    def __init__(self, parts: Sequence[TensorPart]) -> None:
        self.parts = parts
        self.dtype = parts[0].values.dtype
        self.numel = sum(part.values.numel() for part in parts)
        self.nbytes = self.numel * self.dtype.itemsize

    def values(self) -> torch.Tensor:
        """Flat, and in the tensor's own memory if it lies there in one piece."""
        first = self.parts[0].values
        pairs = itertools.pairwise(part.values for part in self.parts)
        if first.is_contiguous() and all(itertools.starmap(_follows, pairs)):
            return first.as_strided((self.numel,), (1,))
        flat = torch.empty(self.numel, dtype=self.dtype)
        own, pieces = self._pieces(flat)
        torch._foreach_copy_(pieces, own)
        return flat

    def move_towards(self, mean: torch.Tensor, alpha: float) -> None:
        _blend(*self._pieces(converted(mean, self.dtype)), alpha)

    def _pieces(self, flat: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        own = [piece for part in self.parts for piece in part.values.split(SERIAL)]
        return own, list(flat.split([piece.numel() for piece in own]))


def _follows(one: torch.Tensor, other: torch.Tensor) -> bool:
    same_storage = one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return same_storage and other.is_contiguous() and one.data_ptr() + one.nbytes == other.data_ptr()


def _blend(targets: list[torch.Tensor], values: list[torch.Tensor], share: float) -> None:
    """One call, and so one wait for the GIL. A whole share is a copy, so that members end with the same bits."""
    if share == 1:
        torch._foreach_copy_(targets, values)
    else:
        torch._foreach_lerp_(targets, values, share)


def blend(target: torch.Tensor, values: torch.Tensor, share: float) -> None:
    """Move a flat tensor by this share of the way to other values."""
    values = values if share == 1 else converted(values, target.dtype)
    _blend(list(target.split(SERIAL)), list(values.split(SERIAL)), share)


def converted(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if values.dtype == dtype:
        return values
    blend(result := torch.empty(values.shape, dtype=dtype), values, 1)
    return result


def cut(parts: Iterable[TensorPart]) -> list[Chunk]:
    """As many parts to a chunk as fit, and at least one."""
    groups: list[list[TensorPart]] = []
    size = 0
    for part in parts:
        if part.values.numel():
            size += part.values.nbytes
            if not groups or size > CHUNK_BYTES or part.values.dtype != groups[-1][0].values.dtype:
                groups.append([])
                size = part.values.nbytes
            groups[-1].append(part)
    return [Chunk(group) for group in groups]


Answer = Callable[[torch.Tensor], bytes | memoryview]
"""Makes the answer to one share, from the chunk's mean."""


class Coding(Protocol):
    """How chunks look on the wire. It raises `ProtocolError` for data that it cannot read."""

    def limit(self, chunk: Chunk) -> int:
        """The most bytes that a share or an answer may have."""

    def element(self, chunk: Chunk) -> Element | None:
        """For the lossless codec, if that can gain anything."""

    def share(self, chunk: Chunk, weight: float) -> bytes | memoryview: ...

    def read(self, chunk: Chunk, data: memoryview, weight: float) -> tuple[torch.Tensor, Answer]:
        """A share's values, which may lie in `data`. They need not be right if they have no weight."""

    def apply(self, chunk: Chunk, answer: memoryview, alpha: float) -> None: ...


def _raw(values: torch.Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data


class Exact:
    """Raw values in the tensors' own dtype: a member's on the way out, and the mean on the way back."""

    def limit(self, chunk: Chunk) -> int:
        return chunk.nbytes

    def element(self, chunk: Chunk) -> Element | None:
        return Element.of(chunk.dtype)

    def share(self, chunk: Chunk, weight: float) -> bytes | memoryview:
        return _raw(chunk.values()) if weight else b""

    def read(self, chunk: Chunk, data: memoryview, weight: float) -> tuple[torch.Tensor, Answer]:
        values = self._values(chunk, data) if weight else torch.empty(0)
        return values, lambda mean: _raw(converted(mean, chunk.dtype))

    def apply(self, chunk: Chunk, answer: memoryview, alpha: float) -> None:
        chunk.move_towards(self._values(chunk, answer), alpha)

    def _values(self, chunk: Chunk, data: memoryview) -> torch.Tensor:
        if len(data) != chunk.nbytes:
            raise ProtocolError(f"the peer sent {len(data):,} bytes for a chunk of {chunk.nbytes:,}.")
        return torch.frombuffer(data, dtype=chunk.dtype)


@dataclass
class Round:
    """One all-reduce, as one member sees it."""

    id: bytes
    me: bytes
    spans: dict[bytes, list[Chunk]]
    """For every member, the chunks that it reduces."""
    weight: float
    alpha: float
    """The share of the way to the mean that the tensors move."""
    coding: Coding
    sender_timeout: float | None
    reducer_timeout: float | None

    def __post_init__(self) -> None:
        sizes = [[[part.values.nbytes for part in chunk.parts] for chunk in span] for span in self.spans.values()]
        self.layout: bytes = blake3(pack(sizes)).digest(8)
