"""From a peer's `Checkpoint` to a file or a folder. Nothing in it is trusted, and nothing is copied whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from p2psync._checkpoints import CheckpointError, names, safetensors_file, torch_file
from p2psync._checkpoints.layout import Checkpoint, Layout, invalid
from p2psync._checkpoints.names import Format
from p2psync._checkpoints.read import INDEX_SUFFIX
from p2psync._text import printable


def check_lossless(layout: Layout | None, wanted: Format | None) -> None:
    """Refuse an output format, `None` meaning a folder, that the layout shows would lose something."""
    if wanted is None:
        if layout is None or not layout.folder:
            suffix = ".pt" if layout is None else printable(Path(layout.paths[0]).suffix)
            raise CheckpointError(f"the peer serves one state, not a folder. Give an output that ends in {suffix}.")
        return
    if layout is None:
        return
    if lost := [path for path in layout.others if not path.endswith(INDEX_SUFFIX)]:
        raise CheckpointError(
            f"the peer serves a folder, and one file would lose {names.listed(lost)}. Give a folder as the output."
        )
    if wanted is Format.SAFETENSORS and not layout.fits_safetensors:
        raise _not_flat("it holds other values")
    if _kept_header(layout, wanted) is None:
        keys = {key for header in layout.headers.values() for key in safetensors_file.metadata(header)}
        if keys := keys - {"format"}:  # that one only says which framework saved the file
            remedy = "a folder as the output" if layout.folder else "an output that ends in .safetensors"
            raise CheckpointError(f"converting would lose the metadata {names.listed(keys)}. Give {remedy}.")


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> list[str]:
    """Write to a new path, in the format that its suffix names. Returns the files that were refused."""
    layout, wanted = checkpoint.layout, names.format_of(path)
    check_lossless(layout, wanted)
    if wanted is not None:
        _write_weights(path, checkpoint.weights, _kept_header(layout, wanted))
        return []

    assert layout is not None
    path.mkdir()
    refused = []
    for name, content in _contents(checkpoint, layout):
        if not names.is_allowed(name):
            refused.append(name)
        elif names.format_of(name) is not None:
            _write_weights(path / name, content, layout.headers.get(name))
        elif not (isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.ndim == 1):
            raise invalid(f"{printable(name)} is not a string of bytes")
        elif names.is_pickle(content.data):
            refused.append(name)
        else:
            with _created(path / name) as file:
                file.write(content.data)
    return refused


def _contents(checkpoint: Checkpoint, layout: Layout) -> Iterator[tuple[str, Any]]:
    weights, others = checkpoint.weights, checkpoint.others
    for name, keys in layout.shards.items():
        if keys is None:
            yield name, weights
        elif isinstance(weights, dict) and weights.keys() >= set(keys):
            yield name, {key: weights[key] for key in keys}
        else:
            raise invalid(f"it lacks tensors of {printable(name)}")
    for name in layout.others:
        if not isinstance(others, dict) or name not in others:
            raise invalid(f"it lacks {printable(name)}")
        yield name, others[name]


def _kept_header(layout: Layout | None, wanted: Format) -> bytes | None:
    """The header that still fits when the weights go into one file."""
    if layout is None or wanted is not Format.SAFETENSORS or len(layout.shards) != 1:
        return None
    return layout.headers.get(layout.paths[0])


def _write_weights(path: Path, state: Any, header: bytes | None) -> None:
    with _created(path) as file:
        if names.format_of(path) is Format.TORCH:
            torch_file.write(file, state)
        elif obstacle := safetensors_file.obstacle(state):
            raise _not_flat(obstacle)
        else:
            safetensors_file.write(file, state, header)


def _not_flat(obstacle: str) -> CheckpointError:
    return CheckpointError(
        f"a safetensors file holds only named, dense tensors, and this state does not fit: {obstacle}. "
        "Give an output that ends in .pt."
    )


@contextlib.contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk when the block ends, so that a power cut cannot leave it hollow."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
