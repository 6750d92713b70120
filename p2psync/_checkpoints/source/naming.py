"""What the name of a file or a folder says about the save that it belongs to. No name decides which save is newest."""

from __future__ import annotations

import functools
import posixpath
import re
from typing import NamedTuple

from p2psync._checkpoints import names

_SHARD = re.compile(r"-\d+-of-\d+")
# Numbers that count no saves: a rank, a score, a version.
_RANK = re.compile(r"(?<![a-z])(?:rank|shard|part|gpu|worker|tp|pp|dp|mp)[=_-]?\d+|consolidated\.\d+")
_SCORE = re.compile(
    r"(?<![a-z])(?:loss|acc|accuracy|ppl|fid|score|reward|lr|seed|v)[=_-]?-?\d+(?:\.\d+)?(?:e-?\d+)?"
    r"|(?<![\d.])-?\d+\.\d+(?:e-?\d+)?"
)
_STEP = re.compile(r"(?<![a-z])(?:(?:global)?steps?|iter(?:ation)?|checkpoint|ckpt)[=_-]?(\d+)(?![\d.]*\d)")
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[=_-]?(\d+)")
_FREE = re.compile(r"(?<![a-z\d])\d+(?![a-z\d])")
_STATE = re.compile(r"optim(?!ized|al|um)|sched|scaler|random_states|(?<![a-z])(?:opt|rng)(?![a-z]|[_-][\d.]+[bm])")
_MODEL = re.compile(r"model|weights|(?<![a-z])with(?![a-z])")
_CHECKPOINT = re.compile(r"model|weights|ch?kpt|checkpoint|adapter|lora|embed")
_RESULTS = re.compile(r"(?<![a-z])(?:sample|pred|prediction|output|logit|latent|activation|image|metric)s?(?![a-z])")
_TEMPORARY = re.compile(r"^tmp|[._-]tmp(?![a-z])|(?<![a-z])temp(?![a-z]|[=_-]?\d\.)")
_RUN = re.compile(r"(?<![a-z])(?:run|version|exp|experiment|trial|seed|fold|job)(?![a-z])")
# Larger numbers are dates or times, which go on rising when a run starts over.
_MAX_BARE_STEP = 10**7


class Count(NamedTuple):
    """How far training had come. Only counts of one unit can be compared."""

    unit: str
    value: int


def _words(path: str) -> str:
    return posixpath.basename(path.rstrip("/")).lower()


def _counting(path: str) -> str:
    return _SCORE.sub("_", _RANK.sub("_", _SHARD.sub("", _words(path))))


@functools.lru_cache(1 << 16)
def role(path: str) -> str:
    """What stays the same from save to save: `optimizer_#.pt`. The shards of a model have the role of the whole."""
    return re.sub(r"(?:(?<=[=_])-)?\d+(?:\.\d+)?(?:e-?\d+)?", "#", _SHARD.sub("", path))


@functools.lru_cache(1 << 16)
def numbers(path: str, *, glued: bool = False) -> tuple[str, ...]:
    """Those that may tell its save from others. The last is the likeliest. `glued` reads `net7.pt` as a count too."""
    name = _counting(path)
    counted = _EPOCH.findall(name) + _STEP.findall(name)
    found = _FREE.findall(name) + counted or re.findall(r"\d+", name) * glued
    scores = (number for score in _SCORE.findall(_words(path)) for number in re.findall(r"\d+(?:\.\d+)?", score))
    return tuple(number.lstrip("0") or "0" for number in found) or tuple(scores)


def without_score(path: str) -> str:
    return _SCORE.sub("", path)


def stated_count(path: str) -> Count | None:
    """What a name such as `step_100.pt` or `epoch=3.ckpt` says in words."""
    for unit, pattern in (("step", _STEP), ("epoch", _EPOCH)):
        found = pattern.search(_counting(path))
        if found and int(found[1]) < (_MAX_BARE_STEP if found[0].startswith("c") else 2**53):
            return Count(unit, int(found[1]))
    return None


def bare_count(path: str) -> Count | None:
    """The one number of a name such as `model_100.pt`."""
    found = _FREE.findall(_counting(path))
    return Count("step", int(found[0])) if len(found) == 1 and int(found[0]) < _MAX_BARE_STEP else None


@functools.lru_cache(1 << 16)
def holds_weights(path: str) -> bool:
    name = _words(path)
    if _TEMPORARY.search(name) or (_RESULTS.match(name) and not says_checkpoint(name)):
        return False
    if names.is_torch_weights(name) or names.is_other_weights(name):
        return True
    if names.is_pickle(name) or name.endswith((".tar", ".torch", ".chkpt")):
        return bool(re.search(r"model|ch?kpt|checkpoint|param|state|network|snapshot|optim", name))
    return False


def says_checkpoint(path: str) -> bool:
    return bool(_CHECKPOINT.search(path.lower())) or is_essential(path) or is_occasional(path) or is_last(path)


def is_temporary(path: str) -> bool:
    return bool(_TEMPORARY.search(_words(path)))


def is_shard(path: str) -> bool:
    return bool(_SHARD.search(path))


def is_state(path: str) -> bool:
    """An optimizer's, a scheduler's or a generator's state, which is of no use without its model."""
    return any(_STATE.search(name) and not _MODEL.search(name) for name in path.lower().split("/")[-2:])


def is_essential(path: str) -> bool:
    """A file that is surely saved with its model each time."""
    lower = path.lower()
    return bool(_STATE.search(lower) or re.search(r"(?<![a-z])ema(?![a-z])|\.metadata$", lower) or _RANK.search(lower))


def is_occasional(path: str) -> bool:
    """Such as `best.pt`, which is saved only now and then."""
    return bool(re.search(r"(?<![a-z])(?:best|final)", path.lower()))


def is_last(path: str) -> bool:
    return bool(re.search(r"(?<![a-z])(?:last|latest|final)", _words(path)))


def is_run(folder: str) -> bool:
    """Such as `version_1` or `seed42`, whose number counts runs."""
    return bool(_RUN.search(_words(folder)))
