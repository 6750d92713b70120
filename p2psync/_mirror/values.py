"""A checkpoint's values as states, for a program, and for a receiver that saves them anew.

Each is made only when it is first asked for, so a donor imports torch only then, and only for torch's own files.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from p2psync import _torch
from p2psync._checkpoints.contents import Kind
from p2psync._errors import NoStateError
from p2psync._format import manifest
from p2psync._format.dtypes import BY_NAME, UINT8
from p2psync._format.slots import Run
from p2psync._mirror.layout import VALUES, WEIGHTS
from p2psync._options import DEFAULT_NAME
from p2psync._store.files.extents import Extent, Extents
from p2psync._store.files.held import Changed, HeldFile
from p2psync._store.files.snapshot import Draft
from p2psync._text import printable

if TYPE_CHECKING:
    from p2psync._checkpoints.source.read import Checkpoint

# What torch may load is a setting of the whole process.
_loading = threading.Lock()


def drafts(checkpoint: Checkpoint, name: str, version: bytes) -> dict[str, Callable[[], Draft]]:
    """By the names of the states. `version` is that of the files' bytes, and ties these to one layout."""
    torch_files = [path for path, kind in checkpoint.contents.kinds.items() if kind is Kind.TORCH]
    states: dict[str, Callable[[], object]] = {DEFAULT_NAME: lambda: state_of(checkpoint)}
    if torch_files:
        states[f"{name}.{VALUES}"] = lambda: {"of": version, "files": {it: _load(it, checkpoint) for it in torch_files}}
    if checkpoint.contents.shards:
        states[f"{name}.{WEIGHTS}"] = lambda: {"of": version, "weights": state_of(checkpoint)}
    return {name: functools.partial(_draft, state, checkpoint) for name, state in states.items()}


def state_of(checkpoint: Checkpoint) -> Any:
    """What `load_state_dict` or `torch.load` would deal in. With no main weights, the files that need no trust."""
    shards = [_load(path, checkpoint) for path in checkpoint.contents.shards]
    if shards:
        return shards[0] if len(shards) == 1 else {key: value for shard in shards for key, value in shard.items()}
    return {path: _load(path, checkpoint) for path, found in checkpoint.examined.items() if not found.kind.needs_trust}


def _load(path: str, checkpoint: Checkpoint) -> Any:
    file, found = checkpoint.files[path], checkpoint.examined[path]
    if found.kind is Kind.SAFETENSORS:
        return {name: Run(BY_NAME[it.dtype], it.shape, (file, it.span.start)) for name, it in found.state.items()}
    if found.kind is not Kind.TORCH:
        return [Run(UINT8, (file.size,), (file, 0))]
    _torch.require(f"reading the values in {printable(path)}")
    from p2psync._checkpoints.formats import torch_file

    with _loading:
        return torch_file.read(file)


def _draft(state: Callable[[], object], checkpoint: Checkpoint) -> Draft:
    try:
        head, bounds, placed = manifest.draft(state())
        extents = [_extent(run, start) for run, start in placed.runs if run.nbytes]
        if placed.tensors.tensors:
            from p2psync._checkpoints.formats import torch_places

            extents += torch_places.locate(placed.tensors, list(checkpoint.files.values()))
            for file in checkpoint.files.values():  # some tensors were copied through its view
                if file.address is not None and file.has_changed:
                    raise Changed(file.path)
    except Changed:
        raise
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise NoStateError(
            f"the checkpoint's values cannot be read there ({printable(error).rstrip('.')}). "
            "Its files can be had as they are, with p2psync fetch --trust"
        ) from None
    return Draft(head, bounds, placed.dtypes(), Extents(extents))


def _extent(run: Run, start: int) -> Extent[HeldFile]:
    file, offset = (HeldFile.in_memory(run.source), 0) if isinstance(run.source, memoryview) else run.source
    return Extent(start, run.nbytes, file, offset)
