"""What a folder's files are, which of them may be shared, and whether they make a whole checkpoint."""

from __future__ import annotations

import contextlib
import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.contents import Contents, Kind
from p2psync._checkpoints.formats import safetensors_file, sniff
from p2psync._checkpoints.source.completeness import Completeness
from p2psync._checkpoints.source.examine import Examined, Unusable, examine
from p2psync._checkpoints.source.folder import Folder
from p2psync._checkpoints.source.saves import Stamp, find_saves
from p2psync._checkpoints.source.secret import secret_in
from p2psync._checkpoints.source.suspicion import mix_in
from p2psync._store.files.held import Changed, HeldFile
from p2psync._text import printable

_KINDS: dict[names.Format | None, Kind] = {names.Format.SAFETENSORS: Kind.SAFETENSORS, names.Format.TORCH: Kind.TORCH}
_CONFIGURATION = re.compile(r"((adapter|generation|tokenizer|(pre)?processor)_)?config\.json|trainer_state\.json")


class Unfinished(CheckpointError):
    """The files look like part of a checkpoint, or like parts of two."""


@dataclass(frozen=True)
class Checkpoint:
    """The files that may be shared. There need be no weights among them."""

    files: dict[str, HeldFile]
    examined: dict[str, Examined]
    contents: Contents
    withheld: dict[str, str]
    """For each file that is not shared because of a secret, what kind that is."""


def read_folder(folder: Folder, *, unfinished: bool = False) -> Checkpoint:
    """Raises `Unfinished`, unless that is allowed."""
    good: dict[str, Examined] = {}
    withheld = {}
    bad = {path: Unusable(problem) for path, problem in folder.unreadable.items()}
    for path, file in folder.files.items():
        try:
            found = _examine(path, file, unfinished)
            if path not in folder.asked_for and (secret := secret_in(path, file, found)):
                withheld[path] = secret
                # A copy without its weights or its configuration would be of no use.
                if not unfinished and (found.has_tensors or _is_configuration(path, folder)):
                    remedy = f"Take that out, or give --share-secret {printable(shlex.quote(path))}"
                    raise CheckpointError(
                        f"{folder.show(path)} holds {secret}. {remedy}, or leave it out with --exclude."
                    )
                raise Unusable(f"holds {secret}")
            good[path] = found
        except Unusable as problem:
            bad[path] = Unusable(str(problem), begun=problem.begun or folder.is_file)
        except Changed:
            changing = "is being written. Wait until it is whole"
            why = f"cannot be read ({file.failure.strerror}). Mend that" if file.failure else changing
            bad[path] = Unusable(why, begun=folder.is_file or names.is_torch_weights(path))
    completeness, shards = Completeness(folder, good, bad, withheld), list[str]()
    with contextlib.suppress(*[Unfinished] * unfinished):
        try:
            completeness.check()
            shards = _shards(folder, good, completeness.shards)
        except CheckpointError as error:
            raise Unfinished(*error.args) from None
        except Changed:
            raise CheckpointError(f"{printable(folder.root)} is being written. Wait until it is whole.") from None
    contents = Contents(
        kinds={path: found.kind for path, found in good.items() if found.kind is not Kind.DATA},
        needed=frozenset(path for path in good if folder.is_file or completeness.is_needed(path)),
        shards=tuple(shards),
        metadata=tuple({key for path in shards if (it := good[path].header) for key in safetensors_file.metadata(it)}),
    )
    return Checkpoint({path: folder.files[path] for path in good}, good, contents, withheld)


def _examine(path: str, file: HeldFile, unfinished: bool) -> Examined:
    try:
        return examine(path, file)
    except Unusable:
        if not unfinished:
            raise
        return Examined(sniff.kind_of(path, file.reader()), is_binary=names.is_torch_weights(path))


def refuse_a_mix(folder: Folder, checkpoint: Checkpoint) -> None:
    """Raises `Unfinished`. The times of a hub's files tell only when each was downloaded."""
    if {".gitattributes", ".cache/"} & {*folder.left_out, *folder.files}:
        return
    own = {path: Stamp(file.size, file.modified) for path, file in checkpoint.files.items() if path not in folder.links}
    newest = max(find_saves(own, {}), key=lambda save: save.finished, default=None)
    if newest and (flaw := mix_in(newest)):
        raise Unfinished(f"{folder.show(newest.name)} {flaw}.")


def _is_configuration(path: str, folder: Folder) -> bool:
    beside = (other for other in folder.files if posixpath.dirname(other) == posixpath.dirname(path))
    return bool(_CONFIGURATION.fullmatch(posixpath.basename(path))) and any(map(names.is_torch_weights, beside))


def _shards(folder: Folder, good: Mapping[str, Examined], indexes: Mapping[str, list[str]]) -> list[str]:
    loadable = [path for path, found in good.items() if found.kind is _KINDS.get(names.format_of(path))]
    shards, keys = _main_weights(loadable, indexes), set[str]()
    for path in shards if len(shards) > 1 else ():
        if not isinstance(shard := good[path].state, dict) or not all(isinstance(key, str) for key in shard):
            raise CheckpointError(f"the shard {folder.show(path)} is not a state_dict. Save it again.")
        if repeated := keys & shard.keys():
            raise CheckpointError(
                f"{folder.show(path)} repeats tensors of another shard: {names.listed(repeated)}. "
                "Save the model again into an empty folder."
            )
        keys |= shard.keys()
    return shards


def _main_weights(weights: list[str], indexes: Mapping[str, list[str]]) -> list[str]:
    """The files with the folder's main weights. A pipeline of several models has none."""
    loadable = set(weights)
    whole = {path: shards for path, shards in indexes.items() if "/" not in path and loadable.issuperset(shards)}
    top = {path: [path] for path in weights if "/" not in path}
    sets = {**top, **whole}
    candidates = (
        [path for path in names.PREFERRED if path in sets][:1]
        or [path for path in whole if path.endswith(".index.json")]
        or list(top)
    )
    return sets[candidates[0]] if len(candidates) == 1 else []
