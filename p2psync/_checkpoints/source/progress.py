"""How far training had come at a save. Its contents are asked first, since `last.ckpt` has no telling name."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from p2psync._checkpoints.formats import torch_file
from p2psync._checkpoints.layout import Kind
from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.lookout import Progress
from p2psync._checkpoints.source.naming import Count
from p2psync._checkpoints.source.read import Checkpoint
from p2psync._checkpoints.source.saves import TRAINER_MARK, Save

_STEP_KEYS = ("global_step", "global_steps", "step", "iter_num", "iteration", "iter", "num_updates")
# What these call a step may be a batch within one.
_OTHER_STEPS = re.compile(r"random_states|rng_state|sampler|scaler|dl_state")
# In a pickle: the key, its place in the memo, and a number of one, two or four bytes.
_PICKLED_STEP = re.compile(rb"(?s)[\x0b\x0c]\0\0\0global_steps?(?:q.|r....)(?:K(.)|M(..)|J(....))")


def progress_of(save: Save, checkpoint: Checkpoint) -> Progress:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        file = checkpoint.files[TRAINER_MARK]
        if save.mark or file.modified >= save.finished:  # beside a final model, it may be an earlier run's
            state = json.loads(file.read(0, file.size))
            if (step := _whole_number(state["global_step"])) is not None:
                return Progress(Count("step", step), [json.dumps(entry) for entry in state.get("log_history", ())])
    return Progress(next(filter(None, _counts(save, checkpoint)), None))


def _counts(save: Save, checkpoint: Checkpoint) -> Iterator[Count | None]:
    """The most trustworthy first."""
    paths = sorted(save.parts.keys() & checkpoint.files.keys(), key=lambda path: -save.parts[path].modified)
    paths = [path for path in paths if not _OTHER_STEPS.search(path)]
    held = (checkpoint.weights if path in checkpoint.layout.shards else checkpoint.others.get(path) for path in paths)
    states = [state for state in held if isinstance(state, Mapping)]
    yield from (_count("step", state.get(key)) for key in _STEP_KEYS for state in states)
    for path in paths:
        is_pickle = checkpoint.layout.files[path].kind is Kind.PICKLE
        if is_pickle and (found := _PICKLED_STEP.search(torch_file.pickle_of(checkpoint.files[path]))):
            yield Count("step", int.from_bytes(found[1] or found[2] or found[3], "little"))
    stated = naming.stated_count(save.name) or naming.stated_count(save.twin)
    yield stated if stated and stated.unit == "step" else None
    for state in states:
        yield from map(_steps_taken, [state, *state.values()])
    yield from (_count("epoch", state.get("epoch")) for state in states)
    yield stated
    yield None if naming.is_run(save.name) else naming.bare_count(save.name)


def _steps_taken(optimizer: Any) -> Count | None:
    """Adam and its kin count them for each parameter."""
    if not (isinstance(optimizer, Mapping) and "param_groups" in optimizer):
        return None
    state = optimizer.get("state")
    first = next(iter(state.values()), None) if isinstance(state, Mapping) else None
    return _count("step", first.get("step")) if isinstance(first, Mapping) else None


def _count(unit: str, value: object) -> Count | None:
    return None if (number := _whole_number(value)) is None else Count(unit, number)


def _whole_number(value: object) -> int | None:
    if isinstance(value, torch.Tensor) and value.shape == () and not value.is_meta:
        value = value.item()
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53 and value == int(value):
        return int(value)
    return None
