"""What a file's name means, and which names may travel. Both sides apply this; only the receiver's counts."""

from __future__ import annotations

import enum
import fnmatch
import os
from collections.abc import Iterable
from pathlib import PurePath

from p2psync._text import printable


class Format(enum.Enum):
    """A kind of weights file, by its suffixes."""

    SAFETENSORS = (".safetensors",)
    TORCH = (".pt", ".pth", ".bin", ".ckpt")


SUFFIXES = ", ".join(suffix for kind in Format for suffix in kind.value)

# The files, other than weights, that `from_pretrained` reads as data or that a licence asks to pass on.
# `*.txt` would let in requirements.txt, and YAML is often loaded in a way that builds objects.
_DATA_FILES = (
    *("*.json", "*.jinja", "*.md", "license", "license.txt", "notice", "notice.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*vocab*.txt", "*tokens*.txt", "merges.txt", "dict.txt", "bpe.codes"),
)
# How a binary pickle and a torch.save archive begin, whatever they are called.
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\x03\x04")

MAX_NAME_BYTES = 255  # NAME_MAX on Linux
MAX_DEPTH = 8  # diffusers and sentence-transformers use two levels
MAX_LISTED = 20  # enough for what a real folder skips, without flooding a terminal


def format_of(path: str | PurePath) -> Format | None:
    suffix = PurePath(path).suffix.lower()
    return next((kind for kind in Format if suffix in kind.value), None)


def stays_inside(path: str) -> bool:
    """Whether this is a plain relative path, which cannot leave a folder that holds no links."""
    parts = path.split("/")
    return (
        path.isprintable()
        and "\\" not in path  # a separator on the Windows drives that WSL mounts
        and len(parts) <= MAX_DEPTH
        and all(part not in ("", ".", "..") and len(os.fsencode(part)) <= MAX_NAME_BYTES for part in parts)
    )


def is_hidden(path: str) -> bool:
    """Hidden files never travel: `.git/` and `.vscode/` hold settings that run commands."""
    return any(part.startswith(".") for part in path.split("/"))


def is_allowed(path: str) -> bool:
    name = PurePath(path).name.lower()
    known = format_of(name) is not None or any(fnmatch.fnmatchcase(name, pattern) for pattern in _DATA_FILES)
    return known and stays_inside(path) and not is_hidden(path)


def is_pickle(content: bytes | memoryview) -> bool:
    return bytes(content[:4]).startswith(_PICKLE_STARTS)


def listed(names: Iterable[str]) -> str:
    """Names for a message, safe to print whoever chose them."""
    ordered = sorted(names)
    shown = ", ".join(map(printable, ordered[:MAX_LISTED]))
    return f"{shown} and {len(ordered) - MAX_LISTED} more" if len(ordered) > MAX_LISTED else shown
