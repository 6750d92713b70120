"""One collective's chunks on one machine: whose shares each has, who folds them, and where the result goes."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from p2psync._channel import new_buffer
from p2psync._codec import Element
from p2psync._collectives.exchange import CHUNK_BYTES, FLIGHT_BYTES, Address, Reduction
from p2psync._collectives.job import blocks
from p2psync._collectives.job.fold import fold
from p2psync._collectives.job.matching import ends_of, flows_at
from p2psync._collectives.job.messages import Call
from p2psync._format.manifest import padded
from p2psync._format.torch_dtypes import DTYPES

# Up to this size every machine gets every share, which takes half a round trip. Beyond it they divide the reducing,
# which takes a whole one, and saves bytes if there are more than two machines.
SMALL_BYTES = 64 << 10
# Beyond this size a broadcast's receivers first say what they have. That takes half a round trip more, in which a
# usual link carries about this much.
COMPARED_BYTES = 1 << 20


def is_compared(call: Call) -> bool:
    """If so, its output must hold the tensor's present values when the call is submitted."""
    return call.kind == "broadcast" and sum(call.input_sizes + call.output_sizes) > COMPARED_BYTES


class Buffers(NamedTuple):
    """A rank's segments. No output overlaps an input."""

    inputs: Sequence[memoryview]
    outputs: Sequence[memoryview]


def lay_out(call: Call) -> list[int]:
    """Where its inputs and then its outputs start in one buffer, and lastly that buffer's size."""
    return list(itertools.accumulate(map(padded, (*call.input_sizes, *call.output_sizes)), initial=0))


def segments(call: Call, memory: memoryview) -> Buffers:
    sizes = *call.input_sizes, *call.output_sizes
    views = [memory[start : start + size] for start, size in zip(lay_out(call), sizes, strict=False)]
    return Buffers(views[: len(call.inputs)], views[len(call.inputs) :])


def _spans(size: int, multiple: int) -> list[slice]:
    """Equal chunks, of which each of so many machines gets the same number."""
    count = -(-size // (CHUNK_BYTES * multiple)) * multiple
    length = padded(-(-size // count))
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def _copy(data: memoryview, out: memoryview) -> memoryview:
    fold("SUM", torch.uint8, [data], out)
    return out


class _Arithmetic(NamedTuple):
    op: str
    dtype: torch.dtype
    scale: int
    """Divides a machine's own sum."""
    divisor: float
    """Divides that of the machines."""


@dataclass(eq=False, slots=True)
class _Chunk(Reduction[int]):
    me: int
    arithmetic: _Arithmetic
    element: Element | None
    senders: Sequence[int]
    reducers: Sequence[int]
    receivers: Sequence[int]
    sources: list[memoryview]
    targets: list[memoryview]
    awaits_delivery: bool = True
    """If not, it is sent as a copy."""
    is_first_taken: bool = False

    def share(self) -> memoryview:
        first, (op, dtype, scale, _) = self.sources[0], self.arithmetic
        if len(self.sources) == scale == 1:
            return self._to_send(first, self.reducers)
        fold(op, dtype, self.sources, share := new_buffer(len(first)), divisor=scale)
        return share

    def buffer_for(self, sender: int, size: int) -> memoryview | None:
        """If the size is wrong, the sender's call differs from ours, and that will show."""
        if size != len(self.targets[0]):
            return None
        is_taken, self.is_first_taken = self.is_first_taken, True
        return new_buffer(size) if is_taken else self.targets[0]

    def reduce(self, shares: dict[int, memoryview]) -> Callable[[int], memoryview]:
        ordered = [shares[sender] for sender in self.senders]  # in the machines' order, not that of arrival
        op, dtype, _, divisor = self.arithmetic
        if op:
            fold(op, dtype, ordered, self.targets[0], divisor=divisor)
        self.take(self.targets[0] if op else ordered[0])
        result = self._to_send(self.targets[0], self.receivers if len(self.reducers) == 1 else ())
        return lambda _: result

    def take(self, result: memoryview) -> None:
        for target in self.targets:
            if target is not result:
                _copy(result, target)

    def _to_send(self, data: memoryview, machines: Sequence[int]) -> memoryview:
        if self.awaits_delivery or all(machine == self.me for machine in machines):
            return data
        return _copy(data, new_buffer(len(data)))


class _ComparedChunk(_Chunk):
    """Of a broadcast, for one machine. That one's share is fingerprints, which the root reduces to what it lacks."""

    __slots__ = ()

    def share(self) -> memoryview:
        return memoryview(blocks.fingerprints(self.targets[0]))

    def buffer_for(self, sender: int, size: int) -> memoryview | None:
        if self.sources:
            return new_buffer(size) if size == blocks.fingerprints_size(self.sources[0]) else None
        if size == len(self.targets[0]):
            return self.targets[0]
        return new_buffer(size) if blocks.is_patch_size(size) else None

    def reduce(self, shares: dict[int, memoryview]) -> Callable[[int], memoryview]:
        result = blocks.make_patch(self.sources[0], *shares.values()) or self._to_send(self.sources[0], self.receivers)
        return lambda _: result

    def take(self, result: memoryview) -> None:
        if len(result) != len(self.targets[0]):
            blocks.apply_patch(result, self.targets[0])
            result = self.targets[0]
        super().take(result)


def plan(call: Call, machines: Sequence[int], me: int, local: Mapping[int, Buffers]) -> dict[Address, Reduction[int]]:
    """The chunks that this machine has a part in. `machines` and `local` go by position in the group."""
    # A machine's sum travels in the tensor's dtype. Where that has little range, a power of two keeps it finite.
    is_tight = call.op == "AVG" and call.dtype.startswith(("float16", "float8"))
    scale = 1 << (max(Counter(machines).values()) - 1).bit_length() if is_tight else 1
    arithmetic = _Arithmetic(call.op, DTYPES[call.dtype], scale, len(call.ranks) / scale if call.op == "AVG" else 1)
    common = me, arithmetic, Element.of(arithmetic.dtype)
    own: defaultdict[int, tuple[list[memoryview], list[memoryview]]] = defaultdict(lambda: ([], []))
    for position in sorted(local):
        for side, (flows, buffers) in enumerate(zip(flows_at(call, position), local[position], strict=True)):
            for flow, buffer in zip(flows, buffers, strict=True):
                own[flow][side].append(buffer)
    machines_at: dict[Sequence[int], list[int]] = {}
    chunks: dict[Address, _Chunk] = {}
    for flow, (sources, targets) in sorted(own.items()):
        for positions in (ends := ends_of(call, flow)):
            if positions not in machines_at:
                machines_at[positions] = sorted({machines[position] for position in positions})
        senders, receivers = (machines_at[positions] for positions in ends)
        size = len((sources or targets)[0])
        is_divided = len(senders) > 2 and len(receivers) > 1 and size > SMALL_BYTES
        for index, span in enumerate(_spans(size, len(receivers) if is_divided else 1) if size else ()):
            reducers = [receivers[index % len(receivers)]] if is_divided else receivers
            parts = [source[span] for source in sources], [target[span] for target in targets]
            if not is_compared(call):
                chunks[Address(flow, index)] = _Chunk(*common, senders, reducers, receivers, *parts)
                continue
            # Each machine lacks other blocks, and so has a flow of its own.
            for other in receivers if sources else [me]:
                if other in senders:
                    chunks[Address(other, index)] = _Chunk(*common, senders, senders, senders, *parts)
                else:
                    both = [*senders, other]
                    chunks[Address(other, index)] = _ComparedChunk(
                        *common, [other], senders, both, *parts, bool(sources)
                    )
    # The last chunks go as copies, so that the ranks need not wait half a round trip for their confirmation.
    room = FLIGHT_BYTES
    for last in reversed(chunks.values()):
        if last.sources and (room := room - len(last.sources[0])) >= 0:
            last.awaits_delivery = False
    return dict(chunks)
