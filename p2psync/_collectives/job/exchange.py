"""One collective's bytes on one machine: what it sends to whom, what it expects, and what it does with that."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._channel import Slot, new_buffer
from p2psync._collectives.job.fold import fold
from p2psync._collectives.job.matching import ends_of, flows_at
from p2psync._collectives.job.messages import Call
from p2psync._collectives.reduction import CHUNK_BYTES, Reduction
from p2psync._format.dtypes import DTYPES
from p2psync._format.manifest import padded

# Up to this size every machine gets every share, which takes half a round trip. Beyond it they divide the reducing,
# which takes a whole one, and saves bytes if there are more than two machines.
SMALL_BYTES = 64 << 10


class Buffers(NamedTuple):
    """A rank's segments. No output overlaps an input."""

    inputs: Sequence[memoryview]
    outputs: Sequence[memoryview]


class Address(NamedTuple):
    """Of a chunk within its collective."""

    flow: int
    chunk: int


Send = Callable[[int, Address, memoryview], None]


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


@dataclass(eq=False)
class _Result:
    """A chunk that this machine's ranks are to get: the fold of its senders' shares, or what its one sender has."""

    senders: list[int]
    targets: list[memoryview]
    combine: Callable[[list[memoryview], memoryview], None] | None
    pass_on: Callable[[memoryview], None] | None
    shares: dict[int, memoryview] = field(default_factory=dict)

    def add(self, sender: int, share: memoryview) -> None:
        self.shares[sender] = share

    def finish(self) -> None:
        first, *others = self.targets
        shares = [self.shares.pop(sender) for sender in self.senders]  # in the machines' order, not that of arrival
        if self.combine is not None:
            self.combine(shares, first)
        elif shares[0] is not first:
            first[:] = shares[0]
        if self.pass_on is not None:
            self.pass_on(first)
        for target in others:
            target[:] = first


class _Share(NamedTuple):
    """A chunk that this machine's ranks contribute."""

    address: Address
    sources: list[memoryview]
    reducers: list[int]
    result: int | None


class Exchange:
    """Any thread may use it."""

    def __init__(
        self,
        call: Call,
        machines: Sequence[int],
        me: int,
        local: Mapping[int, Buffers],
        send: Send,
        on_filled: Callable[[], object],
    ) -> None:
        """`machines` and `local` go by position in the group. `on_filled` is called once every output is final."""
        self._me, self._send = me, send
        self._fold = functools.partial(fold, call.op, DTYPES[call.dtype])
        divisor: float = len(call.ranks) if call.op == "AVG" else 1
        # A machine's sum travels in the tensor's dtype. Where that has little range, a power of two keeps it finite.
        is_tight = call.op == "AVG" and call.dtype.startswith(("float16", "float8"))
        self._scale = 1 << (max(Counter(machines).values()) - 1).bit_length() if is_tight else 1
        divisor = divisor / self._scale if is_tight else divisor
        self._combine = functools.partial(self._fold, divisor=divisor) if call.op else None
        self._shares: list[_Share] = []
        self._results: list[_Result] = []
        self._expected: dict[tuple[int, Address], int] = {}
        own: defaultdict[int, tuple[list[memoryview], list[memoryview]]] = defaultdict(lambda: ([], []))
        for position in sorted(local):
            for side, (flows, buffers) in enumerate(zip(flows_at(call, position), local[position], strict=True)):
                for flow, buffer in zip(flows, buffers, strict=True):
                    own[flow][side].append(buffer)
        machines_at = functools.cache(lambda positions: sorted({machines[position] for position in positions}))
        for flow, (sources, targets) in sorted(own.items()):
            senders, receivers = map(machines_at, ends_of(call, flow))
            self._lay_out(flow, sources, targets, senders, receivers)
        self._reduction = Reduction([(result, result.senders) for result in self._results], on_filled)

    def _lay_out(
        self, flow: int, sources: list[memoryview], targets: list[memoryview], senders: list[int], receivers: list[int]
    ) -> None:
        if not (size := len((sources or targets)[0])):
            return
        is_divided = len(senders) > 2 and len(receivers) > 1 and size > SMALL_BYTES
        for chunk, span in enumerate(_spans(size, len(receivers) if is_divided else 1)):
            address, index = Address(flow, chunk), len(self._results)
            reducers = [receivers[chunk % len(receivers)]] if is_divided else receivers
            if sources:
                own = [source[span] for source in sources]
                self._shares.append(_Share(address, own, reducers, index if self._me in reducers else None))
            if not targets:
                continue
            outputs = [target[span] for target in targets]
            if self._me in reducers:
                pass_on = functools.partial(_send_each, self._send, receivers, self._me, address)
                result = _Result(senders, outputs, self._combine, pass_on if is_divided else None)
            else:
                result = _Result(reducers, outputs, None, None)
            self._results.append(result)
            self._expected.update({(sender, address): index for sender in result.senders if sender != self._me})

    def contribute(self) -> None:
        """Send this machine's shares, and add those that it reduces itself. Call it once."""
        for address, sources, reducers, result in self._shares:
            share = sources[0]
            if len(sources) > 1 or self._scale > 1:
                self._fold(sources, share := new_buffer(len(share)), divisor=self._scale)
            _send_each(self._send, reducers, self._me, address, share)
            if result is not None:
                self._reduction.add(self._me, result, share)

    def accept(self, sender: int, address: Address, size: int) -> Slot | None:
        """None for a chunk that does not belong here. Its sender's call then differs from ours, and that will show."""
        index = self._expected.pop((sender, address), None)
        if index is None or size != len((result := self._results[index]).targets[0]):
            return None
        is_first = sender == next(other for other in result.senders if other != self._me)
        buffer = result.targets[0] if is_first else new_buffer(size)
        return Slot(buffer, functools.partial(self._reduction.add, sender, index, buffer))


def _send_each(send: Send, machines: list[int], me: int, address: Address, data: memoryview) -> None:
    for machine in machines:
        if machine != me:
            send(machine, address, data)
