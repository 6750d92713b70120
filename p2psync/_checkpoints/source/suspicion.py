"""Whether a save may be unfinished, or a mix of two. No I/O and no clock: a killed save stays suspect for good."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from p2psync._checkpoints import names
from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.saves import (
    ACCELERATE_MARK,
    DEEPSPEED_MARK,
    SECOND_NS,
    TOGETHER_NS,
    TRAINER_MARK,
    Listing,
    Save,
    Stamp,
    writing_ns,
)
from p2psync._text import printable

# A model without its optimizer, in half the precision, is still larger than this share of its checkpoint.
_BY_PRODUCT_SHARE = 0.1


@dataclass(frozen=True)
class Habit:
    """What the saves of a series have been like."""

    name: str
    finished: int
    parts: Listing
    """Of the last one that was whole."""
    needs: frozenset[str] = frozenset()
    """The roles that it wrote, and that the next is expected to write."""
    regular: frozenset[str] = frozenset()
    """Those of them that the one before it wrote too."""
    tried: Listing = field(default_factory=dict)
    """What has been written since, by a save that was not whole."""
    doubted: bool = False
    """No whole one has been seen yet, and `parts` is what was found."""


def judge(save: Save, habit: Habit | None) -> tuple[str, Habit | None]:
    """What is wrong with a save, as the rest of a sentence, or nothing. And the habit that the next is judged by."""
    if any(map(naming.is_temporary, save.base.split("/"))):
        return "has a temporary name", habit
    if flaw := against_its_marks(save, habit):
        return flaw, habit
    if save.mark:
        marked = {**save.parts, save.mark: save.files[save.mark]}
        return "", Habit(save.name, save.finished, marked, frozenset([save.mark]), frozenset([save.mark]))
    if all(map(naming.is_state, save.parts)):
        return "has training state and no model", habit
    return _against_itself(save) if habit is None else _against_the_last(save, habit)


def falls_short(save: Save, later: Habit) -> str:
    """What an earlier save lacks, by the habit of those that came after it. It may have been cut short too."""
    blank = Habit("", 0, dict.fromkeys(later.parts, Stamp(0, 0)), later.needs, later.regular)
    return judge(save, blank)[0]


def by_products(saves: Collection[Save]) -> dict[str, str]:
    """Of the saves that are tensors written beside a run's checkpoints, each name with the rest of a sentence."""

    def size(save: Save) -> int:
        return sum(stamp.size for stamp in save.weights.values())

    def is_of_training(save: Save) -> bool:
        return bool(save.mark or naming.numbers(save.name)) or any(map(naming.is_essential, save.parts))

    if (largest := max(filter(is_of_training, saves), key=size, default=None)) is None:
        return {}
    most, roles = size(largest) * _BY_PRODUCT_SHARE, _roles(largest.weights)
    return {
        save.name: f"is far smaller than {printable(largest.name) or 'the checkpoint'}, so it is taken for a result of "
        "training. If it is a checkpoint, put that word in its name"
        for save in saves
        if size(save) < most and not (save.mark or roles & _roles(save.weights))
        if not any(naming.says_checkpoint(save.base + path) for path in save.weights)
    }


def follows_at_once(save: Save, earlier: Save) -> bool:
    first = min(save.parts.values(), key=lambda stamp: stamp.modified)
    return earlier.finished <= first.modified and not _is_pause(earlier.finished, first)


def mix_in(save: Save) -> str:
    """For a folder that was never watched. It may be a copy, or have gained an export, so only a long pause counts.

    That is a pause among the files of one role, or between the training state and the model that is nearest to it.
    """
    state = [path for path in save.files if path == save.mark or (path in save.parts and naming.is_state(path))]
    groups = list(_by_role(save.parts.keys() - state).values())
    if state and groups:
        end = max(save.files[path].modified for path in state)
        min(groups, key=lambda paths: min(abs(save.files[path].modified - end) for path in paths)).extend(state)
    stale = {path for paths in groups for path in _before_a_pause({one: save.files[one] for one in paths})}
    return _mixed(stale) if stale else ""


def against_its_marks(save: Save, habit: Habit | None) -> str:
    files = save.files
    if save.mark and save.mark not in files:
        return f"is not named in {DEEPSPEED_MARK}" if save.mark == DEEPSPEED_MARK else f"has no {save.mark} yet"
    for mark, stamp in files.items():
        folder, name = posixpath.split(mark)
        if mark == save.mark:
            covered = save.before_the_mark
        elif name == ".metadata":
            covered = [path for path in files if path.endswith(".distcp") and posixpath.dirname(path) == folder]
        elif names.is_index(mark):
            whole = naming.role(mark.partition(".index.")[0])
            covered = [path for path in save.parts if naming.is_shard(path) and naming.role(path) == whole]
        else:
            continue
        grace = SECOND_NS if mark == TRAINER_MARK else 0  # a callback may save an adapter once more, straight away
        late = {path for path in covered if files[path].modified > stamp.modified + grace}
        if habit is not None and mark == save.mark and habit.parts.get(mark) == stamp:
            late |= {path for path in covered if habit.parts.get(path, files[path]) != files[path]}
        if late and not (names.is_index(mark) and len(late) == len(covered)):
            return (
                f"may be a mix of two saves: {names.listed(late)} changed after {printable(mark)}, which is written "
                f"last. If it is whole, touch {printable(mark)}"
            )
    return ""


def _against_itself(save: Save) -> tuple[str, Habit]:
    """With nothing to go by, a long pause between two files shows that they are of different saves."""
    models = sorted((path for path in save.parts if not naming.is_essential(path)), key=lambda p: save.parts[p][::-1])
    bound = {*models[-1:], *(path for path in save.parts if naming.is_essential(path) or naming.is_shard(path))}
    stale = _before_a_pause({path: save.parts[path] for path in bound})
    needs = _roles(bound | (save.parts.keys() - _before_a_pause(save.parts)))
    return _mixed(stale) if stale else "", Habit(save.name, save.finished, save.parts, needs, doubted=bool(stale))


def _before_a_pause(parts: Listing) -> set[str]:
    ordered = sorted(parts, key=lambda path: parts[path].modified)
    stale: set[str] = set()
    for count, (earlier, later) in enumerate(itertools.pairwise(parts[path] for path in ordered), 1):
        if _is_pause(earlier.modified, later):
            stale = set(ordered[:count])
    return stale


def _is_pause(since: int, file: Stamp) -> bool:
    return file.modified - since > TOGETHER_NS + writing_ns(file.size)


def _against_the_last(save: Save, habit: Habit) -> tuple[str, Habit]:
    now, before = _by_role(save.parts), _by_role(habit.parts)
    ends = {role: max(habit.parts[path].modified for path in paths) for role, paths in before.items()}
    if habit.finished > save.finished:  # a clock was wrong
        ends = {}
    new = {
        path: stamp
        for path, stamp in save.parts.items()
        if (habit.parts[path] != stamp if path in habit.parts else stamp.modified >= ends.get(naming.role(path), 0))
    }
    if habit.doubted and not _against_itself(save)[0]:
        habit = dataclasses.replace(habit, needs=frozenset(), doubted=False)
    written = _roles(new)
    if not (habit.doubted or written & habit.needs):
        if habit.parts.items() <= save.parts.items():  # the same save, perhaps with more files
            needs = habit.needs | written
            return "", dataclasses.replace(habit, name=save.name, finished=save.finished, parts=save.parts, needs=needs)
        if new and not habit.needs & {*now, TRAINER_MARK, ACCELERATE_MARK}:  # a program with other names
            return _against_itself(save)

    def is_short(role: str) -> bool:
        """Shards say themselves how many they are."""
        counted = role in now and not any(map(naming.is_shard, now[role] + before.get(role, [])))
        return role not in now or (counted and len(now[role]) < len(before.get(role, ())))

    awaited = set(habit.needs)
    if _is_second_try(new, habit.tried):  # so a file that was seen only once is not saved each time
        sure = {role for role, paths in before.items() if len(paths) > 1 or naming.is_essential(paths[0])}
        awaited &= habit.regular | sure
    waiting = dataclasses.replace(habit, tried=habit.tried if _is_second_try(new, habit.tried) else new)
    if lacking := [role for role in awaited if is_short(role)]:
        return (
            f"lacks {names.listed(lacking)}, which the save before it had. If the job no longer writes that, give "
            "--exclude for it"
        ), waiting
    stale = {path for role in awaited | written for path in now[role] if path not in new}
    if all(map(naming.is_essential, new)):
        stale |= {path for path in save.parts.keys() - new if naming.role(path) in habit.needs}
    if stale := stale or _left_behind(save, habit):
        return _mixed(stale), waiting
    if not written <= habit.needs and (flaw := _against_itself(save)[0]):
        return flaw, dataclasses.replace(_against_itself(save)[1], regular=habit.regular)
    return "", Habit(save.name, save.finished, save.parts, written, written & habit.needs)


def _is_second_try(new: Listing, tried: Listing) -> bool:
    """Whether a file has been written to its end twice since the last whole save. One that grows has not."""
    earlier = {naming.role(path): stamp for path, stamp in tried.items()}
    return any(
        stamp not in tried.values() and abs(stamp.size - old.size) <= old.size / 100
        for path, stamp in new.items()
        if (old := earlier.get(naming.role(path)))
    )


def _left_behind(save: Save, habit: Habit) -> set[str]:
    """Saves in place may have gone unseen. One that broke off ends in another file than usual, after a longer time."""
    parts = {path: stamp for path, stamp in save.parts.items() if naming.role(path) in habit.needs}
    usual = {path: stamp for path, stamp in habit.parts.items() if naming.role(path) in habit.needs}
    if habit.doubted or not (parts and usual):
        return set()
    first, end = min(at.modified for at in usual.values()), max(at.modified for at in usual.values())
    closing = _roles(path for path, stamp in usual.items() if stamp.modified == end)
    newest = max(stamp.modified for stamp in parts.values())
    if any(stamp.modified == newest and naming.role(path) in closing for path, stamp in parts.items()):
        return set()
    since = newest - 2 * (end - first) - SECOND_NS
    return {path for path, stamp in parts.items() if stamp.modified < since} if parts.keys() & usual else set()


def _mixed(stale: Collection[str]) -> str:
    return (
        f"may be a mix of two saves: {names.listed(stale)} may be left from an earlier one. The next save mends that. "
        "If you know it to be whole, touch its files, or give --exclude for what is no part of it"
    )


def _roles(paths: Iterable[str]) -> frozenset[str]:
    return frozenset(map(naming.role, paths))


def _by_role(paths: Iterable[str]) -> dict[str, list[str]]:
    roles = collections.defaultdict(list)
    for path in paths:
        roles[naming.role(path)].append(path)
    return dict(roles)
