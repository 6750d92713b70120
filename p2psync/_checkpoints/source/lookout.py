"""Which save to offer, and what to say of the newer ones. It does no I/O, and is given the time."""

from __future__ import annotations

import dataclasses
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from p2psync._checkpoints import names
from p2psync._checkpoints.contents import SAVES, Origin
from p2psync._checkpoints.source.lineage import Sample, Trail, Verdict, extended
from p2psync._checkpoints.source.naming import Count
from p2psync._checkpoints.source.saves import TOGETHER_NS, Listing, Save
from p2psync._checkpoints.source.suspicion import Habit, by_products, falls_short, follows_at_once, judge
from p2psync._text import printable

# Where several processes save, the file that marks the end may come a little before the last of the others.
SETTLE_S = 1.0
# A save that is being written is nothing to report, unless that holds up the backup for this long.
_PATIENCE_S = 60.0
# A save that is this much smaller than the last has lost something, such as its optimizer.
_SHRUNK = 0.9


class Progress(NamedTuple):
    """What a save's contents say about its run."""

    reached: Count | None = None
    history: Sequence[object] = ()
    """Trainer's log, to which a run only adds."""
    sample: Sample = np.empty(0)
    """Of its weights."""


@dataclass
class Memory:
    """What outlives a restart of `serve`."""

    source: str = field(default_factory=lambda: secrets.token_hex(8))
    finished: float = 0.0
    habits: dict[str, Habit] = field(default_factory=dict)


class _Offer(NamedTuple):
    save: Save
    progress: Progress
    origin: Origin


class Lookout:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.newer: list[str] = []
        """A sentence for each save that is newer than the one on offer."""
        self._saves: list[Save] = []
        self._newest: dict[str, Save] = {}  # of each series
        self._verdicts: dict[str, tuple[str, Habit | None]] = {}
        self._seen: dict[int, float] = {}
        self._still: dict[str, tuple[Listing, float]] = {}
        self._refused: dict[str, tuple[Listing, str]] = {}
        self._offer: _Offer | None = None
        # It starts over with `serve`, as the job may have. The follower then keeps the furthest from before.
        self._trail: Trail = ()
        self._withdrawn = False
        self._busy_since: float | None = None

    def candidates(self, saves: list[Save], now: float) -> Iterator[Save]:
        """The saves to try, newest first. `accept` one and stop, or `refuse` it. `now` is by the wall clock."""
        self._take_in(saves, now)
        self.newer, busy = [], None
        for save in self._saves:
            if not self._is_news(save):
                continue
            flaw, habit = self._verdicts[save.name]
            if now - self._still[save.name][1] < SETTLE_S and (flaw or not self._needs_no_wait(save)):
                busy = busy or save
                continue
            if flaw:
                self.newer.append(f"{_shown(save)} {flaw}.")
                if habit is not None and save is self._newest[save.series]:
                    self.memory.habits[save.series] = habit
                continue
            if self._refused.get(save.name, [None])[0] != save.files:
                yield self._with_its_checkpoint(save)
            files, problem = self._refused.get(save.name, (None, ""))
            if files == save.files:
                self.newer.append(f"{_shown(save)}: {problem}")
        self._busy_since = None if busy is None else min(now, now if self._busy_since is None else self._busy_since)
        if busy is not None and self._busy_since is not None and now - self._busy_since >= _PATIENCE_S:
            self.newer.append(f"{_shown(busy)} keeps changing. It must stay as it is for {SETTLE_S:g} s.")

    def refuse(self, save: Save, problem: str) -> None:
        self._refused[save.name] = save.files, problem

    def withdraw(self) -> None:
        """The offer can no longer be served, so what is whole now is wanted, though it be no newer."""
        self._withdrawn = True

    def origin(self, save: Save, progress: Progress) -> Origin:
        last, memory = self._offer, self.memory
        point = self._trail_to(save, progress)[-1]
        unit, value = progress.reached or (SAVES, point.saves)
        goes_on = last is not None and self._continues(last, save, progress, point.verdict)
        return Origin(
            name=save.name,
            source=memory.source,
            run=last.origin.run if last and goes_on else secrets.token_hex(8),
            finished=max(self._finished(save), last.origin.finished if last and not self._withdrawn else 0.0),
            unit=unit,
            reached=value,
            only_file=save.only_file,
        )

    def accept(self, save: Save, progress: Progress, origin: Origin) -> None:
        self._trail = self._trail_to(save, progress)
        self._offer, self._withdrawn, self._busy_since = _Offer(save, progress, origin), False, None
        self.memory.finished = max(self.memory.finished, origin.finished)
        habit, kept = self._verdicts[save.name][1], self.memory.habits.get(save.series)
        is_newest = save.name == self._newest[save.series].name
        if habit is not None and (is_newest or kept is None or kept.finished < habit.finished):
            self.memory.habits[save.series] = habit

    def _with_its_checkpoint(self, save: Save) -> Save:
        """A final model leaves a follower no time to fetch the last checkpoint, which has the optimizer."""
        inner = (one for one in self._saves if one.mark and one.base != save.base and one.base.startswith(save.base))
        last = next((one for one in inner if not self._verdicts[one.name][0]), None)
        if last is None or save.mark or save.only_file.endswith(".ckpt") or not follows_at_once(save, last):
            return save
        folder = last.base.removeprefix(save.base)
        return dataclasses.replace(save, along={folder + path: stamp for path, stamp in last.files.items()})

    def _trail_to(self, save: Save, progress: Progress) -> Trail:
        is_same = self._offer is not None and self._offer.save.parts.items() <= save.parts.items()
        return self._trail if is_same else extended(self._trail, progress.sample)

    def _take_in(self, saves: list[Save], now: float) -> None:
        if self.memory.finished > now + SETTLE_S:  # the clock was set back, so times before and after do not compare
            self.memory.source, self.memory.finished = Memory().source, 0.0
            if (last := self._offer) is not None:
                self._offer = last._replace(origin=last.origin._replace(finished=now, run=secrets.token_hex(8)))
        self._seen = {save.finished: min(now, self._seen.get(save.finished, now)) for save in saves}
        ranked = sorted(saves, key=self._rank, reverse=True)
        still = {}
        for save in ranked:
            watched = save.weights if self._offer is None or save.weights != self._offer.save.weights else _told(save)
            before, since = self._still.get(save.name, (None, now))
            still[save.name] = watched, min(since, now) if before == watched else now
        self._still = still
        self._refused = {name: refusal for name, refusal in self._refused.items() if name in still}
        self._saves, self._verdicts = ranked, {name: (why, None) for name, why in by_products(ranked).items()}
        ranked = [save for save in ranked if save.name not in self._verdicts]
        self._newest = {save.series: save for save in reversed(ranked)}
        habits: dict[str, Habit | None] = {}
        remembered = dict(self.memory.habits)
        for save in reversed(ranked):
            kept = remembered.get(save.series)
            if kept is not None and (save.finished > kept.finished or save.name == kept.name):
                habits[save.series] = remembered.pop(save.series)
            flaw, habit = judge(save, habits.get(save.series))
            if not flaw and save.series in remembered:
                flaw = falls_short(save, remembered[save.series])
            self._verdicts[save.name], habits[save.series] = (flaw, habit), habit

    def _finished(self, save: Save) -> float:
        """A time that lies ahead would outrank every save to come."""
        return min(save.finished / 1e9, self._seen[save.finished])

    def _rank(self, save: Save) -> tuple[float, int, list[int], str]:
        return self._finished(save), save.finished, _numbers(save), save.name

    def _is_news(self, save: Save) -> bool:
        if self._offer is None or self._withdrawn:
            return True
        last = self._offer.save
        if save.name == last.name:
            return _has_more(save, last)
        if (save.finished, sorted(save.weights.values())) == (last.finished, sorted(last.weights.values())):
            # A link to it, or a new name. But a coarse clock may give the next save the same time.
            return save.series == last.series and _numbers(save) > _numbers(last) > []
        return self._rank(save)[:3] > (self._offer.origin.finished, last.finished, _numbers(last))

    def _needs_no_wait(self, save: Save) -> bool:
        """One process writes it, and its files show by their ends that they are whole. Only the newest is safe."""
        if save is not self._saves[0] or (self._offer is not None and self._offer.save.weights == save.weights):
            return False
        known = save.series in self.memory.habits or save.series.endswith(".ckpt")
        single = len(save.weights) == 1 and names.format_of(save.only_file) is names.Format.TORCH
        return (bool(save.mark) and "rng_state.pth" in save.files) or (single and known)

    def _continues(self, last: _Offer, save: Save, progress: Progress, weights: Verdict) -> bool:
        """Whether this save is known to be the last one's, or a later one of its run that has all that it had."""
        old, count = last.save, last.progress.reached
        if old.base == save.base and old.weights.items() <= save.weights.items():
            return True
        if old.series != save.series or weights is Verdict.BREAKS:
            return False
        if sum(stamp.size for stamp in save.parts.values()) < _SHRUNK * sum(at.size for at in old.parts.values()):
            return False
        if list(progress.history[: len(last.progress.history)]) != list(last.progress.history):
            return False
        if count is None or progress.reached is None or count.unit != progress.reached.unit:
            return count == progress.reached and weights is Verdict.GOES_ON
        # Such as last.ckpt, which follows the file of its step.
        is_twin = save.finished - old.finished < TOGETHER_NS and any(old.parts == one.parts for one in self._saves)
        return progress.reached.value > count.value or (progress.reached == count and is_twin)


def _numbers(save: Save) -> list[int]:
    return list(map(int, re.findall(r"\d+", save.name)))


def _has_more(save: Save, before: Save) -> bool:
    """Whether a change is worth reading it again. Rotation only takes files away, and logs and samples never end."""
    told = _told(save)
    for path, stamp in save.files.items() - before.files.items():
        with_it = stamp.modified < save.finished + TOGETHER_NS
        is_added, is_told = path not in before.files, path in told
        if path in save.weights or (is_added and is_told) or (with_it and (is_added or is_told)):
            return True
    return False


def _told(save: Save) -> Listing:
    """The files that a program may load."""
    return {
        path: stamp
        for path, stamp in save.files.items()
        if path in save.weights or names.is_description(path) or names.format_of(path) or names.is_pickle(path)
    }


def _shown(save: Save) -> str:
    return printable(save.name) or "The folder itself"
