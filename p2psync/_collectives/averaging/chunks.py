"""A round's tensors, cut into the chunks that travel, and the arithmetic on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from blake3 import blake3

from p2psync import _native
from p2psync._channel import new_buffer
from p2psync._codec import Element
from p2psync._collectives.exchange import CHUNK_BYTES, Payload
from p2psync._errors import ProtocolError
from p2psync._format.torch_dtypes import DTYPE_NAMES
from p2psync._packing import pack

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorPart(NamedTuple):
    values: torch.Tensor
    """A flat view of one of the tensors."""
    note: Any = None
    """For the `Coding`."""


class Weighted(NamedTuple):
    values: Any
    weight: float


def raw(values: torch.Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data


def mean_of(dtype: torch.dtype, shares: Iterable[Weighted], out: memoryview) -> memoryview:
    """Of raw values, of which some have weight. If only one share has, the mean has its bits."""
    counted = [share for share in shares if share.weight]
    _native.fold("MEAN", DTYPE_NAMES[dtype], [s.values for s in counted], out, 1, [s.weight for s in counted])
    return out


class Chunk:
    """Consecutive parts of one dtype. It leaves torch out of its work, or every lane would start a team of threads."""

    def __init__(self, parts: Sequence[TensorPart]) -> None:
        self.parts = parts
        first = parts[0].values
        self.dtype, self.numel = first.dtype, sum(part.values.numel() for part in parts)
        self.nbytes = self.numel * self.dtype.itemsize
        pairs = itertools.pairwise(part.values for part in parts)
        is_flat = first.is_contiguous() and all(itertools.starmap(_follows, pairs))
        self._flat = raw(first.as_strided((self.numel,), (1,))) if is_flat else None

    def values(self) -> memoryview:
        """Raw, and in the tensor's own memory if they lie there in one piece."""
        if self._flat is not None:
            return self._flat
        for own, piece in self._pieces(flat := new_buffer(self.nbytes)):
            piece[:] = own
        return flat

    def move_towards(self, mean: memoryview, alpha: float) -> None:
        """With an `alpha` of 1 it is a copy, so that members end with the same bits."""
        if self._flat is not None or alpha != 1:
            own = self.values()
            mean = mean_of(self.dtype, [Weighted(own, 1 - alpha), Weighted(mean, alpha)], own)
        for own, piece in self._pieces(mean) if self._flat is None else ():
            own[:] = piece

    def _pieces(self, flat: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
        """Each part, and its place in the flat values."""
        for part in self.parts:
            own: Any = part.values.view(_INTEGERS[self.dtype.itemsize]).numpy().data
            yield own, flat[: own.nbytes].cast(own.format)
            flat = flat[own.nbytes :]


def _follows(one: torch.Tensor, other: torch.Tensor) -> bool:
    same_storage = one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return same_storage and other.is_contiguous() and one.data_ptr() + one.nbytes == other.data_ptr()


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


class Coding(Protocol):
    """How chunks look on the wire. It raises `ProtocolError` for data that it cannot read."""

    def limit(self, chunk: Chunk) -> int:
        """The most bytes that a share or an answer may have."""

    def element(self, chunk: Chunk) -> Element | None:
        """For the lossless codec, if that can gain anything."""

    def share(self, chunk: Chunk, weight: float) -> Payload: ...

    def read(self, chunk: Chunk, data: memoryview) -> Any:
        """A share or an answer that is not empty."""

    def reduce(
        self, chunk: Chunk, weight: float, shares: Mapping[bytes, Weighted], out: memoryview
    ) -> Callable[[bytes], Payload]:
        """Write the raw mean of this member's values and those shares to `out`. Returns each sender's answer."""

    def apply(self, chunk: Chunk, answer: Any, alpha: float) -> None: ...


class Exact:
    """Raw values in the tensors' own dtype: a member's on the way out, and the mean on the way back."""

    def limit(self, chunk: Chunk) -> int:
        return chunk.nbytes

    def element(self, chunk: Chunk) -> Element | None:
        return Element.of(chunk.dtype)

    def share(self, chunk: Chunk, weight: float) -> Payload:
        return chunk.values() if weight else b""

    def read(self, chunk: Chunk, data: memoryview) -> memoryview:
        if len(data) != chunk.nbytes:
            raise ProtocolError(f"the peer sent {len(data):,} bytes for a chunk of {chunk.nbytes:,}.")
        return data

    def reduce(
        self, chunk: Chunk, weight: float, shares: Mapping[bytes, Weighted], out: memoryview
    ) -> Callable[[bytes], Payload]:
        mean_of(chunk.dtype, [Weighted(chunk.values(), weight), *shares.values()], out)
        return lambda _: out

    def apply(self, chunk: Chunk, answer: memoryview, alpha: float) -> None:
        chunk.move_towards(answer, alpha)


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
