"""Whether two ranks have drifted apart, from their samples of the same step. No I/O.

A false alarm kills a good job, so nothing is compared without evidence that it should be equal:

- Two tensors are replicas if the ranks have reduced enough values before every step to have averaged their gradients,
  if those gradients are in fact the same, and if they began the same. Local SGD, pipelines and experts fail this test.
- Two parameter groups are parts of one if both ranks' frameworks say that they are sharded over these ranks.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from p2psync._text import printable
from p2psync.distributed._drift import command
from p2psync.distributed._drift.sample import WIDTH, Array, Sample, Values

HEADLINE = "the ranks have drifted apart"

# So many different values do not agree by chance, as zeros and the gradient of a sum do.
MIN_DISTINCT = 4
# An all-reduce gives every rank the same bits. Clipping then multiplies them by a factor that each rank rounds.
_SAME_GRADIENT, _SAME_SCALE = 1e-5, 0.01
# Each machine's maths library rounds a schedule in its own way. Betas of 0.999 and 0.9999 must still differ.
_SAME_SETTING, _NEGLIGIBLE_SETTING = 1e-4, 1e-15
# Each rank may have resumed from a checkpoint of its own, with the rounding of a whole run in it.
_SAME_START = 1e-3
# The part of their movement by which two replicas may differ. Both apply the same gradient, so rounding does not feed
# on itself, and stays far below this.
_SAME_MOVEMENT = 0.1
# These multiply matrices in 16 bits, or decompose them, which makes far more of rounding.
_MATRIX_OPTIMIZERS, _SAME_MATRIX_MOVEMENT = ("muon", "dion", "shampoo", "soap", "galore", "kron"), 1.0
_FLOAT32_ROUNDING = 2.0**-23
# Implementations of one algorithm have different names, but agree in which of these settings they have.
_TELLING_SETTINGS = {"betas[0]", "momentum"}
_MAX_NAMED = 4

Mask = NDArray[np.bool_]


def judge(one: Sample, other: Sample) -> str | None:
    """What differs and should not, if anything does."""
    if _essence(one) == _essence(other):  # as on GPUs of one kind
        return None
    one, other = sorted((one, other), key=lambda sample: sample.rank)
    with np.errstate(all="ignore"):
        found = list(dict.fromkeys(_Pair(one, other).differences()))
    if not found:
        return None
    steps = max(one.steps, other.steps)
    text = f"{HEADLINE}, and no longer train one model. After {steps} step{'s' * (steps != 1)}, {_listed(found)}."
    if causes := list(command.differences(one.rank, one.command, other.rank, other.command)):
        return f"{text} They were also started differently: {_listed(causes)}."
    return f"{text} They have the same script and arguments."


def _essence(sample: Sample) -> tuple[object, ...]:
    return sample.steps, sample.setting_names, sample.packed_settings, sample.packed_counters, sample.packed_values


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _MAX_NAMED} more"] if len(items) > _MAX_NAMED else []
    return "; ".join([printable(item, 180) for item in items[:_MAX_NAMED]] + more)


class _Pair:
    """Its arrays have a row for each tensor that both ranks have."""

    def __init__(self, one: Sample, other: Sample) -> None:
        self._one, self._other = one, other
        theirs = _by_shape(other)
        rows = [(row, theirs[key]) for key, row in _by_shape(one).items() if key in theirs]
        self._rows, self._other_rows = np.array(rows, dtype=int).reshape(-1, 2).T
        self._values = Values(*(part[self._rows] for part in one.values))
        self._other_values = Values(*(part[self._other_rows] for part in other.values))
        roundings = np.array(one.roundings)[self._rows], np.array(other.roundings)[self._other_rows]
        self._rounding = np.maximum(np.maximum(*roundings), _FLOAT32_ROUNDING)[:, None]
        self._scales = _typical(self._other_values.gradients) / _typical(self._values.gradients)

    def differences(self) -> Iterator[str]:
        one, other = self._one, self._other
        began_apart = self._began_apart()
        replicas = self._replicas(began_apart)
        rows = list(zip(self._rows[replicas].tolist(), self._other_rows[replicas].tolist(), strict=True))
        groups = {(one.groups[row], other.groups[other_row]) for row, other_row in rows}
        first, second = one.counters[self._rows[replicas]], other.counters[self._other_rows[replicas]]
        # Under ZeroRedundancyOptimizer, only one rank has each replica's state.
        counters = [*zip(first.tolist(), second.tolist(), strict=True), self._furthest(first, second)]
        if any(one.sharded) and any(other.sharded):
            counters.append(self._furthest(_counters_of_shards(one), _counters_of_shards(other)))
            if len(one.sharded) == len(other.sharded):
                groups |= {(n, n) for n, is_sharded in enumerate(one.sharded) if is_sharded and other.sharded[n]}
            else:
                yield self._contrast("the number of parameter groups", len(one.sharded), len(other.sharded))
        if not groups:
            return
        if unequal := next((pair for pair in counters if abs(pair[0] - pair[1]) > 0), None):  # so not for NaN
            yield self._contrast("the optimizer's step", *(f"{counter:.0f}" for counter in unequal))
        elif one.steps != other.steps:
            yield self._contrast("the number of optimizer steps taken", one.steps, other.steps)
        yield from self._settings(sorted(groups))
        yield from self._weights("began with different values", replicas & began_apart)
        moved_apart = replicas & self._moved_apart()
        yield from self._weights("moved differently under the same gradients", moved_apart)
        if moved_apart.any() and abs((scale := self._scales[moved_apart][0, 0]) - 1) > _SAME_SCALE:
            yield f"rank {other.rank} scales its gradients by {scale:.3g} against rank {one.rank}, as clipping may"

    def _furthest(self, first: Array, second: Array) -> tuple[float, float]:
        """Each rank's highest step, or NaN if the two need not be equal.

        A tensor that is seldom used, or was frozen at first, has a lower step. A rank may have state for no other.
        """
        ours, theirs = (float(np.fmax.reduce(counters, initial=math.nan)) for counters in (first, second))
        are_same_tensors = np.array_equal(np.isnan(first), np.isnan(second))
        is_telling = are_same_tensors or min(ours, theirs) >= min(self._one.steps, self._other.steps)
        return (ours, theirs) if is_telling else (math.nan, math.nan)

    def _contrast(self, what: str, first: object, second: object) -> str:
        return f"{what} is {first} on rank {self._one.rank} and {second} on rank {self._other.rank}"

    def _replicas(self, began_apart: Mask) -> Mask:
        first, second = self._values.gradients, self._other_values.gradients
        is_telling = _is_telling(first) & _is_telling(second)
        is_same = is_telling & (abs(first * self._scales - second) <= _SAME_GRADIENT * abs(second)).all(axis=1)
        sizes, reduced = np.array(self._one.sizes, float)[self._rows], min(self._one.reduced, self._other.reduced)
        # Terms of one sum, like each rank's bias in a row-parallel layer, have the same gradient and are no replicas.
        # That cannot be true of a whole model whose every gradient has been reduced.
        is_whole = self._one.is_whole and self._other.is_whole
        is_data_parallel = is_whole and (is_same == is_telling).all() and sizes[is_same].sum() <= reduced
        replicas: Mask = is_same & (sizes <= reduced) & (is_data_parallel | ~began_apart)
        # Equal weights and equal data give equal gradients too, and what was reduced before the first step may
        # have been anything. The second step decides, or the job's end.
        if is_whole and max(self._one.steps, self._other.steps) <= 1:
            replicas &= began_apart
        return replicas

    def _began_apart(self) -> Mask:
        first, second = self._values.start, self._other_values.start
        return _often(~(abs(first - second) <= _SAME_START * _typical(first) + 2 * self._rounding * abs(first)))

    def _moved_apart(self) -> Mask:
        one, other = self._one, self._other
        apart = self._moved_apart_from(self._values.start, self._other_values.start, one.steps)
        if one.since == other.since:  # late in a run, only this is sharp
            apart |= self._moved_apart_from(self._values.before, self._other_values.before, one.steps - one.since)
        return apart

    def _moved_apart_from(self, origin: Array, other_origin: Array, steps: int) -> Mask:
        weights = self._values.weights
        moved, other_moved = weights - origin, self._other_values.weights - other_origin
        has_matrices = any(name in self._one.optimizer.lower() for name in _MATRIX_OPTIMIZERS)
        movement = np.maximum(np.maximum(_typical(moved), _typical(other_moved)), abs(moved))
        # Each step rounds the weights at random, and a decay's factor in the same direction every time.
        rounding = (2 * self._rounding * math.sqrt(steps) + _FLOAT32_ROUNDING * steps) * abs(weights)
        allowed = (_SAME_MATRIX_MOVEMENT if has_matrices else _SAME_MOVEMENT) * movement + rounding
        return _often(abs(moved - other_moved) > allowed)

    def _settings(self, groups: Iterable[tuple[int, int]]) -> Iterator[str]:
        one, other = self._one, self._other
        if one.optimizer != other.optimizer and _TELLING_SETTINGS & ({*one.setting_names} ^ {*other.setting_names}):
            yield self._contrast("the optimizer", one.optimizer, other.optimizer)
        named = set()
        for group, other_group in groups:
            theirs = dict(zip(other.setting_names, other.settings[other_group].tolist(), strict=True))
            for name, first in zip(one.setting_names, one.settings[group].tolist(), strict=True):
                second = theirs.get(name, math.nan)
                if abs(first - second) > _SAME_SETTING * abs(first) + _NEGLIGIBLE_SETTING and name not in named:
                    named.add(name)
                    yield self._contrast(f"the optimizer's {name}", f"{first:.6g}", f"{second:.6g}")

    def _weights(self, verb: str, which: Mask) -> Iterator[str]:
        if which.any():
            row, count = self._rows[which][0], which.sum()
            group = self._one.groups[row]
            yield (
                f"the weights of {count} parameter{'s' * int(count != 1)} {verb} on ranks {self._one.rank} and "
                f"{self._other.rank}, first one of shape {self._one.shapes[row]} in parameter group {group}"
            )


def _by_shape(sample: Sample) -> dict[tuple[str, int], int]:
    """Rows by shape and turn, so that a tensor which only one rank has does not displace all after it."""
    seen: Counter[str] = Counter()
    rows = {}
    for row, shape in enumerate(sample.shapes):
        rows[shape, seen[shape]] = row
        seen[shape] += 1
    return rows


def _counters_of_shards(sample: Sample) -> Array:
    counters: Array = sample.counters[np.array([sample.sharded[group] for group in sample.groups], bool)]
    return counters


def _typical(rows: Array) -> Array:
    means: Array = abs(rows).mean(axis=1, keepdims=True)
    return means


def _is_telling(gradients: Array) -> Mask:
    distinct = (np.diff(np.sort(abs(gradients), axis=1), axis=1, prepend=0) > 0).sum(axis=1)
    is_telling: Mask = np.isfinite(gradients).all(axis=1) & (distinct >= MIN_DISTINCT)
    return is_telling


def _often(elements: Mask) -> Mask:
    """Rounding can flip the odd update of an optimizer that follows signs."""
    often: Mask = elements.sum(axis=1) > WIDTH // 4
    return often
