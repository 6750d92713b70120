"""Which checkpoints of a shared folder are whole, and what follows from that. No I/O, and it is given the time.

Names and marks cannot show that another machine has yet to write its part. Training can: once the ranks of every
machine have gone on to their next gradients, and each machine has told what it wrote until then, a save is over.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.saves import DEEPSPEED_MARK, Save, Stamp, find_saves
from p2psync._checkpoints.source.suspicion import Habit, against_its_marks, judge
from p2psync.distributed._share.index import FILE, FOLDER, LINK, Version, View, parents

# Where training does not vouch for a save, it must look whole and stay as it is for this long.
QUIET_S = 5.0
# A file that each rank writes for itself. Megatron's and DeepSpeed's `mp_rank` counts something else.
_OF_A_RANK = re.compile(r"(?:rng_state|random_states|(?<!mp_)rank)[=_-]?(\d+)")
_NAMED_FOLDER = re.compile(r"(.*/)?(checkpoint|ckpt)[^/]*\d[^/]*/|((.*/)?(checkpoint|ckpt)s?/)?(step|epoch)[=_-]?\d+/")
_BEGUN_BY_TRAINER = re.compile(r"(.*/)?checkpoint-\d+/((adapter_)?config\.json|model\.safetensors)")
_GENERATOR = re.compile(r"(.*/)?checkpoint-\d+/rng_state_\d+\.pth")


@dataclass(frozen=True)
class Checkpoint:
    save: Save
    files: View
    """With the logs and whatever else lies beside it."""
    core: View
    """The files without which it is another checkpoint, or none."""
    has_weights: bool = True

    @property
    def name(self) -> str:
        return self.save.name

    @functools.cached_property
    def identity(self) -> frozenset[object]:
        return frozenset((path, version.order, version.digest) for path, version in self.core.items())

    @functools.cached_property
    def moment(self) -> frozenset[object]:
        """The same while only such files as `best.pt` change."""
        return frozenset((path, self.core[self.save.base + path].order) for path in self.save.parts)

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.save.parts.values())

    def is_like(self, other: Checkpoint) -> bool:
        """Whether a script could resume from it in place of the other. A model without its optimizer is too small."""
        return self.save.series == other.save.series or 2 * self.size >= other.size

    def replaces(self, other: Checkpoint) -> bool:
        return self.save.finished > other.save.finished and self.is_like(other)

    @property
    def step(self) -> int:
        return max(version.step for version in self.core.values())


class Rollback(NamedTuple):
    remains: View
    """To be set aside."""
    restored: View


def checkpoints_in(view: View) -> dict[str, Checkpoint]:
    files = {path: it for path, it in view.items() if it.kind == FILE and it.path == path}
    tags = {path: it.text for path, it in files.items() if posixpath.basename(path) == DEEPSPEED_MARK}
    found = {}
    for save in find_saves({path: Stamp(it.size, it.order) for path, it in files.items()}, tags):
        own = {save.base + path: files[save.base + path] for path in save.files}
        has_own_folder = save.name == save.base.rstrip("/") and naming.numbers(save.name)
        core = own if has_own_folder else [save.base + path for path in (*save.weights, save.mark)]
        found[save.name] = Checkpoint(save, own, {path: own[path] for path in core if path in own})
    return found | dict(_known_by_name(files, {path for it in found.values() for path in it.core}))


def _known_by_name(files: View, taken: Collection[str]) -> Iterator[tuple[str, Checkpoint]]:
    """Such as `checkpoint-10`, with its state in files that are not known as weights."""
    in_use, folders = {above for path in taken for above in parents(path)}, defaultdict[str, dict[str, Version]](dict)
    for path, version in files.items():
        if (found := _NAMED_FOLDER.match(path)) and found[0][:-1] not in in_use:
            folders[found[0]][path] = version
    for base, own in folders.items():
        if not all(map(_comes_before_weights, own)):
            stamps = {path.removeprefix(base): Stamp(it.size, it.order) for path, it in own.items()}
            save = Save(base[:-1], base, naming.role(base), stamps, stamps)
            yield save.name, Checkpoint(save, own, own, has_weights=False)


def _comes_before_weights(path: str) -> bool:
    return path.endswith(("config.json", "README.md", "training_args.bin")) or naming.is_temporary(path)


def may_be_overwritten(path: str) -> bool:
    """Whether it is a file of weights that the next save may write over, since no step is in its name."""
    return naming.holds_weights(path) and not any(map(naming.stated_count, path.split("/")))


def late_parts(view: View) -> list[Version]:
    """Trainer's rank 0 may delete a checkpoint before another rank's generator reaches it. This is what is left."""
    files = {path for path, it in view.items() if it.kind != FOLDER}
    late = {path for path in files if view[path].step >= 0 and _GENERATOR.fullmatch(path)}
    folders = {posixpath.dirname(path) for path in late} - {it for path in files - late for it in parents(path)}
    return [version for path, version in view.items() if path in folders or posixpath.dirname(path) in folders]


class Ledger:
    def __init__(self, ranks: int, flaw_in_files: Callable[[Checkpoint], str]) -> None:
        """`flaw_in_files` looks into a checkpoint that training has not vouched for."""
        self.whole: dict[str, Checkpoint] = {}
        """By name, as each last was. One that has left the folder stays until there is a later one."""
        self.present: dict[str, Checkpoint] = {}
        self._view: View = {}
        self.first_step = 0
        """The count of reductions goes on from one start of the ranks to the next. Theirs begins here."""
        self._ranks, self._flaw_in_files = ranks, flaw_in_files
        self._damaged: dict[str, frozenset[object]] = {}
        self._habits: dict[str, Habit] = {}
        self._unsettled: dict[str, tuple[frozenset[object], float]] = {}

    def begin(self, view: View) -> None:
        """The ranks are about to start, on a folder whose checkpoints are taken as they are."""
        self.first_step = 1 + max((version.step for version in view.values()), default=-1)
        self.review(view, self.first_step, 0)

    def review(self, view: View, passed: int, now: float, *, is_writing: bool = False) -> bool:
        """Every machine has told what it wrote before its reduction number `passed`. Some may have a save open.

        Returns whether anything has changed.
        """
        if has_changed := view is not self._view:
            self._view, self.present = view, checkpoints_in(view)
            earlier, self._unsettled = self._unsettled, {}
            for name, checkpoint in self.present.items():
                if self._is_known(checkpoint):
                    continue
                identity, since = earlier.get(name, (None, now))
                self._unsettled[name] = checkpoint.identity, since if identity == checkpoint.identity else now
        for checkpoint in _oldest_first(self.present[name] for name in self._unsettled):
            is_quiet = not is_writing and now - self._unsettled[checkpoint.name][1] >= QUIET_S
            is_vouched = checkpoint.step < passed and not _may_be_under_way(checkpoint)
            if is_vouched or (is_quiet and not (self._doubt(checkpoint) or self._is_damaged(checkpoint))):
                self._accept(checkpoint)
                del self._unsettled[checkpoint.name]
                has_changed = True
        for name in self.whole.keys() - self.present.keys():
            if self.is_replaced(self.whole[name]):
                del self.whole[name]
        return has_changed

    def _accept(self, checkpoint: Checkpoint) -> None:
        self.whole[checkpoint.name] = checkpoint
        if not self.is_replaced(checkpoint):  # or else it may be half deleted
            self._learn_from(checkpoint)

    def _learn_from(self, checkpoint: Checkpoint) -> None:
        if habit := judge(checkpoint.save, None)[1]:
            self._habits[checkpoint.save.series] = habit

    def _is_known(self, checkpoint: Checkpoint) -> bool:
        return (whole := self.whole.get(checkpoint.name)) is not None and whole.identity == checkpoint.identity

    def is_replaced(self, checkpoint: Checkpoint) -> bool:
        return any(other.replaces(checkpoint) for other in self.whole.values())

    def _doubt(self, checkpoint: Checkpoint) -> str:
        habit = self._habits.get(checkpoint.save.series)
        if habit and not checkpoint.has_weights:
            sizes = {naming.role(path): stamp.size for path, stamp in checkpoint.save.parts.items()}
            if any(sizes.get(naming.role(path), -1) < stamp.size // 2 for path, stamp in habit.parts.items()):
                return "has less than the one before"
        if habit is None and self._begins_like_trainers(checkpoint):
            return "may be the beginning of Trainer's first"
        flaw = _flaw_by_marks(checkpoint) or judge(checkpoint.save, habit)[0]
        return flaw or self._lacking_ranks(checkpoint) or self._mixed_steps(checkpoint)

    def _begins_like_trainers(self, checkpoint: Checkpoint) -> bool:
        """Trainer writes its mark before it begins the next save."""
        save = checkpoint.save
        if save.mark or not any(map(_BEGUN_BY_TRAINER.fullmatch, checkpoint.core)):
            return False
        return not any(it.save.series == save.series and it.replaces(checkpoint) for it in self.present.values())

    def _mixed_steps(self, checkpoint: Checkpoint) -> str:
        """Saves in place may have gone unseen, so that every part is new and yet they are not of one save."""
        earlier = self.whole[checkpoint.name].core if checkpoint.name in self.whole else {}
        parts = {path: checkpoint.core[path] for path in (checkpoint.save.base + it for it in checkpoint.save.parts)}
        new = [it for path, it in parts.items() if may_be_overwritten(path) and earlier.get(path) != it]
        is_mixed = bool(new) and max(it.low_step for it in new) > min(it.high_step for it in new)
        return "has parts from before and after a step" if is_mixed else ""

    def _is_damaged(self, checkpoint: Checkpoint) -> bool:
        """A rank that is killed closes its file too."""
        if self._damaged.get(checkpoint.name) != checkpoint.identity and self._flaw_in_files(checkpoint):
            self._damaged[checkpoint.name] = checkpoint.identity
        return self._damaged.get(checkpoint.name) == checkpoint.identity

    def _lacking_ranks(self, checkpoint: Checkpoint) -> str:
        ranks = defaultdict(set)
        for path in checkpoint.core:
            if found := _OF_A_RANK.search(path):
                ranks[naming.role(path)].add(int(found[1]))
        return "lacks a rank's file" if any(len(each) < self._ranks for each in ranks.values()) else ""

    @property
    def unsettled(self) -> list[Checkpoint]:
        """Those that are not known to be whole, though their marks have nothing against them."""
        return [it for name in self._unsettled if not _may_be_under_way(it := self.present[name])]

    def held_back(self, deleted: Collection[str]) -> set[str]:
        """Those of these deletions that must not spread yet, as no later checkpoint is whole."""
        held = set[str]()
        for checkpoint in self.present.values():
            if not (self.is_replaced(checkpoint) or _is_temporary(checkpoint)) and checkpoint.core.keys() & deleted:
                held |= checkpoint.files.keys() & deleted
        return held | ({parent for path in held for parent in parents(path)} & set(deleted))

    def rollback(self, is_kept: Callable[[Version], bool], since: int = 0) -> Rollback:
        """What takes the folder that was last reviewed back to its last whole checkpoint.

        `is_kept` says whether a version can still be had. With `since`, all that is
        known of the job that failed is that it began at that time.
        """
        news = {
            path: version
            for path, version in self._view.items()
            if (version.order >= since if since else version.step >= self.first_step)
        }
        sound, remains = list[Checkpoint](), dict[str, Version]()
        for checkpoint in _oldest_first(self.present.values()):
            earlier = {} if since or checkpoint.name not in self.whole else self.whole[checkpoint.name].core
            unproven = {path: it for path, it in checkpoint.core.items() if path in news and earlier.get(path) != it}
            doubt = _flaw_by_marks if since else self._doubt
            if unproven and (doubt(checkpoint) or self._is_damaged(checkpoint)):
                remains |= unproven
            else:
                sound.append(checkpoint)
                if unproven:
                    self._learn_from(checkpoint)
        needed = {path for checkpoint in sound for path in checkpoint.core}
        remains = {path: version for path, version in remains.items() if path not in needed}
        last = max((checkpoint.save.finished for checkpoint in sound), default=-1)
        restored: dict[str, Version] = {}
        for whole in () if since else _oldest_first(self.whole.values()):
            is_spoilt = whole.name in self.present and self.present[whole.name] not in sound
            if (is_spoilt or not any(it.name == whole.name or it.replaces(whole) for it in sound)) and all(
                map(is_kept, whole.core.values())
            ):
                # What lies beside it, such as a file with its step, goes back with it.
                restored |= {path: it for path, it in whole.files.items() if path not in needed and is_kept(it)}
        remains |= self._begun_folders(news, remains, {*needed, *restored}, last)
        restored = {path: version for path, version in restored.items() if self._view.get(path) != version}
        remains |= {path: self._view[path] for path in restored.keys() & self._view.keys()}
        return Rollback(remains | self._links_into(remains.keys() - restored.keys()), restored)

    def _begun_folders(self, news: View, remains: View, kept: Collection[str], after: int) -> dict[str, Version]:
        """A script takes the folder with the highest number for its checkpoint, however little is in it."""

        def above(paths: Iterable[str]) -> set[str]:
            return {parent for path in paths for parent in parents(path)}

        in_use, spoilt = above([*kept, *self._view.keys() - news.keys()]), above(remains)
        filled = above(path for path, version in self._view.items() if version.kind != FOLDER and path not in remains)
        roles = {naming.role(name) for name in self.whole}

        def is_begun(path: str, folder: Version) -> bool:
            if path in in_use or not naming.numbers(path) or naming.is_run(path):
                return path not in in_use and path in spoilt and path not in filled
            is_named_so = naming.role(path) in roles or naming.says_checkpoint(posixpath.basename(path))
            return path in spoilt or (folder.order > after and (is_named_so or path not in filled))

        begun = {path for path, version in news.items() if version.kind == FOLDER and is_begun(path, version)}
        return {path: it for path, it in self._view.items() if path in begun or not begun.isdisjoint(parents(path))}

    def _links_into(self, gone: Collection[str]) -> dict[str, Version]:
        def target(path: str, link: Version) -> str:
            return posixpath.normpath(posixpath.join(posixpath.dirname(path), link.text))

        return {path: it for path, it in self._view.items() if it.kind == LINK and target(path, it) in gone}


def _oldest_first(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    return sorted(checkpoints, key=lambda it: it.save.finished)


def _is_temporary(checkpoint: Checkpoint) -> bool:
    return any(map(naming.is_temporary, checkpoint.save.base.split("/")))


def _may_be_under_way(checkpoint: Checkpoint) -> bool:
    """Though training has gone on, as a thread can save meanwhile. Trainer, Accelerate and DeepSpeed use none.

    So their marks need not come last: a callback may add to a checkpoint. One with no mark is a late or a last part.
    """
    save = checkpoint.save
    if save.mark and not _is_temporary(checkpoint):
        return save.mark != DEEPSPEED_MARK and save.mark not in save.files
    return bool(_flaw_by_marks(checkpoint))


def _flaw_by_marks(checkpoint: Checkpoint) -> str:
    if _is_temporary(checkpoint):
        return "has a temporary name"
    files = checkpoint.save.files
    if any(path.endswith(".distcp") for path in files) and not any(path.endswith(".metadata") for path in files):
        return "has no .metadata yet"
    return against_its_marks(checkpoint.save, None)
