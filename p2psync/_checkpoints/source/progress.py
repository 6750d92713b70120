"""How far training had come at a save. Its contents are asked first, since `last.ckpt` has no telling name."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import torch_outline
from p2psync._checkpoints.formats.stored import Stored
from p2psync._checkpoints.formats.tensors import named
from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.lineage import Sample
from p2psync._checkpoints.source.lookout import Progress
from p2psync._checkpoints.source.naming import Count
from p2psync._checkpoints.source.read import Checkpoint
from p2psync._checkpoints.source.saves import TRAINER_MARK, Save
from p2psync._format.dtypes import BY_NAME
from p2psync._store.files.held import HeldFile

_STEP_KEYS = ("global_step", "global_steps", "step", "iter_num", "iteration", "iter", "num_updates")
# What these call a step may be a batch within one.
_OTHER_STEPS = re.compile(r"random_states|rng_state|sampler|scaler|dl_state")
# In a pickle: the key, its place in the memo, and a number of one, two or four bytes.
_PICKLED_STEP = re.compile(rb"(?s)[\x0b\x0c]\0\0\0global_steps?(?:q.|r....)(?:K(.)|M(..)|J(....))")
_SAMPLED_TENSORS, _SAMPLED_VALUES = 16, 256
_FLOATS = ("bfloat16", "float16", "float32", "float64")


def progress_of(save: Save, checkpoint: Checkpoint) -> Progress:
    sample = _sample(save, checkpoint)
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        file = checkpoint.files[TRAINER_MARK]
        if save.mark or file.modified >= save.finished:  # beside a final model, it may be an earlier run's
            state = json.loads(file.read(0, file.size))
            if (step := _whole_number(state["global_step"])) is not None:
                history = [json.dumps(entry) for entry in state.get("log_history", ())]
                return Progress(Count("step", step), history, sample)
    return Progress(next(filter(None, _counts(save, checkpoint)), None), (), sample)


def _sample(save: Save, checkpoint: Checkpoint) -> Sample:
    """From the middle of some matrices, the same in each save. Vectors such as norms are alike in any two runs."""
    paths = sorted((path for path in save.parts if not naming.is_state(path)), key=lambda p: (naming.role(p), p))
    tensors = [
        (tensor, checkpoint.files[path])
        for path in paths
        if path in checkpoint.examined
        for tensor in _weights_in(checkpoint.examined[path].state)
    ]
    tensors = [(tensor, file) for tensor, file in tensors if len(tensor.shape) > 1] or tensors
    picked = tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]
    return np.concatenate([np.empty(0), *(_middle(tensor, file) for tensor, file in picked)])


def _weights_in(state: object) -> Iterator[Stored]:
    """Not an optimizer's moments, which it keeps under `state` and a number."""
    dense = (tensor for tensor in named(state) if tensor.span and not tensor.strided and tensor.dtype in _FLOATS)
    return (tensor for tensor in dense if not re.search(r"(^|\.)state\.\d+\.", tensor.name))


def _middle(tensor: Stored, file: HeldFile) -> Sample:
    width = BY_NAME[tensor.dtype].itemsize
    span = tensor.span[max(0, len(tensor.span) // width - _SAMPLED_VALUES) // 2 * width :][: _SAMPLED_VALUES * width]
    data = file.read(span.start, len(span))
    with np.errstate(invalid="ignore"):
        if tensor.dtype == "bfloat16":
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return np.frombuffer(data, tensor.dtype).astype(np.float64)


def _counts(save: Save, checkpoint: Checkpoint) -> Iterator[Count | None]:
    """The most trustworthy first."""
    paths = sorted(save.parts.keys() & checkpoint.files.keys(), key=lambda path: -save.parts[path].modified)
    paths = [path for path in paths if not _OTHER_STEPS.search(path)]
    states = {path: state for path in paths if isinstance(state := checkpoint.examined[path].state, Mapping)}

    def count(unit: str, value: object, path: str) -> Count | None:
        if isinstance(value, Stored) and not value.shape and value.span and value.dtype in (*_FLOATS, "int32", "int64"):
            value = float(_middle(value, checkpoint.files[path])[0])
        return None if (number := _whole_number(value)) is None else Count(unit, number)

    yield from (count("step", state.get(key), path) for key in _STEP_KEYS for path, state in states.items())
    for path in paths:
        is_pickle = checkpoint.examined[path].kind is Kind.PICKLE
        if is_pickle and (found := _PICKLED_STEP.search(torch_outline.pickle_of(checkpoint.files[path]))):
            yield Count("step", int.from_bytes(found[1] or found[2] or found[3], "little"))
    stated = naming.stated_count(save.name) or naming.stated_count(save.twin)
    yield stated if stated and stated.unit == "step" else None
    for path, state in states.items():
        yield from (count("step", _steps_taken(inner), path) for inner in [state, *state.values()])
    yield from (count("epoch", state.get("epoch"), path) for path, state in states.items())
    yield stated
    yield None if naming.is_run(save.name) else naming.bare_count(save.name)


def _steps_taken(optimizer: Any) -> object:
    """Adam and its kin count them for each parameter."""
    if not (isinstance(optimizer, Mapping) and "param_groups" in optimizer):
        return None
    state = optimizer.get("state")
    first = next(iter(state.values()), None) if isinstance(state, Mapping) else None
    return first.get("step") if isinstance(first, Mapping) else None


def _whole_number(value: object) -> int | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53 and value == int(value):
        return int(value)
    return None
