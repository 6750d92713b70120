"""How far training had come at a save. Its contents are asked first, since `last.ckpt` has no telling name."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from p2psync._checkpoints.formats import torch_file
from p2psync._checkpoints.layout import Kind
from p2psync._checkpoints.source import naming
from p2psync._checkpoints.source.lineage import Sample
from p2psync._checkpoints.source.lookout import Progress
from p2psync._checkpoints.source.naming import Count
from p2psync._checkpoints.source.read import Checkpoint
from p2psync._checkpoints.source.saves import TRAINER_MARK, Save

_STEP_KEYS = ("global_step", "global_steps", "step", "iter_num", "iteration", "iter", "num_updates")
# What these call a step may be a batch within one.
_OTHER_STEPS = re.compile(r"random_states|rng_state|sampler|scaler|dl_state")
# In a pickle: the key, its place in the memo, and a number of one, two or four bytes.
_PICKLED_STEP = re.compile(rb"(?s)[\x0b\x0c]\0\0\0global_steps?(?:q.|r....)(?:K(.)|M(..)|J(....))")
_SAMPLED_TENSORS, _SAMPLED_VALUES = 16, 256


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


def _state_in(path: str, checkpoint: Checkpoint) -> object:
    return checkpoint.weights if path in checkpoint.layout.shards else checkpoint.others.get(path)


def _sample(save: Save, checkpoint: Checkpoint) -> Sample:
    """From the middle of some matrices, the same in each save. Vectors such as norms are alike in any two runs."""
    paths = sorted((path for path in save.parts if not naming.is_state(path)), key=lambda p: (naming.role(p), p))
    states = {id(state): state for state in (_state_in(path, checkpoint) for path in paths)}
    tensors = list(_weights_in(list(states.values())))
    tensors = [tensor for tensor in tensors if tensor.ndim > 1] or tensors
    picked = (tensor.view(-1) for tensor in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1])
    middles = (flat[max(0, len(flat) - _SAMPLED_VALUES) // 2 :][:_SAMPLED_VALUES] for flat in picked)
    return np.concatenate([np.empty(0), *(_read(middle, checkpoint).double().numpy() for middle in middles)])


def _weights_in(state: object) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        is_plain = state.layout is torch.strided and state.is_cpu and not state.is_nested and state.is_contiguous()
        if is_plain and state.is_floating_point() and state.element_size() > 1 and state.numel():
            yield state.detach()
    elif isinstance(state, list | tuple) or (isinstance(state, Mapping) and "param_groups" not in state):
        for inner in state.values() if isinstance(state, Mapping) else state:
            yield from _weights_in(inner)


def _read(tensor: torch.Tensor, checkpoint: Checkpoint) -> torch.Tensor:
    """Through its file, since to touch the view of a file that has just been truncated would kill the process."""
    for file in checkpoint.files.values():
        if (start := file.address) is not None and 0 <= tensor.data_ptr() - start < file.size:
            data = bytearray(file.read(tensor.data_ptr() - start, tensor.nbytes))
            return torch.frombuffer(data, dtype=tensor.dtype)
    return tensor


def _counts(save: Save, checkpoint: Checkpoint) -> Iterator[Count | None]:
    """The most trustworthy first."""
    paths = sorted(save.parts.keys() & checkpoint.files.keys(), key=lambda path: -save.parts[path].modified)
    paths = [path for path in paths if not _OTHER_STEPS.search(path)]
    states = [state for path in paths if isinstance(state := _state_in(path, checkpoint), Mapping)]

    def count(unit: str, value: object) -> Count | None:
        if isinstance(value, torch.Tensor) and value.shape == () and value.is_cpu:
            value = _read(value, checkpoint).item()
        return None if (number := _whole_number(value)) is None else Count(unit, number)

    yield from (count("step", state.get(key)) for key in _STEP_KEYS for state in states)
    for path in paths:
        is_pickle = checkpoint.layout.files[path].kind is Kind.PICKLE
        if is_pickle and (found := _PICKLED_STEP.search(torch_file.pickle_of(checkpoint.files[path]))):
            yield Count("step", int.from_bytes(found[1] or found[2] or found[3], "little"))
    stated = naming.stated_count(save.name) or naming.stated_count(save.twin)
    yield stated if stated and stated.unit == "step" else None
    for state in states:
        yield from (count("step", _steps_taken(inner)) for inner in [state, *state.values()])
    yield from (count("epoch", state.get("epoch")) for state in states)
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
