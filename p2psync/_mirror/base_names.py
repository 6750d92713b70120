"""Which model a checkpoint says that it derives from, and where the Hugging Face cache has it. Nothing is downloaded.

A checkpoint may have come from a peer. So what it says is taken only for a name in that cache, never for a path.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from p2psync._errors import Gone
from p2psync._store.files.held import HeldFile

MAX_NAMES = 8
_MAX_REVISIONS = 4
_READ_BYTES = 1 << 20
_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_NAME = re.compile(rf"(?:{_PART}/)?{_PART}")
_CACHED = re.compile(r"(?:^|/)models--([^/]+)/snapshots/")
# A model card's front matter has one name, or a list of them.
_CARD = re.compile(r"^base_model:(.*(?:\n[ \t]*- .*)*)", re.MULTILINE)
_KEYS = {
    "adapter_config.json": "base_model_name_or_path",
    "config.json": "_name_or_path",
    "model_index.json": "_name_or_path",
    "tokenizer_config.json": "name_or_path",
}


def cache_folder() -> Path:
    """By the rules of `huggingface_hub`."""
    get = os.environ.get
    home = get("HF_HOME") or os.path.join(get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def name_in(text: str) -> str | None:
    """The text if it can be a model's name, or else the model whose folder in a cache it names."""
    name = cached[1].replace("--", "/") if (cached := _CACHED.search(text)) else text
    return name if _NAME.fullmatch(name) and "--" not in name and ".." not in name else None


def revisions(name: str) -> list[Path]:
    """The folders of a model in the cache: the main branch's, then the newest."""
    if name_in(name) != name:
        return []
    # The oldest models have two names, such as gpt2 and openai-community/gpt2.
    own, short = name.replace("/", "--"), name.rpartition("/")[2]
    found: list[Path] = []
    for pattern in (own, short if "/" in name else f"*--{short}"):
        with contextlib.suppress(OSError):
            for model in sorted(cache_folder().glob(f"models--{pattern}")):
                found += _snapshots(model)
    return found[:_MAX_REVISIONS]


def _snapshots(model: Path) -> list[Path]:
    main = b""
    with contextlib.suppress(OSError):
        main = (model / "refs" / "main").read_bytes().strip()
    return sorted(model.glob("snapshots/*/"), key=lambda it: (os.fsencode(it.name) != main, -it.stat().st_mtime))


def named_by(files: Mapping[str, HeldFile], weights: Iterable[str]) -> list[str]:
    """The models that are named beside these files of weights, or a folder above."""
    near = dict.fromkeys(map(posixpath.dirname, weights))
    names: dict[str, None] = {}
    for folder in near | dict.fromkeys(map(posixpath.dirname, near)):
        for kind in (*_KEYS, "README.md"):
            if (file := files.get(posixpath.join(folder, kind))) is not None:
                names |= dict.fromkeys(filter(None, map(name_in, _mentions(kind, file))))
    return list(names)[:MAX_NAMES]


def _mentions(kind: str, file: HeldFile) -> Iterator[str]:
    with contextlib.suppress(Gone, ValueError, RecursionError):
        text = file.read(0, _READ_BYTES).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        if kind in _KEYS:
            if isinstance(fields := json.loads(text), dict) and isinstance(said := fields.get(_KEYS[kind]), str):
                yield said
        elif text.startswith("---") and (card := _CARD.search(text.partition("\n---")[0])):
            yield from re.findall(r"[^\s\[\],'\"]+", card[1])[: 2 * MAX_NAMES]
