"""When each of a rank's calls may read its inputs and write its outputs. No I/O, no clock and no locks.

The result is as if a group's collectives ran one after another, as NCCL's do. But a call reads its inputs and sets off
at once, unless an unfinished call has yet to write them, so that independent calls share a round trip.

A step only ever follows steps of earlier calls, and a send or a receive never follows the end of another.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

T = TypeVar("T")

# Whether two strided views share a byte is a hard question at worst. Past this many tries, they count as if they did.
_MAX_TRIES = 10_000
# More claims than this in one place, such as on the columns of a matrix, are merged. That keeps every search short.
_CROWD = 16


class Region(NamedTuple):
    """The memory of a tensor, or of neighbouring ones."""

    start: int
    end: int
    layout: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """If it is not contiguous, its shape and strides as an array of bytes."""

    def meets(self, other: Region) -> bool:
        """Whether they share a byte, given that each starts before the other ends."""
        try:
            return not (self.layout or other.layout) or np.shares_memory(self._array, other._array, _MAX_TRIES)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    @property
    def _array(self) -> np.ndarray:
        """Only for its addresses, which may be a device's."""
        shape, strides = self.layout or ((self.end - self.start,), (1,))
        interface = {"version": 3, "typestr": "|u1", "data": (self.start, True), "shape": shape, "strides": strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def regions(tensors: Sequence[Tensor]) -> list[Region]:
    found: list[Region] = []
    for tensor in tensors:
        if not (size := tensor.nbytes):
            continue
        start = tensor.data_ptr()
        if not tensor.is_contiguous():
            shape, strides = (*tensor.shape, tensor.itemsize), (*(s * tensor.itemsize for s in tensor.stride()), 1)
            reach = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            found.append(Region(start, start + reach, (shape, strides)))
        elif found and found[-1].end == start and not found[-1].layout:
            found[-1] = Region(found[-1].start, start + size)
        else:
            found.append(Region(start, start + size))
    return found


@dataclasses.dataclass(eq=False, slots=True)
class Step(Generic[T]):
    """A call has two: reading its inputs and setting off, and writing its outputs and ending."""

    call: T
    sequence: Hashable
    awaits: int = 0
    followers: list[Step[T]] = dataclasses.field(default_factory=list)
    claims: list[_Claim] = dataclasses.field(default_factory=list)

    def follow(self, earlier: Step[T]) -> None:
        self.awaits += 1
        earlier.followers.append(self)

    def release(self) -> bool:
        """One thing that it awaited has happened. Returns whether that was the last."""
        self.awaits -= 1
        return not self.awaits


class _Claim(NamedTuple):
    """Memory that a step has yet to touch."""

    start: int
    number: int
    region: Region
    step: Step[Any]
    holder: _Claims


class _Claims:
    """They are sorted by address within each class of sizes, so a search need only go back by one size."""

    def __init__(self) -> None:
        self._by_size: dict[int, list[_Claim]] = {}
        self._numbers = itertools.count()

    def add(self, step: Step[T], region: Region) -> None:
        step.claims.append(claim := _Claim(region.start, next(self._numbers), region, step, self))
        bisect.insort(self._by_size.setdefault(_size_class(region), []), claim)

    def discard(self, claim: _Claim) -> None:
        claims = self._by_size.get(size := _size_class(claim.region), [])
        if (at := bisect.bisect_left(claims, claim[:2])) < len(claims) and claims[at] is claim:
            del claims[at]
            if not claims:
                del self._by_size[size]

    def around(self, region: Region, most: int = sys.maxsize) -> list[_Claim]:
        """Those that start before it ends, and end after it starts. Of each class, only the last `most` are tried."""
        found = []
        for size, claims in self._by_size.items():
            first, end = bisect.bisect(claims, (region.start - size,)), bisect.bisect(claims, (region.end,))
            found += [claim for claim in claims[max(first, end - most) : end] if claim.region.end > region.start]
        return found


def _size_class(region: Region) -> int:
    return 1 << (region.end - region.start).bit_length()


class Order(Generic[T]):
    """A *sequence* is a group's collectives, or its messages from one rank to another under one tag."""

    def __init__(self) -> None:
        self._inputs, self._results, self._arrivals = _Claims(), _Claims(), _Claims()
        self._last_read: dict[Hashable, Step[T]] = {}
        self._writes: dict[Hashable, OrderedDict[Step[T], None]] = {}  # of each group's unfinished collectives

    def add(
        self, call: T, sequence: Hashable, inputs: list[Region], outputs: list[Region], *, is_message: bool
    ) -> tuple[Step[T], Step[T]]:
        """Returns its two steps. If the first awaits nothing, take it before adding another call.

        The second awaits one `release` more, which is for the other ranks' values.
        """
        read, write = Step(call, sequence), Step(call, sequence, awaits=1)
        writers = [self._results] if is_message else [self._results, self._arrivals]
        if before := self._last_read.get(sequence):
            read.follow(before)
        self._last_read[sequence] = read
        for region in inputs:
            _follow_users(read, region, writers)
        if not is_message:
            if writes := self._writes.setdefault(sequence, OrderedDict()):
                write.follow(next(reversed(writes)))
            writes[write] = None
        claimed = []
        for region in outputs:
            around = _follow_users(write, region, [*writers, self._inputs])
            own = [claim for claim in around if claim.step.sequence == sequence and not is_message]
            claimed.append(_merged(region, own) if len(own) > _CROWD else region)  # it comes after them all
        for region in claimed:
            (self._arrivals if is_message else self._results).add(write, region)
        for region in inputs if read.awaits else ():
            self._inputs.add(read, region)
        return read, write

    def finish(self, step: Step[T]) -> list[Step[T]]:
        """It has been taken. Returns the steps that are now due."""
        while step.claims:
            (claim := step.claims.pop()).holder.discard(claim)
        if self._last_read.get(step.sequence) is step:
            del self._last_read[step.sequence]
        if step in (writes := self._writes.get(step.sequence, OrderedDict())):
            del writes[step]
            if not writes:
                del self._writes[step.sequence]
        followers, step.followers = step.followers, []
        return [follower for follower in followers if follower.release()]

    def receives_into(self, inputs: list[Region]) -> Iterator[T]:
        """Receives that have yet to write there. Among a crowd of strided ones, only the nearest are found."""
        for region in inputs:
            head = Region(region.start, region.start + 1) if region.layout else region
            for claim in self._arrivals.around(head, _CROWD):
                if claim.region.meets(region):
                    yield claim.step.call

    def oldest(self, sequence: Hashable) -> T | None:
        """The group's first unfinished collective, which all its others end after."""
        return next(iter(writes)).call if (writes := self._writes.get(sequence)) else None


def _follow_users(step: Step[T], region: Region, holders: list[_Claims]) -> list[_Claim]:
    """Returns the claims that had to be looked at."""
    around = [claim for holder in holders for claim in holder.around(region)]
    for claim in around:
        if claim.region.meets(region):
            step.follow(claim.step)
    return around


def _merged(region: Region, claims: list[_Claim]) -> Region:
    """A region that takes the claims' place."""
    for claim in claims:
        claim.holder.discard(claim)
    parts = [region, *(claim.region for claim in claims)]
    return Region(min(part.start for part in parts), max(part.end for part in parts))
