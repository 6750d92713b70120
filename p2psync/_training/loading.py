"""Delivering a peer's training state into our own objects: all of it, or none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from p2psync._delivery import header, shards, tensors
from p2psync._delivery.mismatch import invalid, mismatch
from p2psync._delivery.objects import NotUndone
from p2psync._delivery.plan import Loader, WritePlan
from p2psync._delivery.writes import plan_writes
from p2psync._errors import ProtocolError, StateMismatchError
from p2psync._format import tree
from p2psync._text import printable
from p2psync._training.part import tensors_in
from p2psync._training.ranks import Ranks
from p2psync._training.state import LOOSE, Parts, check_loadable

_ADVICE = "Build the model, the optimizer and the rest as the peer built its own, and give p2psync the same ones."


class Loading:
    """The destination of one `TrainingSync.load`."""

    def __init__(self, parts: Parts, group: dist.ProcessGroup | None) -> None:
        """Call it in the training thread."""
        check_loadable(parts)
        self._parts = parts
        self._own = {path: part.own() for path, part in parts.items()}
        sharded = any(map(shards.is_sharded, tensors_in(self._own).values()))
        sharded |= any(part.is_partitioned for part in parts.values())
        self.ranks = Ranks(dist.group.WORLD if group is None and sharded else group)
        self._has_agreed = False

    def plan(self, skeleton: Any) -> WritePlan:
        fields = _header(skeleton)
        with invalid("training state"):
            self._compare_ranks(skeleton)
            layouts = header.layouts(skeleton)
            theirs = tensors.recognise(skeleton, lambda path: layouts.get(tree.dotted(path)) if layouts else None)
            wanted = self._wanted(theirs, fields["parts"])
        return plan_writes(
            tree.nested(wanted),
            loads=[Loader(tree.dotted(path), functools.partial(self._load, path)) for path in self._parts],
            agree=self._agreement,
            finish=functools.partial(self._finish, skeleton.get("step")),
            advice=_ADVICE,
        )

    def was_undone(self, error: BaseException) -> bool:
        """Whether this failure of the commit has left all as it was."""
        return not self._has_agreed and not isinstance(error, NotUndone)

    def _compare_ranks(self, skeleton: Any) -> None:
        ours = any(part.is_partitioned for part in self._parts.values())
        if not (ours or header.partitioned(skeleton)):
            return
        there = header.rank_of(skeleton) or (0, 1)
        here = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if there != here:
            raise mismatch(
                ["it is the state of rank {} of {}, and this is rank {} of {}".format(*there, *here)],
                tensors.SHARDING_ADVICE if there[1] == here[1] else header.PARTITION_ADVICE,
            )

    def _finish(self, step: int, state: Any) -> Any:
        for part in self._parts.values():
            part.settle()
        return {**state, "step": step}

    def _wanted(self, skeleton: Any, notes: dict[str, Any]) -> dict[tree.Path, Any]:
        names = set(map(tree.dotted, self._parts))
        differences = [f"{printable(name)} is only at the peer" for name in notes if name not in {*names, "rng"}]
        wanted = {}
        for path, part in self._parts.items():
            name = tree.dotted(path)
            own = self._own[path]
            if path == LOOSE and (differences or not own):
                continue
            found = [] if name in notes or path == LOOSE else ["is only here"]
            if not found:
                wanted[path] = part.plan(own, tree.subtree(skeleton, path), notes.get(name, {}), found)
            differences += [f"{name} {difference}" for difference in found]
        if differences:
            raise mismatch(differences, _ADVICE)
        return wanted

    def _load(self, path: tree.Path, state: Any, undo: contextlib.ExitStack) -> None:
        self._parts[path].load(tree.subtree(state, path), undo)

    @contextlib.contextmanager
    def _agreement(self) -> Iterator[None]:
        with self.ranks.together():
            yield
        self._has_agreed = True


def _header(skeleton: Any) -> dict[str, Any]:
    fields = tree.subtree(skeleton, (header.KEY,))
    if not isinstance(fields, dict):
        raise StateMismatchError(
            "the peer has a state that no TrainingSync published. Use node.fetch(ticket, into=...) for it."
        )
    if fields.get("format") != header.FORMAT:
        raise ProtocolError(
            f"the peer sent a training state in format {printable(fields.get('format'), 20)}. Upgrade p2psync."
        )
    return fields
