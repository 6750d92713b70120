"""Which files of a training run's folder were saved together. It works on a listing, and does no I/O."""

from __future__ import annotations

import collections
import functools
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._checkpoints import names
from p2psync._checkpoints.source import naming

# Files whose names do not tie them are taken for one save only if they were written within this time.
TOGETHER_NS = 60 * 10**9
SECOND_NS = 10**9
# No disk that holds checkpoints is slower, so a longer wait for a file was not spent on writing it.
_SLOWEST_BYTES_PER_S = 10e6
TRAINER_MARK, ACCELERATE_MARK, DEEPSPEED_MARK = "trainer_state.json", "random_states_0.pkl", "latest"
# What Trainer and Accelerate write before their mark. A callback may add other files after it.
_BEFORE_THE_MARK = re.compile(r"(pytorch_model|adapter_model|model|optimizer|scheduler)[^/]*$|global_step|.*_fsdp")
# These list the sub-folders of one model, for diffusers and sentence-transformers.
_PIPELINE_INDEXES = ("model_index.json", "modules.json")
# No trainer saves this deep, and the search below recurses.
_MAX_DEPTH = 32
# So many of the last numbered saves are given the settings beside them. A data set may have very many of both.
_WITH_SETTINGS = 64


class Stamp(NamedTuple):
    size: int
    modified: int
    """In nanoseconds."""


Listing = Mapping[str, Stamp]


def writing_ns(size: int) -> float:
    """The longest that it can take."""
    return size / _SLOWEST_BYTES_PER_S * SECOND_NS


@dataclass(frozen=True)
class Save:
    """Files that make one checkpoint, if their writer got to the end."""

    name: str
    """For messages: its folder, or its first file."""
    base: str
    """The folder that its paths start from: empty, or with a closing slash."""
    series: str
    """The same for the saves that follow one another."""
    files: Listing
    parts: Listing
    """The weights and the training state, which must all be of one moment."""
    mark: str = ""
    """The file that its framework writes last, if that is known. It may be absent yet."""
    twin: str = ""
    """For `last.ckpt`, the file that was written just before it, whose name may tell the step."""
    along: Listing = field(default_factory=dict)
    """For a final model, the files of the checkpoint that was saved just before it."""

    @functools.cached_property
    def weights(self) -> Listing:
        """The parts, and such files as `best.pt` beside them."""
        return {path: stamp for path, stamp in self.files.items() if path in self.parts or naming.holds_weights(path)}

    @property
    def before_the_mark(self) -> list[str]:
        return [path for path in self.parts if self.mark == DEEPSPEED_MARK or _BEFORE_THE_MARK.match(path)]

    @functools.cached_property
    def finished(self) -> int:
        """Or else when it broke off."""
        paths = [self.mark, *self.before_the_mark] if self.mark in self.files else self.weights
        return max(self.files[path].modified for path in paths)

    @property
    def only_file(self) -> str:
        """The file that is the checkpoint by itself, if there is one."""
        beside = self.weights.keys() - self.parts.keys()
        if len(self.parts) != 1 or not all(naming.is_last(path) or naming.is_occasional(path) for path in beside):
            return ""
        return max([*self.parts, *filter(naming.is_last, beside)], key=lambda path: self.files[path].modified)


@dataclass
class _Tree:
    files: dict[str, Stamp] = field(default_factory=dict)
    folders: dict[str, _Tree] = field(default_factory=dict)

    @functools.cached_property
    def has_weights(self) -> bool:
        return any(map(naming.holds_weights, self.files)) or any(sub.has_weights for sub in self.folders.values())

    @property
    def is_deepspeed_step(self) -> bool:
        return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in self.files)

    def listing(self, without: Collection[str] = ()) -> dict[str, Stamp]:
        inner = ((name, sub.listing()) for name, sub in self.folders.items() if name not in without)
        return self.files | {f"{name}/{path}": stamp for name, files in inner for path, stamp in files.items()}


def find_saves(listing: Listing, tags: Mapping[str, str]) -> list[Save]:
    """`tags` has the text of each file that is named `latest`, in which DeepSpeed names its last step."""
    root = _Tree()
    for path, stamp in listing.items():
        *folders, name = path.split("/")
        if name.endswith((".tmp", ".part", ".incomplete")) or len(folders) > _MAX_DEPTH:
            continue
        tree = root
        for folder in folders:
            tree = tree.folders.get(folder) or tree.folders.setdefault(folder, _Tree())
        tree.files[name] = stamp
    return list(_saves_in(root, "", tags))


def _saves_in(tree: _Tree, base: str, tags: Mapping[str, str]) -> Iterator[Save]:
    mark = _mark_of(tree, base)
    is_one = bool(mark or naming.stated_count(base) or ".metadata" in tree.files)
    steps = [] if mark else [name for name, sub in tree.folders.items() if sub.is_deepspeed_step]
    for name in steps:
        yield _deepspeed(tree, base, name, tags.get(base + DEEPSPEED_MARK) == name)
    apart = [name for name in tree.folders if name not in steps and _stands_apart(tree, name, strictly=is_one)]
    for name in apart:
        yield from _saves_in(tree.folders[name], f"{base}{name}/", tags)
    left_out = {*steps, *apart}
    if left_out and not (is_one or tree.files.keys() & _PIPELINE_INDEXES):  # a run's folder, with its logs and samples
        left_out |= {name for name, sub in tree.folders.items() if not (sub.has_weights or "token" in name)}
    files = tree.listing(left_out)
    weights = [path for path in files if naming.holds_weights(path)]
    homes = {path.partition("/")[0] for path in weights}
    is_wrapper = len(homes) == 1 and not (is_one or _is_numbered(base) or tree.files.keys() & _PIPELINE_INDEXES)
    if is_wrapper and (home := homes.pop()) in tree.folders:
        yield from _saves_in(tree.folders[home], f"{base}{home}/", tags)
    elif is_one and weights:
        yield _whole_folder(base, files, mark)
    elif weights:
        yield from _loose(base, files, weights)


def _mark_of(tree: _Tree, base: str) -> str:
    """Trainer also leaves a `trainer_state.json` beside a final model, where it marks nothing."""
    numbered = bool(re.fullmatch(r"checkpoint[-_]\d+", posixpath.basename(base.rstrip("/"))))
    has_rng = any(name.startswith("rng_state") for name in tree.files)
    if TRAINER_MARK in tree.files and (numbered or has_rng):
        return TRAINER_MARK
    if ACCELERATE_MARK in tree.files:
        return ACCELERATE_MARK
    if numbered and ("training_args.bin" in tree.files or "rng_state.pth" in tree.files):
        return TRAINER_MARK
    sharded = any("_fsdp" in name or sub.is_deepspeed_step for name, sub in tree.folders.items())
    if numbered and (sharded or "optimizer.bin" in tree.files) and DEEPSPEED_MARK not in tree.files:
        return TRAINER_MARK if "-" in posixpath.basename(base.rstrip("/")) else ACCELERATE_MARK
    return ""


def _is_numbered(folder: str) -> bool:
    return bool(naming.numbers(folder)) and not naming.is_run(folder)


def _stands_apart(parent: _Tree, name: str, *, strictly: bool) -> bool:
    """Whether a sub-folder holds saves of its own, and not a part of its parent's, as `unet` or `optimizer` does."""
    tree = parent.folders[name]
    if not tree.has_weights or tree.is_deepspeed_step:
        return False
    if naming.stated_count(name) or naming.is_temporary(name):
        return True
    if strictly:
        return False
    if naming.is_last(name) or naming.is_occasional(name) or naming.is_run(name) or _mark_of(tree, name):
        return True
    if parent.files.keys() & _PIPELINE_INDEXES:
        return False
    if naming.numbers(name):
        return True
    weights = [file for file in tree.files if naming.holds_weights(file) and not file.endswith(".distcp")]
    return any(file.endswith(".ckpt") or naming.numbers(file) for file in weights) or any(
        sub.is_deepspeed_step or _stands_apart(tree, inner, strictly=False) for inner, sub in tree.folders.items()
    )


def _deepspeed(tree: _Tree, base: str, step: str, is_latest: bool) -> Save:
    parts = {f"{step}/{path}": stamp for path, stamp in tree.folders[step].listing().items()}
    beside = {name: tree.files[name] for name in (DEEPSPEED_MARK, "zero_to_fp32.py") if name in tree.files}
    return Save(
        base + step, base, _series(base) + "deepspeed", parts | (beside if is_latest else {}), parts, DEEPSPEED_MARK
    )


def _series(base: str) -> str:
    above, name = posixpath.split(base.rstrip("/"))
    return posixpath.join(above, naming.role(name), "") if _is_numbered(base) else base


def _whole_folder(base: str, files: Listing, mark: str = "") -> Save:
    # The index of a distributed checkpoint stands for its files, whose number may change.
    weights = [path for path in files if naming.holds_weights(path) or posixpath.basename(path) == ".metadata"]
    parts = [path for path in weights if not (path.endswith(".distcp") or naming.is_occasional(path))] or weights
    return Save(base.rstrip("/"), base, _series(base), files, {path: files[path] for path in parts}, mark)


def _loose(base: str, files: Listing, weights: list[str]) -> Iterator[Save]:
    """The saves of a folder that may hold several, side by side."""
    top = [path for path in weights if "/" not in path]
    alone = [path for path in top if path.endswith(".ckpt")]  # Lightning puts everything in one file
    if any(naming.is_essential(path) and "=" not in path for path in alone):
        alone = []
    alone.sort(key=lambda path: (files[path].modified, naming.is_last(path)))
    for before, path in zip(["", *alone], alone, strict=False):
        is_twin = before and naming.is_last(path) and files[path].modified - files[before].modified < TOGETHER_NS
        only = {path: files[path]}
        yield Save(base + path, base, base + "*.ckpt", only, only, twin=before if is_twin else "")
    # A step that was saved twice may have two names, with two losses in them. The later one counts.
    top.sort(key=lambda path: files[path].modified)
    latest = {(naming.without_score(path), naming.numbers(path)): path for path in top}
    taken = {*alone, *(set(top) - set(latest.values()))}
    groups = _by_number({path: files[path] for path in files.keys() - taken if "/" not in path})
    taken.update(*groups)
    rest = {path: stamp for path, stamp in files.items() if path not in taken}
    plain = {path: rest[path] for path in weights if path in rest}
    if not groups:
        yield from [_whole_folder(base, rest)] if plain else []
        return
    settings = {
        path: stamp
        for path, stamp in rest.items()
        if "/" not in path and names.is_description(path) and not naming.numbers(path)
    }
    usual = {path: stamp for path, stamp in plain.items() if not naming.is_occasional(path)}
    # An optimizer.pt that is overwritten each time belongs to the last model, and leaves the others without one.
    shared = usual if all(map(naming.is_essential, usual)) else {}
    end = max(stamp.modified for path, stamp in groups[-1].items() if naming.holds_weights(path))
    is_simple = bool(shared) or len(usual) <= 1
    near = {path: stamp for path, stamp in plain.items() if is_simple and abs(stamp.modified - end) <= TOGETHER_NS}
    for number, group in enumerate(groups[-1:] if shared else groups, 1):
        own = {path: stamp for path, stamp in group.items() if naming.holds_weights(path)}
        name = min(own, key=lambda path: (naming.is_essential(path), path))
        is_recent = number > len(groups) - _WITH_SETTINGS
        beside = settings | near if group is groups[-1] else settings if is_recent else {}
        yield Save(base + name, base, base + "#", beside | group | shared, own | shared)
    if plain.keys() - near.keys() - shared.keys():
        yield _whole_folder(base, {path: stamp for path, stamp in rest.items() if path not in shared})


def _by_number(files: Listing) -> list[dict[str, Stamp]]:
    """The files that bear one number, for each number that weights bear. The one that was written last comes last."""
    weights = [path for path in files if naming.holds_weights(path) and not naming.is_shard(path)]
    counts = {(naming.role(path), naming.numbers(path, glued=True)) for path in weights}
    glued = len({role for role, _ in counts}) < len(counts)
    by_last, ranks = collections.defaultdict(list), _of_ranks({path: files[path] for path in weights}, glued)
    for path in files:
        if path not in ranks and (found := naming.numbers(path, glued=glued)):
            by_last[found[-1]].append((path, found))
    groups: dict[tuple[str, ...], dict[str, Stamp]] = collections.defaultdict(dict)
    for members in by_last.values():
        kinds = {(naming.role(path), found) for path, found in members if naming.holds_weights(path)}
        repeats = len({role for role, _ in kinds}) < len(kinds)  # as in epoch1_batch500.pt and epoch2_batch500.pt
        for path, found in members:
            groups[found if repeats else found[-1:]][path] = files[path]
    ends = {
        key: max(times)
        for key, group in groups.items()
        if (times := [stamp.modified for path, stamp in group.items() if naming.holds_weights(path)])
    }
    return [groups[key] for key in sorted(ends, key=lambda key: (ends[key], list(map(float, key))))]


def _of_ranks(weights: Listing, glued: bool) -> set[str]:
    """Such as `model_0.pt` and `model_1.pt`, if they were written at once. A save in place may be half way through."""
    by_role, found = collections.defaultdict[str, list[str]](list), set[str]()
    for path in sorted(weights, key=lambda path: weights[path].modified):
        if not naming.stated_count(path):
            by_role[naming.role(path)].append(path)
    for paths in by_role.values():
        numbers, counting = (
            [naming.numbers(path, glued=glued) for path in paths],
            [(str(n),) for n in range(len(paths))],
        )
        if len(paths) > 1 and set(numbers) == set(counting):
            moments = [weights[paths[0]].modified]
            for size, modified in map(weights.__getitem__, paths):
                moments += [modified] * (modified - moments[-1] > min(SECOND_NS + writing_ns(size), TOGETHER_NS))
            if len(moments) == 1 or (len(moments) == 2 and numbers != counting[:2]):
                found.update(paths)
    return found
