"""What a file's name means in a checkpoint. Both sides apply this; only the receiver's counts."""

from __future__ import annotations

import collections
import enum
import fnmatch
import re
from collections.abc import Collection, Iterable
from pathlib import PurePath

from p2psync._text import printable


class Format(enum.Enum):
    """A kind of weights file, by its suffixes."""

    SAFETENSORS = (".safetensors",)
    TORCH = (".pt", ".pth", ".bin", ".ckpt")


_FORMATS = {suffix: kind for kind in Format for suffix in kind.value}
_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "*vocab*.json", "added_tokens.json", "special_tokens_map.json"),
    *("*.model", "*.spm", "*.tiktoken", "*vocab*.txt", "*tokens*.txt", "merges.txt", "dict.txt", "bpe.codes"),
)
# The files, other than weights, that `from_pretrained` reads as data, and those that a licence asks to pass on.
_DESCRIPTIONS = ("*.json", "*.jinja", "*.md", "license", "license.txt", "notice", "notice.txt", *_VOCABULARIES)
_VOCABULARY, _DESCRIPTION = (re.compile("|".join(map(fnmatch.translate, it))) for it in (_VOCABULARIES, _DESCRIPTIONS))
# What an interpreter, a shell or a loader runs for its name alone.
_CODE_SUFFIXES = (
    *(".py", ".pyc", ".pyo", ".pyw", ".pyz", ".ipynb", ".whl", ".egg", ".so", ".dylib", ".dll", ".pyd", ".exe"),
    *(".sh", ".bash", ".zsh", ".fish", ".bat", ".cmd", ".ps1", ".js", ".mjs", ".jar", ".pl", ".rb", ".lua"),
)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".dill")
# The weights of other runtimes, which travel as data.
_OTHER_WEIGHTS = (".gguf", ".onnx", ".h5", ".keras", ".msgpack", ".npz", ".tflite", ".nemo", ".ot")
# The indexes of torch.distributed.checkpoint and torchsnapshot, and the descriptions of zarr arrays.
_HIDDEN_AND_NEEDED = (".metadata", ".snapshot_metadata", ".zarray", ".zattrs", ".zgroup")
# Where a folder holds several sets of weights, the one that `from_pretrained` would pick.
MODELS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
PREFERRED = MODELS + ADAPTERS
_TRAINING_STATE = re.compile(r"optim|sched|scaler|rng|random|_states?\b|^meta\.")

MAX_LISTED = 20  # enough for what a real folder skips, without flooding a terminal


def format_of(path: str | PurePath) -> Format | None:
    stem, _, suffix = _name(str(path)).rpartition(".")
    return _FORMATS.get(f".{suffix.lower()}") if stem else None


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def is_hidden(path: str) -> bool:
    """Hidden files stay out, but for a checkpoint's own: `.git/` and `.vscode/` hold settings that run commands."""
    *folders, name = path.split("/")
    return any(folder.startswith(".") for folder in folders) or (name.startswith(".") and not is_hidden_index(name))


def is_hidden_index(path: str) -> bool:
    return _name(path) in _HIDDEN_AND_NEEDED


def is_description(path: str) -> bool:
    """A configuration, a tokenizer, an index or a licence."""
    return bool(_DESCRIPTION.match(_name(path).lower()))


def is_vocabulary(path: str) -> bool:
    return bool(_VOCABULARY.match(_name(path).lower()))


def is_index(path: str) -> bool:
    """Such as `model.safetensors.index.json`, or a variant's `model.safetensors.index.fp16.json`."""
    match = re.fullmatch(r"(.+)\.index(\.[^./]+)?\.json", path)
    return bool(match and format_of(match[1]))


def is_code(path: str) -> bool:
    return path.lower().endswith(_CODE_SUFFIXES)


def is_pickle(path: str) -> bool:
    return path.lower().endswith(_PICKLE_SUFFIXES)


def is_torch_weights(path: str) -> bool:
    """Whether the name is that of tensors which PyTorch saved, as in `model.pt` or `checkpoint.pth.tar`."""
    name = _name(path).lower()
    if name.startswith(("training_args.", "openvino")) or name.endswith((".tmp", ".part", ".incomplete", ".bak")):
        return False
    return format_of(name.removesuffix(".lora").removesuffix(".tar")) is not None or name.endswith(".distcp")


def is_other_weights(path: str) -> bool:
    return path.lower().endswith(_OTHER_WEIGHTS)


def is_training_state(path: str) -> bool:
    """Whether it is named as an optimizer's, a scheduler's or a generator's state, and not as a model."""
    return bool(_TRAINING_STATE.search(_name(path).lower()))


def matches(path: str, patterns: Collection[str]) -> bool:
    """Whether a shell-style pattern matches the path or a folder above it. One with no slash matches any name in it."""
    if not patterns:
        return False
    parts = path.strip("/").split("/")
    folders = ["/".join(parts[: end + 1]) for end in range(len(parts))]
    for pattern in patterns:
        plain = pattern.removeprefix("./").strip("/")
        anchored = "/" in pattern.rstrip("/")
        if any(name == plain or fnmatch.fnmatchcase(name, plain) for name in folders + ([] if anchored else parts)):
            return True
    return False


def listed(names: Iterable[str]) -> str:
    """Names for a message, safe to print whoever chose them."""
    ordered = sorted(names)
    shown = ", ".join(map(printable, ordered[:MAX_LISTED]))
    return f"{shown} and {len(ordered) - MAX_LISTED} more" if len(ordered) > MAX_LISTED else shown


def accounted(paths: Iterable[str]) -> str:
    """Like `listed`, but every file is named or counted. A file that is unlike the others is the last to be counted."""
    groups = {path: [path] for path in paths}
    for pattern in (r"\d+", r"(?<=/)[^/]*?(?=(\.[^./]*)?$)", r"(?<=/).*", r"^[^/]*?(?=(\.[^./]*)?(/|$))", r".+"):
        if len(groups) > MAX_LISTED:
            merged: dict[str, list[str]] = collections.defaultdict(list)
            for name, members in groups.items():
                merged[re.sub(r"\*+", "*", re.sub(pattern, "*", name))] += members
            groups = merged
    return ", ".join(
        printable(members[0]) if len(members) == 1 else f"{printable(name)} ({len(members)} files)"
        for name, members in sorted(groups.items())
    )
