"""From a file or a folder to the states that are served."""

from __future__ import annotations

import dataclasses
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from p2psync import _limits
from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.formats import pieces, safetensors_file
from p2psync._checkpoints.layout import Entry, Kind, Layout
from p2psync._checkpoints.source.completeness import Completeness
from p2psync._checkpoints.source.examine import Examined, Unusable, examine
from p2psync._checkpoints.source.folder import Folder, open_folder
from p2psync._checkpoints.source.saves import Stamp, find_saves
from p2psync._checkpoints.source.secret import secret_in
from p2psync._checkpoints.source.suspicion import mix_in
from p2psync._store.files.held import Changed, HeldFile
from p2psync._text import printable

# Where a folder holds several sets of weights, the one that `from_pretrained` would pick.
_PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_KINDS: dict[names.Format | None, Kind] = {names.Format.SAFETENSORS: Kind.SAFETENSORS, names.Format.TORCH: Kind.TORCH}
_CONFIGURATION = re.compile(r"((adapter|generation|tokenizer|(pre)?processor)_)?config\.json|trainer_state\.json")
# A checkpoint is copied if it takes at most this share of the memory that is available.
EASY_SHARE = 0.5
# Small files are copied in any case, up to this much in all: logs and settings are often rewritten.
_SMALL_FILE_BYTES, _SMALL_FILES_BYTES = 1 << 20, 32 << 20


@dataclass(frozen=True)
class Checkpoint:
    """A layout with its contents, whose tensors lie over the views of `files`."""

    layout: Layout
    weights: Any
    """What `load_state_dict` or `torch.load` would deal in, with all shards merged."""
    others: dict[str, Any]
    """For the rest of the files that need no trust, by path: the state in a file of weights, or else the pieces."""
    raw: dict[str, Any] = field(default_factory=dict)
    """The pieces of each torch file, pickle and piece of code."""
    files: dict[str, HeldFile] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)
    """For each file that is not shared because of a secret, what kind that is."""

    @property
    def is_on_disk(self) -> bool:
        return any(file.copy is None for file in self.files.values())


def read_checkpoint(
    path: Path, *, exclude: Sequence[str] = (), secrets: Sequence[str] = (), share: float = EASY_SHARE
) -> Checkpoint:
    checkpoint = read_folder(folder := open_folder(path, exclude, secrets), share)
    _refuse_a_mix(folder, checkpoint)
    return checkpoint


def _refuse_a_mix(folder: Folder, checkpoint: Checkpoint) -> None:
    """The times of a hub's files tell only when each was downloaded."""
    if {".gitattributes", ".cache/"} & set(folder.left_out):
        return
    own = {path: file for path, file in checkpoint.files.items() if not (folder.root / path).is_symlink()}
    saves = find_saves({path: Stamp(file.size, file.modified) for path, file in own.items()}, {})
    if (newest := max(saves, key=lambda save: save.finished, default=None)) and (flaw := mix_in(newest)):
        raise CheckpointError(f"{folder.show(newest.name)} {flaw}.")


def read_folder(folder: Folder, share: float) -> Checkpoint:
    """It is copied to memory if it takes at most this share of what is available."""
    fits = sum(file.size for file in folder.files.values()) <= share * _limits.memory_available()
    room = _SMALL_FILES_BYTES
    good: dict[str, Examined] = {}
    withheld = {}
    bad = {path: Unusable(problem) for path, problem in folder.unreadable.items()}
    for path, file in folder.files.items():
        try:
            if fits or file.size <= min(_SMALL_FILE_BYTES, room):
                room -= file.size
                file.copy_to_memory()
            found = examine(path, file)
            if path not in folder.asked_for and (secret := secret_in(path, file, found)):
                withheld[path] = secret
                # A copy without its weights or its configuration would be of no use.
                essential = found.has_tensors or _is_configuration(path, folder)
                remedy = f"Take that out, or give --share-secret {printable(shlex.quote(path))}"
                raise Unusable(f"holds {secret}. {remedy}", begun=essential)
            good[path] = found
        except Unusable as problem:
            bad[path] = Unusable(str(problem), begun=problem.begun or folder.is_file)
        except Changed:
            changing = "is being written, or cannot be read. Wait until it is whole"
            bad[path] = Unusable(changing, begun=folder.is_file or names.is_torch_weights(path))
    completeness = Completeness(folder, good, bad, withheld)
    try:
        completeness.check()
        _check_is_checkpoint(folder, good)
        return dataclasses.replace(_as_states(folder, good, completeness), withheld=withheld)
    except Changed:
        raise CheckpointError(f"{printable(folder.root)} is being written. Wait until it is whole.") from None


def _is_configuration(path: str, folder: Folder) -> bool:
    beside = (other for other in folder.files if posixpath.dirname(other) == posixpath.dirname(path))
    return bool(_CONFIGURATION.fullmatch(posixpath.basename(path))) and any(map(names.is_torch_weights, beside))


def _check_is_checkpoint(folder: Folder, good: Mapping[str, Examined]) -> None:
    """Any binary file may be some runtime's weights. Text and code alone are not."""
    if any(found.has_tensors or (found.is_binary and found.kind is not Kind.CODE) for found in good.values()):
        return
    if folder.is_file:
        raise CheckpointError(f"{printable(folder.root)} is not a checkpoint. Give a file of weights, or its folder.")
    remedy = "Exclude less" if folder.excluded else "Give the folder that a model or a training run was saved to"
    raise CheckpointError(f"{printable(folder.root)} holds no weights. {remedy}.")


def _as_states(folder: Folder, good: Mapping[str, Examined], completeness: Completeness) -> Checkpoint:
    files = {path: folder.files[path] for path in good}
    others, raw = {}, {}
    for path, found in good.items():
        if found.kind.needs_trust or found.kind is Kind.TORCH:
            raw[path] = pieces.lay_over(files[path], numbers=found.has_tensors)
        if not found.kind.needs_trust:
            others[path] = pieces.lay_over(files[path], numbers=False) if found.kind is Kind.DATA else found.state
    loadable = [path for path in others if good[path].kind is _KINDS.get(names.format_of(path))]
    weights, shards = _merge(folder, {path: others.pop(path) for path in _main_weights(loadable, completeness.shards)})
    layout = Layout(
        folder=not folder.is_file,
        files={
            path: Entry(found.kind, files[path].size, folder.is_file or completeness.is_needed(path), files[path].mode)
            for path, found in good.items()
        },
        shards=shards,
        headers={path: found.header for path, found in good.items() if found.header},
        modes=folder.modes,
        skipped=sorted({*folder.left_out, *folder.unreadable, *folder.files} - good.keys()),
        fits_safetensors=bool(shards) and safetensors_file.obstacle(weights) is None,
    )
    return Checkpoint(layout, weights, others, raw, files)


def _main_weights(weights: list[str], indexes: Mapping[str, list[str]]) -> list[str]:
    """The files with the folder's main weights. A pipeline of several models has none."""
    loadable = set(weights)
    whole = {path: shards for path, shards in indexes.items() if "/" not in path and loadable.issuperset(shards)}
    top = {path: [path] for path in weights if "/" not in path}
    sets = {**top, **whole}
    candidates = (
        [path for path in _PREFERRED if path in sets][:1]
        or [path for path in whole if path.endswith(".index.json")]
        or list(top)
    )
    return sets[candidates[0]] if len(candidates) == 1 else []


def _merge(folder: Folder, shards: dict[str, Any]) -> tuple[Any, dict[str, list[str] | None]]:
    """The weights as one state, and the keys in each shard."""
    if len(shards) == 1:
        [(path, weights)] = shards.items()
        return weights, {path: None}
    merged: dict[str, Any] = {}
    for path, shard in shards.items():
        if not isinstance(shard, dict) or not all(isinstance(key, str) for key in shard):
            raise CheckpointError(f"the shard {folder.show(path)} is not a state_dict. Save it again.")
        if repeated := merged.keys() & shard.keys():
            raise CheckpointError(
                f"{folder.show(path)} repeats tensors of another shard: {names.listed(repeated)}. "
                "Save the model again into an empty folder."
            )
        merged |= shard
    return merged, {path: list(shard) for path, shard in shards.items()}
