"""The form in which a checkpoint travels. This is a format: docs/commands.md specifies it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from p2psync._checkpoints.names import format_of, stays_inside
from p2psync._errors import ProtocolError
from p2psync._text import printable

# Raised only for a change that older receivers would misread. They ignore fields that they do not know.
VERSION = 1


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
    """What the donor left out of the folder."""
    fits_safetensors: bool = False
    """Whether one safetensors file can hold the weights."""

    @property
    def paths(self) -> list[str]:
        return [*self.shards, *self.others]

    def to_state(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_state(cls, state: object) -> Layout:
        """Check a layout that came from a peer."""
        if not isinstance(state, dict) or type(state.get("version")) is not int:
            raise invalid("its layout has no version")
        if state["version"] != VERSION:
            raise ProtocolError(
                "the peer describes its checkpoint in a form that this release cannot read. "
                "Install the same release of p2psync on both machines."
            )
        fields: dict[str, Any] = {each.name: state.get(each.name) for each in dataclasses.fields(cls)}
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
            and _all_are(str, [*self.shards, *self.headers])
            and _all_are(bytes, list(self.headers.values()))
            and all(keys is None or _all_are(str, keys) for keys in self.shards.values())
            and all(map(format_of, self.shards))
            and (self.folder or (len(self.shards) == 1 and not self.others))
        )

    def _check_paths(self) -> None:
        for path in self.paths:
            if not stays_inside(path):
                raise invalid(f"the file name '{printable(path)}' could lead outside the output folder")
        folders = {str(parent) for path in self.paths for parent in PurePosixPath(path).parents}
        if len(set(self.paths) - folders) != len(self.paths):
            raise invalid("it uses a file name twice")


@dataclass(frozen=True)
class Checkpoint:
    """A layout with its contents."""

    layout: Layout | None
    """`None` for a state that a program published, which never was a file."""
    weights: Any
    """What `load_state_dict` or `torch.load` would deal in, with all shards merged."""
    others: dict[str, Any]
    """By path: the state in a weights file, or the bytes of any other file as a uint8 array."""


def invalid(problem: str) -> ProtocolError:
    return ProtocolError(
        f"the peer's checkpoint is invalid: {problem}. Nothing was written. Ask for it to be served again "
        "with `p2psync serve`."
    )


def _all_are(kind: type, values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)
