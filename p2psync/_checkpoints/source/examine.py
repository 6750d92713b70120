"""What one file is, and whether it is whole."""

from __future__ import annotations

import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from typing import Any

from p2psync._checkpoints import names
from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import safetensors_file, sniff, torch_outline
from p2psync._store.files.held import HeldFile
from p2psync._text import printable

_LFS_POINTER = b"version https://git-lfs"
_HEAD_BYTES = 1 << 20
_MAX_JSON_BYTES = 16 << 20
# How a pickle names the functions that rebuild torch's, numpy's and JAX's arrays.
_ARRAYS = re.compile(rb"torch\._utils|torch\.storage|numpy\._?core\.(multiarray|numeric)|jax")


class Unusable(Exception):
    """The message is the rest of a sentence about the file, with the remedy."""

    def __init__(self, problem: str, *, begun: bool = False) -> None:
        super().__init__(problem)
        self.begun = begun
        """Something began to write it and did not finish."""


@dataclass
class Examined:
    kind: Kind
    state: Any = None
    """The outline of a file of weights, in which each tensor is a `Stored`."""
    header: bytes | None = None
    has_tensors: bool = False
    is_binary: bool = True


def examine(path: str, file: HeldFile) -> Examined:
    """Raises `Unusable`."""
    head = file.read(0, _HEAD_BYTES)
    if head.startswith(_LFS_POINTER) and file.size < 1024:
        raise Unusable("is only a Git LFS pointer. Run `git lfs pull` there")
    if names.format_of(path) is names.Format.SAFETENSORS:
        return _examine_safetensors(file, head)
    if names.is_torch_weights(path) and not path.endswith(".distcp") and sniff.ZIP.startswith(head):
        raise _cut_short("a torch.save file", f"it has {file.size} bytes", begun=not path.lower().endswith(".bin"))
    if names.is_other_weights(path) and not head:
        raise _cut_short("a file of weights", "it is empty", begun=True)
    kind = sniff.kind_of(path, file.reader())
    if head.startswith(sniff.ZIP) and kind is not Kind.DATA:
        return _examine_archive(path, file, kind)
    if head.startswith(torch_outline.LEGACY) and kind is not Kind.CODE:
        return _load(file, has_tensors=bool(_ARRAYS.search(head)))
    if kind is Kind.PICKLE:
        has_tensors = bool(_ARRAYS.search(head))
        if names.is_pickle(path) and head.startswith(pickle.PROTO) and file.read(file.size - 1, 1) != pickle.STOP:
            raise _cut_short("a pickle", "it breaks off", begun=has_tensors)
        return Examined(kind, has_tensors=has_tensors)
    if names.is_index(path) or path.endswith(("config.json", "trainer_state.json")):
        _check_json(file, strictly=names.is_index(path))
    binary = b"\0" in head or bool(re.search(rb"[\xf8-\xff]", head))  # no UTF-8 has those
    return Examined(kind, has_tensors=kind is Kind.DATA and names.is_other_weights(path), is_binary=binary)


def _cut_short(what: str, cause: object, *, begun: bool) -> Unusable:
    problem = f"is cut short, damaged or not {what} ({printable(cause)}). Download or save it again"
    return Unusable(problem, begun=begun)


def _check_json(file: HeldFile, *, strictly: bool) -> None:
    try:
        if file.size <= _MAX_JSON_BYTES:
            json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        # Otherwise only one that breaks off is refused: some programs allow comments, say.
        has_an_end = file.read(max(0, file.size - 64), 64).rstrip().endswith((b"}", b"]"))
        if strictly or not has_an_end or "Expecting ','" in str(error):
            raise _cut_short("JSON", error, begun=True) from None


def _examine_safetensors(file: HeldFile, head: bytes) -> Examined:
    try:
        header, tensors = safetensors_file.read(file)
    except ValueError as error:
        begun = len(head) <= 8 or safetensors_file.looks_like_one(head) or not any(head[:64])
        raise _cut_short("a safetensors file", error, begun=begun) from None
    if tensors is None:
        return Examined(Kind.DATA, has_tensors=True)
    return Examined(Kind.SAFETENSORS, tensors, header, has_tensors=True)


def _examine_archive(path: str, file: HeldFile, kind: Kind) -> Examined:
    try:
        records = torch_outline.records(file.reader())
    except zipfile.BadZipFile as error:
        raise _cut_short("a torch.save file", error, begun=names.is_torch_weights(path)) from None
    has_tensors = path.endswith(".distcp") or any("/data/" in name for name in records)
    # A .distcp file is many archives in a row, and its index has their offsets.
    alone = not path.endswith(".distcp") and any(span.start < 4096 for span in records.values())
    if kind is Kind.PICKLE and alone and any(name.endswith("/data.pkl") for name in records):
        return _load(file, has_tensors=has_tensors)
    return Examined(kind, has_tensors=has_tensors)


def _load(file: HeldFile, *, has_tensors: bool) -> Examined:
    try:
        state, is_plain = torch_outline.read(file)
    except ValueError as error:
        # An archive that has its directory was written to its end. The older format shows it only here.
        if isinstance(error, torch_outline.BreaksOff) and file.read(0, len(sniff.ZIP)) != sniff.ZIP:
            raise _cut_short("a torch.save file", "it breaks off", begun=True) from None
        return Examined(Kind.PICKLE, has_tensors=has_tensors)
    return Examined(Kind.TORCH if is_plain else Kind.PICKLE, state, has_tensors=has_tensors)
