"""Carrying out a write plan that has tensors, in the stages that `plan` describes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from p2psync._delivery.fit import why_unfit
from p2psync._delivery.mismatch import ADVICE, mismatch
from p2psync._delivery.plan import Compose, Create, Loader, Misfit, Overwrite, WritePlan, blobs_in, leaves_in
from p2psync._delivery.received import Received
from p2psync._errors import LimitExceededError, StateMismatchError
from p2psync._format import tree
from p2psync._format.slots import Slot, first_ties, memory_key
from p2psync._format.torch_dtypes import as_torch
from p2psync._format.torch_values import dress
from p2psync._format.tree import Path
from p2psync._staging import Streams
from p2psync._text import printable


def can_write(wanted: Any, taken: set[object]) -> bool:
    """Whether these overwrites fit, into dense memory that is not `taken`. If so, it is taken now."""
    leaves = [leaf for _, leaf in leaves_in(wanted)]
    if any(isinstance(o, Misfit) or o.slot.kind != "tensor" or why_unfit(o.slot.signature, o.target) for o in leaves):
        return False
    memory = {memory_key(overwrite.target) for overwrite in leaves}
    if free := taken.isdisjoint(memory):
        taken |= memory
    return free


def plan_writes(
    wanted: Any,
    *,
    loads: Sequence[Loader] = (),
    agree: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    finish: Callable[[Any], Any] = lambda state: state,
    similar: Sequence[tuple[Tensor, Slot]] = (),
    differences: Sequence[str] = (),
    advice: str = ADVICE,
) -> WritePlan:
    """Raises `StateMismatchError` if a target cannot take its value.

    Args:
        wanted: The state to deliver, with the leaves that `plan` describes.
        loads: The objects' own code, in order.
        agree: Surrounds all that may fail in the commit. Ranks use it to fail together.
        finish: Runs last, and must not fail. The commit returns what it makes of the state.
        similar: Further tensors that may hold a slot's bytes already.
        differences: What the destination has found not to fit. It is raised along with what is found here.
        advice: The last line of a mismatch.
    """
    leaves = [pair for pair in leaves_in(wanted) if type(pair[1]) in (Overwrite, Create, Misfit)]
    overwrites = [pair for pair in leaves if isinstance(pair[1], Overwrite)]
    misfits = [(path, leaf) for path, leaf in leaves if isinstance(leaf, Misfit)]
    if found := [*(f"{tree.show(path)} {leaf.reason}" for path, leaf in misfits), *_unfit(overwrites), *differences]:
        raise mismatch(found, next((leaf.advice for _, leaf in misfits if leaf.advice), advice))
    creations = [leaf for _, leaf in leaves if isinstance(leaf, Create)]
    candidates = [*((new.replaces, new.slot) for new in creations if new.replaces is not None), *similar]
    own = [(leaf.target, leaf.slot.blobs[0]) for _, leaf in overwrites if leaf.slot.kind == "tensor"]
    devices = [*(tensor.device for tensor, _ in own), *(new.device for new in creations)]
    own += [
        (old, slot.blobs[0]) for old, slot in candidates if slot.kind == "tensor" and not why_unfit(slot.signature, old)
    ]

    def prepare(received: Received) -> Callable[..., Any]:
        # Where the bulk goes elsewhere, a few leftovers must not keep the whole buffer alive.
        state = _Builder(received, copy=bool(overwrites or creations)).build(wanted)
        delivery = _Delivery(received, overwrites, advice)
        return functools.partial(delivery.commit, state, loads, agree, finish)

    return WritePlan(blobs_in(wanted), prepare, own, next((d for d in devices if d.type == "cuda"), None))


def _unfit(overwrites: Sequence[tuple[Path, Overwrite]]) -> list[str]:
    return [f"{tree.show(path)} {why}" for path, o in overwrites if (why := why_unfit(o.slot.signature, o.target))]


class _Builder:
    """Makes the state's new values. What is tied at the peer, or is one leaf here, becomes one object."""

    def __init__(self, received: Received, *, copy: bool) -> None:
        self._received = received
        self._copy = copy
        self._allocated: dict[tuple[int, torch.device], Tensor] = {}
        self._made: dict[object, Any] = {}

    def build(self, wanted: Any) -> Any:
        state = tree.map_objects(wanted, self._value)
        self._received.write((tensor, blob) for (blob, _), tensor in self._allocated.items())
        return state

    def _value(self, _: Path, leaf: Any) -> Any:
        if isinstance(leaf, Overwrite):
            return leaf.target
        if isinstance(leaf, Slot):
            return self._received.value(leaf, copy=self._copy)
        if isinstance(leaf, Compose):
            if leaf not in self._made:
                self._made[leaf] = leaf.build(tree.map_leaves(leaf.parts, self._value))
            return self._made[leaf]
        return self._created(leaf) if isinstance(leaf, Create) else leaf

    def _created(self, new: Create) -> Any:
        slot, device = new.slot, new.device
        if slot.kind != "tensor":
            value = self._received.value(slot, copy=True)
            if device.type == "cpu" or not slot.is_tensor:
                return value
            if (slot, device) not in self._made:
                with self._received.streams.activate(device):
                    self._made[slot, device] = dress(slot, value.detach().to(device))
        elif (slot, device) not in self._made:
            if (key := (slot.blobs[0], device)) not in self._allocated:
                self._allocated[key] = _allocate(new, self._received.streams)
            self._made[slot, device] = dress(slot, self._allocated[key].detach())
        return self._made[slot, device]


def _allocate(new: Create, streams: Streams) -> Tensor:
    slot, like, dtype = new.slot, new.like, as_torch(new.slot.dtype)
    try:
        with streams.activate(new.device):
            if like is not None and like.layout == torch.strided and like.shape == slot.shape:
                return torch.empty_like(like, dtype=dtype, device=new.device)
            return torch.empty(slot.shape, dtype=dtype, device=new.device)
    except torch.OutOfMemoryError:
        raise LimitExceededError(
            f"{new.device} has no room for the state. Free some of its memory, or fetch with into= or to the CPU. "
            "What has arrived is kept."
        ) from None


class _Delivery:
    """The writes into the caller's memory, sorted by whether they can fail."""

    def __init__(self, received: Received, overwrites: Sequence[tuple[Path, Overwrite]], advice: str) -> None:
        self._received = received
        self._overwrites = overwrites
        self._advice = advice
        self._arrays: list[tuple[Any, Any]] = []
        self._structured: list[Loader] = []
        dense = []
        for pair in overwrites:
            path, overwrite = pair
            slot, target = overwrite.slot, overwrite.target
            if slot.kind == "array":
                self._arrays.append((target, received.value(slot)))
            elif slot.kind != "tensor":
                copy = functools.partial(_copy_structured, target, received.value(slot, copy=True))
                self._structured.append(Loader(tree.show(path), copy))
            else:
                dense.append(pair)
        self._dense = []
        for index, first in enumerate(first_ties([overwrite.target for _, overwrite in dense])):
            (path, overwrite), other = dense[index], dense[first][1].slot.blobs[0]
            (blob,) = overwrite.slot.blobs
            if index == first:
                self._dense.append((overwrite.target, blob))
            elif other != blob and not np.array_equal(received.bytes_of(other), received.bytes_of(blob)):
                tied = f"{tree.show(dense[first][0])} and {tree.show(path)} are tied here, but differ there"
                raise mismatch([tied], advice)

    def commit(
        self,
        state: Any,
        loads: Sequence[Loader],
        agree: Callable[[], contextlib.AbstractContextManager[object]],
        finish: Callable[[Any], Any],
        *,
        streams: Streams | None = None,
        unchanged: Collection[int] = (),
    ) -> Any:
        """The caller holds signals back.

        Args:
            streams: The CUDA streams to respect, if not those that the fetch began on.
            unchanged: The manifest's chunks that the dense targets are known to hold. They are not written.
        """
        streams = streams or self._received.streams
        with contextlib.ExitStack() as undo:
            with agree():
                for load in (*self._structured, *loads):
                    self._run(load, state, undo)
                if unfit := _unfit(self._overwrites):  # a target may have been converted or freed since
                    raise mismatch(unfit, self._advice)
                self._received.stager.check_readable((t.device for t, _ in self._dense if t.is_cuda), streams)
            self._received.write(self._dense, streams, unchanged)
            for target, value in self._arrays:
                target[...] = value
            undo.pop_all()
        return finish(state)

    def _run(self, load: Loader, state: Any, undo: contextlib.ExitStack) -> None:
        try:
            load.run(state, undo)
        except Exception as error:
            raise StateMismatchError(
                f"{load.name} refused the peer's state ({printable(repr(error), 400)}). {self._advice}"
            ) from error


def _copy_structured(target: Tensor, value: Tensor, _: object, undo: contextlib.ExitStack) -> None:
    """Torch refuses to copy sparse and quantized tensors for reasons that their signatures do not show."""

    def copy(source: Tensor) -> None:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(source)

    if target.is_quantized and target.qscheme() != value.qscheme():
        raise ValueError(f"it is {value.qscheme()} at the peer, and {target.qscheme()} here")
    undo.callback(copy, target.detach().clone())
    copy(value)
