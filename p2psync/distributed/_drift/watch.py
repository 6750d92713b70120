"""Following an optimizer's steps, and sampling some of them.

Ranks may step different numbers of times, so steps cannot be matched by their numbers. But all members of a process
group make the same reductions in the same order. A step is therefore named by how many of those came before it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from p2psync.distributed._drift import optimizers
from p2psync.distributed._drift.optimizers import Sharding
from p2psync.distributed._drift.reading import Picked, Reading, local, pick, pick_number
from p2psync.distributed._drift.sample import MAX_GROUPS, MAX_SETTINGS, MAX_TENSORS, WIDTH, Sample
from p2psync.distributed._drift.verdict import MIN_DISTINCT

_FIRST_STEPS, _LONGEST_GAP = 8, 128
# DeepSpeed calls `step` for each part of its partition. The first few show all that there is to see.
_MAX_PARTS = 8


def is_due(step: int) -> bool:
    """Two in each doubling, until the gaps are at their longest."""
    return step % min(max(1 << step.bit_length() >> 2, 1), _LONGEST_GAP) == 0


class Reductions:
    """Those of one process group."""

    def __init__(self, name: bytes, ranks: Sequence[int]) -> None:
        self.name, self.ranks = hashlib.sha256(name).hexdigest()[:16], ranks
        self.calls = self.values = 0
        self.scatters = False
        self._turns = 0, 0, 0

    def turn(self, *, is_sharded: bool) -> int:
        """How many steps of this sort, by any optimizer, have come since the last reduction and before this one."""
        _, plain, sharded = self._turns if self._turns[0] == self.calls else (0, 0, 0)
        self._turns = self.calls, plain + (not is_sharded), sharded + is_sharded
        return sharded if is_sharded else plain


@dataclasses.dataclass(slots=True)
class _History:
    """An optimizer's, in one process group."""

    least: float
    """The fewest values that were reduced before a step."""
    calls: int = 0
    values: int = 0
    turns: int = 0
    """Its steps that followed a reduction."""
    steps: int = 0
    """Those of them that could move the weights."""
    since: int = 0
    reduced: int = 0
    """Before the last step."""
    is_due: bool = False


class _Moment(NamedTuple):
    """A step, as the members of one process group know it."""

    reductions: Reductions
    calls: int
    turn: int
    steps: int
    since: int
    reduced: int
    least: int


class _Layout(NamedTuple):
    shapes: tuple[str, ...]
    sizes: tuple[int, ...]
    groups: tuple[int, ...]
    roundings: tuple[float, ...]


@dataclasses.dataclass
class Draft:
    """Samples whose values may still be on their way from a GPU."""

    moments: Sequence[_Moment]
    optimizer: str
    is_whole: bool
    shardings: Sequence[Sharding]
    largest: int
    """The size of the largest tensor that has a gradient."""
    setting_names: tuple[str, ...]
    settings: Reading
    layout: _Layout
    counters: Reading
    values: Sequence[Reading]

    def samples(self, rank: int, command: dict[str, str]) -> Iterator[tuple[str, Sample]]:
        """One for each process group, with the name that its members all give to it. It waits for the GPU."""
        settings, counters = (reading.rows()[:, 0].tobytes() for reading in (self.settings, self.counters))
        values = np.stack([reading.rows() for reading in self.values]).tobytes()
        sort = "shards" if any(each.spans or each.is_flat for each in self.shardings) else "whole"
        for moment in self.moments:
            group = moment.reductions
            # A group that gradients do not pass through may be another thread's, and keep no time with the steps.
            has_gradients = moment.reduced >= max(self.largest, MIN_DISTINCT)
            sharded = [has_gradients and each.covers(group.ranks, scatters=group.scatters) for each in self.shardings]
            if any(sharded) or moment.least >= MIN_DISTINCT:
                counts = moment.steps, moment.since, moment.least
                head = rank, self.optimizer, *counts, self.is_whole, tuple(sharded), self.setting_names, settings
                sample = Sample(*head, *self.layout, counters, values, tuple(command), tuple(command.values()))
                yield f"{group.name}/{moment.calls}/{sort}/{moment.turn}/{'all' if self.is_whole else 'last'}", sample


class Watch:
    """One optimizer's. It keeps neither that nor its tensors alive. Make it before a step, and tell it of each."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._name = type(optimizer).__name__
        self._zero_ranks = optimizers.zero_ranks()
        self._histories: dict[Reductions, _History] = {}
        self._has_moved = self._is_stepping = False
        self._last: tuple[list[_Moment], list[tuple[object, ...]], Picked, Picked] | None = None
        self._survey(optimizer)

    def _survey(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups[:MAX_GROUPS]
        self._lengths = [len(group["params"]) for group in optimizer.param_groups]
        self._setting_names = optimizers.setting_names(optimizer)
        self._shardings = [Sharding.of(group["params"], self._zero_ranks) for group in groups]
        self._is_sharded = any(each.spans or each.is_flat for each in self._shardings)
        places = [(number, index) for number, group in enumerate(groups) for index in range(len(group["params"]))]
        self._places = places[:: math.ceil(len(places) / MAX_TENSORS) or 1]
        if self._zero_ranks:
            self._places = [(0, 0)]
        self._start = self._before = Reading([pick(tensor) for tensor in self._tensors(optimizer)])
        self._layout: _Layout | None = None
        self._largest = 0
        self._witness: int | None = None
        self._last = None

    def _tensors(self, optimizer: Optimizer) -> list[Tensor]:
        if self._zero_ranks:  # DeepSpeed puts one part of its partition into one of the groups, for each call
            return [next(tensor for group in optimizer.param_groups for tensor in group["params"])]
        return [optimizer.param_groups[group]["params"][index] for group, index in self._places]

    def before_step(self, optimizer: Optimizer) -> None:
        self._is_stepping = True
        if not self._zero_ranks and [len(group["params"]) for group in optimizer.param_groups] != self._lengths:
            self._survey(optimizer)

    def after_step(self, optimizer: Optimizer, all_reductions: Sequence[Reductions]) -> Draft | None:
        if not self._is_stepping:  # a subclass has called its parent's `step`, and both tell of it
            return None
        self._is_stepping, groups = False, optimizer.param_groups
        # torch.distributed.checkpoint makes the optimizer's state with a step whose rate is 0.
        moves = not all(isinstance(rate := group.get("lr"), int | float) and rate == 0 for group in groups)
        moments = [moment for each in all_reductions if (moment := self._moment(each, moves=moves))]
        self._has_moved |= moves
        if not moments:
            if moves and not self._zero_ranks:
                self._last = None
            return None
        settings = [tuple(map(group.get, self._setting_names)) for group in groups[:MAX_GROUPS]]
        due = [moment for moment in moments if self._histories[moment.reductions].is_due]
        draft = self._draft(optimizer, due, moments, settings) if due else None
        # Any step may be the last, and the script may change the weights after that. So each keeps one tensor's values.
        if self._witness is None or self._zero_ranks:
            self._last = moments, settings, None, None
        else:
            group, index = self._places[self._witness]
            witness = groups[group]["params"][index]
            self._last = moments, settings, pick(witness), pick(witness.grad)
        return draft

    def _moment(self, group: Reductions, *, moves: bool) -> _Moment | None:
        """None if this step has nothing to do with the group."""
        if (history := self._histories.get(group)) is None:
            history = self._histories[group] = _History(0 if self._has_moved else math.inf)
        calls, values = group.calls - history.calls, group.values - history.values
        history.calls, history.values = history.calls + calls, history.values + values
        if moves:
            history.least = min(history.least, values)
        if calls:
            history.turns, history.steps, history.reduced = history.turns + 1, history.steps + moves, values
            history.is_due = history.turns <= _FIRST_STEPS or is_due(history.calls // calls)
        elif self._zero_ranks is None:
            return None
        turn, least = group.turn(is_sharded=self._is_sharded), int(min(history.least, values))
        if not (least >= MIN_DISTINCT or (self._is_sharded and history.reduced >= MIN_DISTINCT)):
            return None
        if not calls and turn >= _MAX_PARTS:
            return None
        return _Moment(group, history.calls, turn, history.steps, history.since, history.reduced, least)

    def _draft(
        self, optimizer: Optimizer, due: list[_Moment], moments: list[_Moment], settings: list[tuple[object, ...]]
    ) -> Draft:
        tensors = self._tensors(optimizer)
        gradients = [pick(tensor.grad) for tensor in tensors]
        trained = [row for row, gradient in enumerate(gradients) if gradient is not None]
        weights = Reading([None if gradients[row] is None else pick(tensor) for row, tensor in enumerate(tensors)])
        parts, groups = [local(tensor) for tensor in tensors], tuple(group for group, _ in self._places)
        sizes = tuple(part.numel() for part in parts)
        if self._layout is None or sizes != self._layout.sizes:
            roundings = tuple(torch.finfo(part.dtype).eps if part.is_floating_point() else 1.0 for part in parts)
            self._layout = _Layout(tuple(str(list(part.shape)) for part in parts), sizes, groups, roundings)
        self._largest = max((sizes[row] for row in trained), default=0)
        self._witness = max(trained, key=lambda row: (min(sizes[row], WIDTH), row), default=None)
        counters = [
            pick_number(optimizers.counter(optimizer, optimizer.param_groups[group], tensor))
            for group, tensor in zip(groups, tensors, strict=True)
        ]
        draft = self._assemble(due, settings, counters, weights, Reading(gradients), is_whole=True)
        self._before = weights
        for history in self._histories.values():
            history.since = history.steps
        moments[:] = [moment._replace(since=moment.steps) for moment in moments]
        return draft

    def last_draft(self) -> Draft | None:
        """What was kept of the last step."""
        if self._last is None or self._layout is None:
            return None
        moments, settings, *picked = self._last
        rows = range(len(self._places))
        weights, gradients = (Reading([each if row == self._witness else None for row in rows]) for each in picked)
        # A tensor may have been written to since.
        settings = [tuple(None if isinstance(value, Tensor) else value for value in group) for group in settings]
        return self._assemble(moments, settings, [None for _ in rows], weights, gradients, is_whole=False)

    def _assemble(
        self,
        moments: list[_Moment],
        settings: list[tuple[object, ...]],
        counters: Sequence[Picked],
        weights: Reading,
        gradients: Reading,
        *,
        is_whole: bool,
    ) -> Draft:
        assert self._layout is not None
        flat = [dict(optimizers.flattened(self._setting_names, group)) for group in settings]
        names = tuple(dict.fromkeys(name for group in flat for name in group))[:MAX_SETTINGS]
        numbers = Reading([pick_number(group.get(name)) for group in flat for name in names])
        values = self._start, self._before, weights, gradients
        head = moments, self._name, is_whole, self._shardings, self._largest
        return Draft(*head, names, numbers, self._layout, Reading(counters), values)
