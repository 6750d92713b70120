"""The write plan: the one way in which a version reaches the caller, whole or not at all.

A destination says what it wants as a tree. Each leaf is a plain value, a `Slot` (a new value on the CPU), an
`Overwrite`, a `Create`, a `Compose` or a `Misfit`. `writes.plan_writes` takes it from there, in three stages:

    plan      compares the peer's skeleton with the targets        may fail; no data has moved
    prepare   builds and fills all new values, on any thread       may fail; nothing of the caller's has changed
    commit    runs the objects' own loading code                   may fail; it is undone
              then copies into the caller's memory                 cannot fail, unless a device does
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from p2psync._delivery.received import Received
from p2psync._format import tree
from p2psync._format.slots import Slot
from p2psync._format.tree import Path
from p2psync._torch import Device, Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Overwrite:
    """A tensor or array of the caller's, which takes the slot's value and stands for it in the state."""

    slot: Slot
    target: Any


@dataclass(frozen=True, eq=False, slots=True)
class Create:
    """A new tensor on a device."""

    slot: Slot
    device: Device
    like: Tensor | None = None
    """Lends its strides. Kernels may round otherwise, or be slower, with others."""
    replaces: Tensor | None = None
    """May hold the same bytes already, so that they need not travel."""


@dataclass(frozen=True, eq=False, slots=True)
class Compose:
    """A value that is made, during `prepare`, from what a tree of further leaves becomes.

    The tensors of a `Create` or an `Overwrite` among them are not filled yet.
    """

    parts: Any
    build: Callable[[Any], Any]


@dataclass(frozen=True, eq=False, slots=True)
class Misfit:
    """A value of the peer's that has no place here. It fails the plan."""

    reason: str
    """Follows the value's path in a sentence."""
    advice: str = ""


class Loader(NamedTuple):
    """Code that may fail. It is given the state, and puts what reverses it on the stack before it changes anything."""

    name: str
    run: Callable[[Any, contextlib.ExitStack], object]


@dataclass(frozen=True)
class WritePlan:
    """How one version will be delivered."""

    blobs: Collection[int]
    """If it is a mapping, it gives the span of bytes that is wanted of each."""
    prepare: Callable[[Received], Callable[..., Any]]
    """Returns the commit, which takes the optional arguments of `_Delivery.commit` and returns the state."""
    own: Sequence[tuple[Tensor, int]] = ()
    """The caller's tensors that may already hold a blob, each with the blob's number."""
    gpu: Device | None = None
    """Where the bytes are bound, if it pays to receive them in pinned memory."""


class Needs(NamedTuple):
    """What to fetch from one rank: the fields of a `WritePlan`."""

    spans: dict[int, range]
    own: list[tuple[Tensor, int]]


class Destination(Protocol):
    def plan(self, skeleton: Any) -> WritePlan:
        """Raises `StateMismatchError` if the state does not fit. No data has moved yet."""


class Overwriting:
    """Marks a destination that writes into the caller's tensors, and so can take a version as patches to them."""


def leaves_in(wanted: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for inner, leaf in tree.objects(wanted, path):
        if isinstance(leaf, Compose):
            yield from leaves_in(leaf.parts, inner)
        else:
            yield inner, leaf


def blobs_in(wanted: Any) -> list[int]:
    slots = (leaf.slot if type(leaf) in (Overwrite, Create) else leaf for _, leaf in leaves_in(wanted))
    return [blob for slot in slots if isinstance(slot, Slot) for blob in slot.blobs]
