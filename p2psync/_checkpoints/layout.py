"""The form in which a checkpoint travels. This is a format: docs/internals/checkpoint-format.md specifies it."""

from __future__ import annotations

import dataclasses
import enum
import math
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from p2psync._checkpoints.names import format_of, stays_inside
from p2psync._errors import ProtocolError
from p2psync._text import printable

# The states that `serve` publishes, beside the default one.
LAYOUT, OTHERS, RAW = (f"p2psync.{name}" for name in ("layout", "others", "raw"))
_VERSION = 3
SAVES = "save"
"""The unit of a checkpoint that tells neither its step nor its epoch: the saves that `serve` has seen are counted."""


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
    mode: int = 0o666


class Origin(NamedTuple):
    """Where a checkpoint stands among those of a watched folder."""

    name: str = ""
    source: str = ""
    """Stands for the folder, also after a restart of `serve`."""
    run: str = ""
    """It stays the same only while each checkpoint is known to go on from the last."""
    finished: float = 0.0
    """By the donor's clock."""
    unit: str = SAVES
    reached: int = 0
    """How far training had come, in that unit."""
    only_file: str = ""
    """The file that is the checkpoint by itself, if there is one."""

    @classmethod
    def parse(cls, fields: Any) -> Origin:
        """Raises `ValueError` or `TypeError`."""
        origin = cls(*fields)
        if list(map(type, origin)) != list(map(type, cls())) or not 0 <= origin.reached < 2**63:
            raise ValueError
        if not math.isfinite(origin.finished) or max(len(field) for field in origin if type(field) is str) > 4096:
            raise ValueError
        return origin

    def __str__(self) -> str:
        return f"{printable(self.unit)} {self.reached}"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Which files a checkpoint consists of. It is small, so that a receiver can refuse before data moves."""

    folder: bool
    files: dict[str, Entry] = field(default_factory=dict)
    shards: dict[str, list[str] | None] = field(default_factory=dict)
    """The files that hold the main weights, each with its keys. `None` means that one file holds them all."""
    headers: dict[str, bytes] = field(default_factory=dict)
    """Each safetensors file's own header, so that the file comes back byte for byte."""
    modes: dict[str, int] = field(default_factory=dict)
    """Of the folders. The top one has the empty path."""
    skipped: list[str] = field(default_factory=list)
    """The folder's files that are not served."""
    fits_safetensors: bool = False
    """Whether one safetensors file can hold the weights."""
    origin: Origin | None = None
    newer: list[str] = field(default_factory=list, compare=False)
    """A sentence for each save that is newer, and why it is not offered."""
    unavailable: str = ""
    """Why there is no checkpoint just now, if there is none."""

    def to_state(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        state["files"] = {path: [entry.kind.value, *entry[1:]] for path, entry in self.files.items()}
        return {"version": _VERSION, **state, "origin": self.origin and list(self.origin)}

    @classmethod
    def from_state(cls, state: object) -> Layout:
        """Check a layout that came from a peer."""
        if not isinstance(state, dict) or type(state.get("version")) is not int:
            raise invalid("its layout has no version")
        if state["version"] != _VERSION:
            raise ProtocolError(
                "the peer describes its checkpoint in a form that this release cannot read. "
                "Install the same release of p2psync on both machines."
            )
        fields: dict[str, Any] = {each.name: state.get(each.name) for each in dataclasses.fields(cls)}
        try:
            fields["files"] = {path: Entry(Kind(kind), *rest) for path, (kind, *rest) in fields["files"].items()}
            fields["origin"] = None if fields["origin"] is None else Origin.parse(fields["origin"])
        except (AttributeError, TypeError, ValueError):
            raise invalid("its layout is malformed") from None
        layout = cls(**fields)
        if not layout._is_well_formed():
            raise invalid("its layout is malformed")
        layout._check_paths()
        return layout

    def _is_well_formed(self) -> bool:
        entries = self.files.values()
        return (
            _all_are(bool, [self.folder, self.fits_safetensors, *(entry.needed for entry in entries)])
            and _all_are(dict, [self.shards, self.headers, self.modes])
            and _all_are(str, self.skipped)
            and _all_are(str, self.newer)
            and _all_are(str, [*self.files, *self.shards, *self.headers, *self.modes, self.unavailable])
            and _all_are(bytes, list(self.headers.values()))
            and all(type(entry.size) is int and 0 <= entry.size < 2**63 for entry in entries)
            and all(type(it) is int and 0 <= it <= 0o777 for it in (*self.modes.values(), *(e.mode for e in entries)))
            and all(keys is None or _all_are(str, keys) for keys in self.shards.values())
            and all(map(format_of, self.shards))
            and self.files.keys() >= self.shards.keys()
            and (self.origin is None or self.origin.unit in ("step", "epoch", SAVES))
            and (self.folder or len(self.files) == 1)
        )

    def _check_paths(self) -> None:
        for path in self.files:
            if not stays_inside(path):
                raise invalid(f"the file name '{printable(path)}' could lead outside the output folder")
        if any(str(parent) in self.files for path in self.files for parent in PurePosixPath(path).parents):
            raise invalid("it uses a file name twice")


def invalid(problem: str) -> ProtocolError:
    return ProtocolError(
        f"the peer's checkpoint is invalid: {problem}. Nothing was written. Ask for it to be served again "
        "with `p2psync serve`."
    )


def _all_are(kind: type, values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)
