"""How a rank was started, in a form that can be compared and shown. Arguments may hold secrets, so few are shown."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

_OPTION = re.compile(r"(--[A-Za-z][\w.-]{0,60}|-[A-Za-z])(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\+{0,2}[a-z][a-z_.]{0,60})=([^=].*)", re.DOTALL)  # as Hydra takes them
_HARMLESS = re.compile(r"-?(\d{1,6}|\d{0,6}\.\d{0,12})(e[-+]?\d{1,3})?|true|false|none", re.IGNORECASE)
_SECRET_NAME = re.compile(r"token(?!s|iz)|key|secret|pass|pwd|auth|credential|pin\b|otp|^-p$", re.IGNORECASE)
_HIDDEN, _GIVEN = "#", "given"
# A larger file is data, which may well be each rank's own.
_MAX_FILE_BYTES = 1 << 20
_SETTINGS_FILES = (".cfg", ".conf", ".gin", ".ini", ".json", ".py", ".toml", ".yaml", ".yml")
_MAX_ENTRIES = 256


def describe(script: str | None, arguments: Sequence[str]) -> dict[str, str]:
    """A value for the script, for each argument, and for each file of settings that an argument names."""
    described = {"the script": _contents(script)} if script else {}
    for name, values in list(_parse(arguments).items())[:_MAX_ENTRIES]:
        is_harmless = not name.startswith("argument ")
        is_harmless &= not _SECRET_NAME.search(name) and len(values) < 5 and all(map(_HARMLESS.fullmatch, values))
        described[name] = " ".join(values) or _GIVEN if is_harmless or not values else _hide(repr(values).encode())
        if files := [value for value in values if value.endswith(_SETTINGS_FILES)]:
            described[f"the file that {name} names"] = _contents(files[0])
    return described


def _parse(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The words that follow each option. The script's own parser is not known, and does not matter."""
    parsed: dict[str, list[str]] = {}
    option, positionals = None, 0
    for word in arguments:
        is_awaited = option is not None and not parsed[option]
        if option and is_awaited and _SECRET_NAME.search(option):  # whatever it looks like
            parsed[option].append(word)
        elif match := _OPTION.fullmatch(word) or (None if is_awaited else _ASSIGNMENT.fullmatch(word)):
            parsed.setdefault(match[1], []).extend([] if match[2] is None else [match[2]])
            option = match[1] if match[2] is None else None
        elif option:
            parsed[option].append(word)
        else:
            positionals += 1
            parsed[f"argument {positionals}"] = [word]
    return parsed


def _contents(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_FILE_BYTES:
            with open(path, "rb") as file:
                return _hide(file.read(_MAX_FILE_BYTES))
    return _HIDDEN


def _hide(data: bytes) -> str:
    """Enough to tell two values apart, and too little to confirm a guess at one."""
    return _HIDDEN + hashlib.sha256(data).hexdigest()[:4]


def differences(rank: int, ours: Mapping[str, str], other_rank: int, theirs: Mapping[str, str]) -> Iterator[str]:
    for name in {**ours, **theirs}:
        first, second = ours.get(name), theirs.get(name)
        if first is None or second is None:
            if not name.startswith("the "):
                yield f"only rank {other_rank if first is None else rank} has {name}"
        elif first != second and _HIDDEN in first + second:
            yield f"{name} differs"
        elif first != second:
            yield f"{name} is {first} on rank {rank} and {second} on rank {other_rank}"
