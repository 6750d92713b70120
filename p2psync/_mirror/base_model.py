"""A model on this machine's disk that may be a base: its tensors by name, in any float dtype."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from p2psync import _native
from p2psync._channel import new_buffer
from p2psync._checkpoints.formats.stored import Stored
from p2psync._checkpoints.formats.tensors import tensors_in
from p2psync._checkpoints.names import Format, format_of
from p2psync._errors import Gone
from p2psync._format.dtypes import BY_NAME
from p2psync._store.files.held import HeldFile
from p2psync._store.files.root import Root

FLOATS = ("bfloat16", "float16", "float32")
# In elements. Two tensors that training has set apart differ within so many.
_SAMPLE = 1024
# What wrappers put into names, and what old checkpoints call a norm's parameters.
_WRAPPERS = {"base_layer", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"}
_OLD_WORDS = {"gamma": "weight", "beta": "bias"}
# These keep the cost of matching in proportion to the number of tensors.
_MOST_WORDS, _MOST_ALIKE = 32, 64


class Weights(NamedTuple):
    """A tensor in a file. Any thread may read it, which raises `Gone` if the file has changed."""

    path: str
    file: HeldFile
    stored: Stored

    @property
    def elements(self) -> int:
        return math.prod(self.stored.shape)

    def can_give(self, dtype: str) -> bool:
        return dtype == self.stored.dtype or (dtype in FLOATS and self.stored.dtype in FLOATS)

    def read(self, first: int, dtype: str, out: memoryview) -> None:
        """From this element on."""
        width = BY_NAME[self.stored.dtype].itemsize
        own = out if dtype == self.stored.dtype else new_buffer(len(out) // BY_NAME[dtype].itemsize * width)
        self.file.read_into(self.stored.span.start + first * width, own)
        if own is not out:
            _native.cast(self.stored.dtype, own, dtype, out)

    def sample(self, dtype: str, of: int | None = None) -> memoryview:
        """From the middle of its elements, or `of` the first so many."""
        count = min(_SAMPLE, of := of or self.elements)
        self.read((of - count) // 2, dtype, out := new_buffer(count * BY_NAME[dtype].itemsize))
        return out


def weights_in(path: str, file: HeldFile) -> list[Weights]:
    with contextlib.suppress(Gone):
        return [Weights(path, file, it) for it in tensors_in(path, file) if not it.strided and it.dtype in BY_NAME]
    return []


def weights_at(place: Path) -> list[Weights]:
    """Of a file, or of a folder and those right inside it, as a diffusers pipeline has. Raises `OSError`."""
    root = Root(place if place.is_dir() else place.parent)
    found = []
    for path in _files_of(place) if place.is_dir() else [place.name]:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((seen := os.stat(path, dir_fd=root.fd)).st_mode):
                found += weights_in(path, HeldFile(root, path, seen.st_size, seen.st_mtime_ns, None))
    return found


def _files_of(folder: Path, *, is_top: bool = True) -> Iterator[str]:
    """Beside safetensors, torch's files are the same weights again, or an optimizer's state."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    yield from [name for name in names if format_of(name) is Format.SAFETENSORS] or filter(format_of, names)
    for name in names if is_top else ():
        with contextlib.suppress(OSError):
            yield from (f"{name}/{inner}" for inner in _files_of(folder / name, is_top=False))


class Matcher:
    """Finds a tensor's counterpart in a base, whatever prefix a head or a wrapper has put before either's name.

    The first dimension may differ, since fine-tunes add tokens.
    """

    def __init__(self, base: Iterable[Weights]) -> None:
        self._by_ending: dict[object, list[Weights]] = collections.defaultdict(list)
        for weights in base:
            for ending in _endings(weights.stored):
                self._by_ending[ending].append(weights)

    def find(self, wanted: Weights) -> Weights | None:
        """The one whose name has the longest ending in common, unless that fits several."""
        for ending in _endings(wanted.stored):
            if alike := [
                it for it in self._by_ending.get(ending, ())[:_MOST_ALIKE] if it.can_give(wanted.stored.dtype)
            ]:
                alike = [it for it in alike if _folder(it) == _folder(wanted)] or alike
                shortest = min(len(_words(it.stored)) for it in alike)
                if shortest > len(ending[0]) and len({it.stored.name for it in alike}) > 1:
                    return None
                return min(alike, key=lambda it: (len(_words(it.stored)), it.stored.dtype != wanted.stored.dtype))
        return None


def _folder(weights: Weights) -> str:
    return posixpath.basename(posixpath.dirname(weights.path))


def _words(stored: Stored) -> tuple[str, ...]:
    return tuple(_OLD_WORDS.get(word, word) for word in stored.name.split(".")[-_MOST_WORDS:] if word not in _WRAPPERS)


def _endings(stored: Stored) -> list[tuple[tuple[str, ...], tuple[int, ...]]]:
    """The longest first, each with the shape of a row."""
    words = _words(stored)
    return [(words[at:], stored.shape[1:]) for at in range(len(words))]
