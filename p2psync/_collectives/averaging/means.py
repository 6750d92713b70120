"""A round's chunks as the reductions of an exchange: weighted means, each made by one member."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping

from p2psync._channel import new_buffer
from p2psync._collectives.averaging.chunks import Chunk, Round, Weighted
from p2psync._collectives.averaging.messages import Values
from p2psync._collectives.exchange import Address, Payload, Reduction
from p2psync._errors import ProtocolError

# This member, in the exchange. That exists before the round says who this is.
ME = b""


class Tensors:
    """What a round's chunks share."""

    def __init__(self, round_: Round, heads: Mapping[bytes, Values]) -> None:
        self.round, self.heads = round_, heads
        self.lock = threading.Lock()
        self.is_writable = True
        self.averaged = 0

    def write(self, work: Callable[[], object], averaged: int) -> None:
        with self.lock:
            if self.is_writable:
                work()
                self.averaged += averaged


class _Mean(Reduction[bytes]):
    """One chunk. If this member reduces it, it has `memory` for the result, where the first share goes too."""

    def __init__(
        self, tensors: Tensors, chunk: Chunk, reducer: bytes, members: list[bytes], memory: memoryview | None
    ) -> None:
        self._tensors, self._round, self._chunk = tensors, tensors.round, chunk
        self._memory, self._tenant = memory, ME
        self.reducers, self.receivers = [reducer], members
        self.senders = members[1:] if reducer == ME else [ME]
        self.element = self._round.coding.element(chunk)

    def share(self) -> Payload:
        return self._round.coding.share(self._chunk, self._round.weight)

    def buffer_for(self, sender: bytes, size: int) -> memoryview:
        if size > (limit := self._round.coding.limit(self._chunk)):
            raise ProtocolError(f"the peer sent {size:,} bytes where at most {limit:,} may come.")
        if self._memory is None or size != len(self._memory) or self._tenant != ME:
            return new_buffer(size)
        self._tenant = sender
        return self._memory

    def read(self, sender: bytes, data: memoryview) -> Weighted:
        weight = self._tensors.heads[sender].weight
        is_empty = not data and not (weight and self.reducers == [ME])
        return Weighted(None if is_empty else self._round.coding.read(self._chunk, data), weight)

    def reduce(self, shares: dict[bytes, Weighted]) -> Callable[[bytes], Payload]:
        round_, chunk, mean = self._round, self._chunk, self._memory
        has_others = any(share.weight for share in shares.values())
        if not (has_others or round_.weight):
            return lambda _: b""
        if mean is None or self._tenant not in (ME, *shares):  # a member that is left out may still be writing there
            mean = new_buffer(chunk.nbytes)
        in_order = {sender: shares[sender] for sender in self.senders if sender in shares}
        answer = round_.coding.reduce(chunk, round_.weight, in_order, mean)
        self._tensors.write(functools.partial(chunk.move_towards, mean, round_.alpha), chunk.numel * has_others)
        return answer

    def take(self, result: Weighted) -> None:
        if result.values is not None:
            apply = functools.partial(self._round.coding.apply, self._chunk, result.values, self._round.alpha)
            self._tensors.write(apply, self._chunk.numel)


def means_of(tensors: Tensors, memory: memoryview) -> dict[Address, Reduction[bytes]]:
    """`memory` has the size of this member's span."""
    round_, means = tensors.round, dict[Address, Reduction[bytes]]()
    members = [ME, *(member for member in round_.spans if member != round_.me)]
    for span, (member, chunks) in enumerate(round_.spans.items()):
        for index, chunk in enumerate(chunks):
            if member == round_.me:
                means[Address(span, index)] = _Mean(tensors, chunk, ME, members, memory[: chunk.nbytes])
                memory = memory[chunk.nbytes :]
            else:
                means[Address(span, index)] = _Mean(tensors, chunk, member, members, None)
    return means
