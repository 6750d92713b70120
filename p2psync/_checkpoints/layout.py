"""The form in which a checkpoint travels. This is a format: docs/internals/checkpoint-format.md specifies it."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from p2psync._checkpoints.names import format_of, stays_inside
from p2psync._errors import ProtocolError
from p2psync._text import printable

# The states that `serve` publishes, beside the default one.
LAYOUT, OTHERS, MORE, RAW = (f"p2psync.{name}" for name in ("layout", "others", "more", "raw"))


class Kind(enum.StrEnum):
    """What a file is, by its contents."""

    DATA = "data"
    SAFETENSORS = "safetensors"
    TORCH = "torch"
    """A `torch.save` file of tensors and plain values, which can travel without its pickle."""
    PICKLE = "pickle"
    CODE = "code"

    @property
    def needs_trust(self) -> bool:
        return self in (Kind.PICKLE, Kind.CODE)


class Entry(NamedTuple):
    kind: Kind
    size: int
    needed: bool = False
    """It holds weights, training state or an index, so a copy without it is of no use."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Which files a checkpoint consists of. It is small, so that a receiver can refuse before data moves."""

    folder: bool
    shards: dict[str, list[str] | None]
    """The files that hold the weights, each with its keys. `None` means that one file holds them all."""
    others: list[str] = field(default_factory=list)
    """The rest of a folder's files."""
    headers: dict[str, bytes] = field(default_factory=dict)
    """Each safetensors file's own header, so that the file comes back byte for byte."""
    skipped: list[str] = field(default_factory=list)
    """The folder's files that are in neither of those."""
    fits_safetensors: bool = False
    """Whether one safetensors file can hold the weights."""
    files: dict[str, Entry] | None = None
    """Every file that is served. None from a donor that serves only `shards` and `others`."""
    unavailable: str = ""
    """Why there is no checkpoint just now, if there is none."""

    @property
    def paths(self) -> list[str]:
        return [*self.shards, *self.others]

    def to_state(self) -> dict[str, Any]:
        """A receiver that knows only version 1 ignores `files`. It is told 2 if its copy would then be of no use."""
        state = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        known = set(self.paths)
        lost = any(entry.needed and path not in known for path, entry in (self.files or {}).items())
        if self.files is not None:
            state["files"] = {path: [kind.value, size, needed] for path, (kind, size, needed) in self.files.items()}
        return {"version": 2 if lost or not known else 1, **state}

    @classmethod
    def from_state(cls, state: object) -> Layout:
        """Check a layout that came from a peer."""
        if not isinstance(state, dict) or type(state.get("version")) is not int:
            raise invalid("its layout has no version")
        if state["version"] not in (1, 2):
            raise ProtocolError(
                "the peer describes its checkpoint in a form that this release cannot read. "
                "Install the same release of p2psync on both machines."
            )
        fields: dict[str, Any] = {each.name: state.get(each.name) for each in dataclasses.fields(cls)}
        fields.update(files=_entries(fields["files"]), unavailable=state.get("unavailable", ""))
        layout = cls(**fields)
        if not layout._is_well_formed():
            raise invalid("its layout is malformed")
        layout._check_paths()
        return layout

    def _is_well_formed(self) -> bool:
        return (
            _all_are(bool, [self.folder, self.fits_safetensors])
            and _all_are(dict, [self.shards, self.headers])
            and _all_are(str, self.others)
            and _all_are(str, self.skipped)
            and _all_are(str, [*self.shards, *self.headers, self.unavailable])
            and _all_are(bytes, list(self.headers.values()))
            and all(keys is None or _all_are(str, keys) for keys in self.shards.values())
            and all(map(format_of, self.shards))
            and (self.files is None or self.files.keys() >= set(self.paths))
            and (self.folder or (len(self.files or self.shards) == 1 and not self.others))
        )

    def _check_paths(self) -> None:
        paths = self.paths + list((self.files or {}).keys() - set(self.paths))
        for path in paths:
            if not stays_inside(path):
                raise invalid(f"the file name '{printable(path)}' could lead outside the output folder")
        folders = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
        if len(set(paths) - folders) != len(paths):
            raise invalid("it uses a file name twice")


def _entries(files: Any) -> dict[str, Entry] | None:
    if files is None:
        return None
    try:
        entries = {path: Entry(Kind(kind), size, bool(needed)) for path, (kind, size, needed, *_) in files.items()}
        if all(
            type(path) is str and type(entry.size) is int and 0 <= entry.size < 2**63 for path, entry in entries.items()
        ):
            return entries
    except (AttributeError, TypeError, ValueError):
        pass
    raise invalid("its layout is malformed")


def invalid(problem: str) -> ProtocolError:
    return ProtocolError(
        f"the peer's checkpoint is invalid: {problem}. Nothing was written. Ask for it to be served again "
        "with `p2psync serve`."
    )


def _all_are(kind: type, values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)
