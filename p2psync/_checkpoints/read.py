"""From a file or a Hugging Face folder to a `Checkpoint`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from p2psync._checkpoints import CheckpointError, names, safetensors_file, torch_file
from p2psync._checkpoints.layout import Checkpoint, Layout
from p2psync._text import printable

INDEX_SUFFIX = ".index.json"
# Where a folder holds several sets of weights, the one that `from_pretrained` would pick.
_PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_LFS_POINTER = b"version https://git-lfs"


def read_checkpoint(path: Path) -> Checkpoint:
    if path.is_dir():
        return _read_folder(path)
    if not path.is_file():
        raise CheckpointError(f"{printable(path)} is not a file or a folder. Check the path.")
    kind = names.format_of(path)
    if kind is None:
        raise CheckpointError(f"{printable(path)} is not a checkpoint. Give a folder, or one of {names.SUFFIXES}.")
    weights, header = _read_weights(path)
    name = path.name if names.stays_inside(path.name) else f"model{kind.value[0]}"
    layout = Layout(
        folder=False,
        shards={name: None},
        headers={name: header} if header else {},
        fits_safetensors=safetensors_file.obstacle(weights) is None,
    )
    return Checkpoint(layout, weights, {})


def _read_weights(path: Path) -> tuple[Any, bytes | None]:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{printable(path)} is only a Git LFS pointer. Run `git lfs pull` there.")
    if names.format_of(path) is names.Format.SAFETENSORS:
        return safetensors_file.read(path)
    return torch_file.read(path), None


def _is_foreign(path: Path) -> bool:
    """Other runtimes keep raw weights under torch's suffixes, as OpenVINO does."""
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    return names.format_of(path) is not names.Format.SAFETENSORS and head != _LFS_POINTER and not names.is_pickle(head)


def _read_folder(root: Path) -> Checkpoint:
    found = list(_walk(root, ""))
    allowed = [path for path in found if names.is_allowed(path)]
    shard_paths = _find_shards(root, allowed)
    contents, headers = {}, {}
    for path in allowed:
        if names.format_of(path) is None:
            data = np.fromfile(root / path, dtype=np.uint8)
            if not names.is_pickle(data.data):
                contents[path] = data
            continue
        if path not in shard_paths and _is_foreign(root / path):
            continue
        try:
            contents[path], header = _read_weights(root / path)
        except torch_file.NotWeightsError:
            if path in shard_paths:
                raise
            continue  # such as a Trainer's training_args.bin
        if header:
            headers[path] = header
    if not any(map(names.format_of, contents)):
        raise CheckpointError(f"{printable(root)} holds no weights. Give a folder with one of {names.SUFFIXES}.")

    skipped = [path for path in found if path not in contents]
    weights, shards = _merge(root, {path: contents.pop(path) for path in shard_paths})
    layout = Layout(
        folder=True,
        shards=shards,
        others=list(contents),
        headers=headers,
        skipped=skipped,
        fits_safetensors=bool(shards) and safetensors_file.obstacle(weights) is None,
    )
    return Checkpoint(layout, weights, contents)


def _walk(root: Path, prefix: str) -> Iterator[str]:
    """Each file's relative path, and with a closing slash each entry that is neither read nor entered.

    Links to files count as files, since a hub snapshot consists of them. Links to folders could loop.
    """
    for entry in sorted((root / prefix).iterdir()):
        path = prefix + entry.name
        if entry.is_dir() and not entry.is_symlink() and not names.is_hidden(path):
            yield from _walk(root, f"{path}/")
        elif entry.is_dir():
            yield f"{path}/"
        elif entry.is_file() or not names.is_allowed(path):
            yield path
        else:
            raise CheckpointError(f"{printable(entry)} is a broken link or not a file. Restore or remove it.")


def _find_shards(root: Path, paths: list[str]) -> list[str]:
    """The files with the folder's main weights. A pipeline of several models has none."""
    top = [path for path in paths if "/" not in path]
    preferred = [path for path in _PREFERRED if path in top][:1]
    indexes = [path for path in top if path.endswith(INDEX_SUFFIX) and names.format_of(path[: -len(INDEX_SUFFIX)])]
    candidates = preferred or indexes or [path for path in top if names.format_of(path)]
    if len(candidates) != 1:
        return []
    if candidates[0] not in indexes:
        return candidates

    index = root / candidates[0]
    try:
        shards = sorted({str(path) for path in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{printable(index)} has no weight_map. Download or save it again.") from None
    if missing := set(shards) - {path for path in paths if names.format_of(path)}:
        raise CheckpointError(
            f"{printable(index)} names shards that the folder lacks: {names.listed(missing)}. "
            "Finish the download or the save first."
        )
    return shards


def _merge(root: Path, shards: dict[str, Any]) -> tuple[Any, dict[str, list[str] | None]]:
    """The weights as one state, and the keys in each shard."""
    if len(shards) == 1:
        [(path, weights)] = shards.items()
        return weights, {path: None}
    merged: dict[str, Any] = {}
    for path, shard in shards.items():
        if not isinstance(shard, dict) or not all(isinstance(key, str) for key in shard):
            raise CheckpointError(f"the shard {printable(root / path)} is not a state_dict. Save it again.")
        if repeated := merged.keys() & shard.keys():
            raise CheckpointError(
                f"{printable(root / path)} repeats tensors of another shard: {names.listed(repeated)}. "
                "Save the model again into an empty folder."
            )
        merged |= shard
    return merged, {path: list(shard) for path, shard in shards.items()}
