"""What the pieces of a training state have in common, and the piece that works for any object."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from p2psync._delivery import shards, tensors
from p2psync._delivery.objects import load_undoably
from p2psync._delivery.tensors import CPU
from p2psync._format import tree
from p2psync._training import strides
from p2psync._training.keeper import Keeper, Kept

# Counters and seeds are copied on every step. The weights of an EMA, but for a few biases, are not.
_COPIED_BYTES = 64 << 10


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(subject: object) -> bool:
    return all(callable(getattr(subject, method, None)) for method in ("state_dict", "load_state_dict"))


def tensors_in(state: Any) -> dict[tree.Path, Tensor]:
    return {path: leaf for path, leaf in tree.leaves(state) if isinstance(leaf, Tensor)}


def noted_layout(notes: dict[str, Any], path: tree.Path, leaf: Any, beside: Tensor | None) -> Tensor | None:
    """What lends the peer's strides to a new tensor, if it noted any. One that will be sharded here takes none."""
    pattern = strides.pattern(leaf, notes.get("strides", {}).get(tree.dotted(path)))
    return (
        None
        if pattern is None or (beside is not None and shards.is_sharded(beside) and beside.shape == pattern.shape)
        else pattern
    )


class Part:
    """An object that is known only by its `state_dict` and `load_state_dict`."""

    is_partitioned = False
    """Whether each rank holds a share of it that is no DTensor, and fits only the same rank of an equal run."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self._keeper = Keeper(_COPIED_BYTES)

    def own(self) -> Any:
        """Its state now, sharing its memory. Only for the training thread, as are all but `finished` and `plan`."""
        return self.subject.state_dict()

    def notes(self) -> dict[str, Any]:
        """What a joiner needs, besides the state, to tell whether it fits. They are in the published format."""
        return {}

    def strides_in(self, state: Any) -> dict[str, strides.Strides]:
        """For the note `strides`: by their dotted paths, those that `plan` should give to new tensors."""
        return {tree.dotted(path): noted for path, leaf in tree.leaves(state) if (noted := strides.noted(leaf))}

    def stepped(self) -> Iterable[Tensor]:
        """The parameters that it holds as an optimizer."""
        return ()

    def is_accumulating(self) -> bool:
        """Whether it is part of the way through a step. Gradients do not travel, so that state is not served."""
        return False

    @property
    def has_large_buffers(self) -> bool:
        return self._keeper.leaves_buffers

    def keep(self) -> Kept:
        return self._keeper.keep_copy(self.own())

    def finished(self, kept: Any) -> Any:
        """The state to publish. This is the place for work that is too slow for every step."""
        return kept

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        """What is wanted of the peer's skeleton, as the leaves of a write plan."""
        existing = tensors_in(own)

        def target(path: tree.Path, leaf: Any) -> Any:
            if not tensors.is_tensor(leaf):
                return leaf
            old = existing.get(path)
            like = noted_layout(notes, path, leaf, old)
            return tensors.create(leaf, CPU if old is None else old.device, old if like is None else like, old)

        return tree.map_leaves(theirs, target)

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        """Make the changes that are not overwrites, and put what reverses them on the stack."""
        load_undoably(self.own(), self.subject.load_state_dict, state, undo)

    def settle(self) -> None:
        """All has been written, on every rank. This must not fail."""
