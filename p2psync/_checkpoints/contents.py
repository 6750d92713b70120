"""What a donor says of a checkpoint's files. docs/internals/checkpoint-format.md specifies it."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

from p2psync._errors import ProtocolError
from p2psync._text import printable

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


class Contents(NamedTuple):
    """With it, a receiver that does not trust the donor, or that converts, can refuse before data moves."""

    kinds: dict[str, Kind]
    """Of the files that are not `DATA`."""
    needed: frozenset[str] = frozenset()
    """They hold weights, training state or an index, so a copy without them is of no use."""
    shards: tuple[str, ...] = ()
    """The files that hold the main weights."""
    metadata: tuple[str, ...] = ()
    """The keys of the metadata in those, if they are safetensors."""

    def kind_of(self, path: str) -> Kind:
        return self.kinds.get(path, Kind.DATA)

    def to_fields(self) -> list[Any]:
        return [{path: kind.value for path, kind in self.kinds.items()}, sorted(self.needed), *self[2:]]

    @classmethod
    def parse(cls, fields: Any) -> Contents:
        """Raises `ValueError`, `TypeError` or `AttributeError`."""
        kinds, needed, shards, metadata = fields
        if not all(type(text) is str for text in (*kinds, *needed, *shards, *metadata)):
            raise ValueError
        return cls({path: Kind(kind) for path, kind in kinds.items()}, frozenset(needed), (*shards,), (*metadata,))


def invalid(problem: str) -> ProtocolError:
    return ProtocolError(
        f"what the peer offers is invalid: {problem}. Nothing was written. Ask for it to be offered again, "
        "with the same release of p2psync."
    )
