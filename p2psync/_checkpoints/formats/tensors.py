"""Where a file's tensors lie, found without torch."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from p2psync._checkpoints import names
from p2psync._checkpoints.formats import pieces, safetensors_file, sniff, torch_outline
from p2psync._checkpoints.formats.stored import Stored
from p2psync._format.values import MAX_DEPTH
from p2psync._store.files.held import HeldFile


def tensors_in(path: str, file: HeldFile) -> list[Stored]:
    """The dense tensors of a safetensors or `torch.save` file, by where they begin. Any other file has none."""
    found: list[Stored] = []
    with contextlib.suppress(ValueError, zipfile.BadZipFile):
        if names.format_of(path) is names.Format.SAFETENSORS:
            found = list((safetensors_file.read(file)[1] or {}).values())
        elif file.read(0, len(sniff.ZIP)) == sniff.ZIP:
            found = list(named(torch_outline.read(file).state))
    return sorted((tensor for tensor in found if tensor.span), key=lambda tensor: tensor.span.start)


def pieces_of(path: str, file: HeldFile) -> list[pieces.Piece]:
    """It has none unless its name is that of weights. Of any other file, nothing is read."""
    if not (names.is_torch_weights(path) or names.is_pickle(path) or path.endswith((".torch", ".chkpt"))):
        return []
    # Where their places are not known, the codec does best if it takes all for floats.
    guess = Stored("", "float32", (), range(file.size))
    return pieces.cut(file.size, tensors_in(path, file) or [guess])


def named(state: Any) -> Iterator[Stored]:
    """The tensors in an outline, in its order, each under its dotted path."""
    seen: set[int] = set()

    def visit(value: Any, path: str, depth: int) -> Iterator[Stored]:
        if isinstance(value, Stored):
            yield value._replace(name=path)
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen and depth < MAX_DEPTH:
            seen.add(id(value))
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                name = str(key) if type(key) is str or (type(key) is int and abs(key) < 2**63) else "?"
                yield from visit(item, f"{path}.{name}" if path else name, depth + 1)

    return visit(state, "", 0)
