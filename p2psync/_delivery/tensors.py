"""Tensors that are more than their bytes: DTensors, subclasses of `Parameter`, and wrappers such as torchao's.

Each travels as the plain tensors inside it, and is written by writing those. A wrapper becomes a dict of its inner
tensors, with a note under the key `tensor_subclass`. No class is ever imported because a peer names it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from p2psync._delivery import shards
from p2psync._delivery.layouts import Box, ShardLayout, describe_layout, whole
from p2psync._delivery.plan import Compose, Create, Misfit, Overwrite
from p2psync._errors import ProtocolError, UnsupportedValueError
from p2psync._format import tree
from p2psync._format.encoder import Encoder
from p2psync._format.slots import Slot, checked_shape
from p2psync._text import printable

CPU = torch.device("cpu")

_NOTE = "tensor_subclass"
_FORMAT = 1
SHARDING_ADVICE = "Give the tickets of all the peer's ranks, or the one from its sync.gather_ticket()."
LOCAL_ADVICE = "Join on as many ranks as the peer has, sharded alike, or fetch without these by include=."


@dataclass(frozen=True, eq=False)
class Wrapper:
    """Stands in a skeleton for a peer's wrapper."""

    kind: str
    shape: tuple[int, ...]
    settings: str
    """Its other attributes, as text to compare."""
    context: tuple[Any, ...]
    """The same as the one value that rebuilds it, if that can travel."""
    inner: dict[str, Any]


@dataclass(frozen=True)
class Shard:
    """Stands in a skeleton for a peer's DTensor."""

    local: Slot | Wrapper
    layout: ShardLayout


@dataclass(eq=False, slots=True)
class Spread(Slot):
    """Stands in a skeleton for a whole tensor whose shards several ranks hold. It has no blobs if some are missing."""

    layout: ShardLayout | None = None
    """The counterpart's."""
    cut: Callable[[Box], Slot | None] = lambda _: None
    """A slot for a box of it, if the ranks hold that box."""
    is_for_rank: bool = False
    owner: ShardLayout | None = None
    """For a plain statistic: the layout of the parameter to whose shard it belongs."""


def is_tensor(leaf: object) -> bool:
    """Whether a leaf of a skeleton stands for a tensor."""
    if isinstance(leaf, Slot):
        return leaf.is_tensor
    return isinstance(leaf, Wrapper | Shard)


def owner_of(leaf: object) -> ShardLayout | None:
    if isinstance(leaf, Wrapper):
        return next(filter(None, map(owner_of, leaf.inner.values())), None)
    return leaf.owner if isinstance(leaf, Spread) else None


def is_wrapper(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(type(value), "__tensor_flatten__") and not shards.is_sharded(value)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _settings(context: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+|device\([^)]*\)", "", repr(context))


def plain(value: Any) -> Any:
    """The form in which a value travels. It shares the value's memory."""
    if type(value) in (Tensor, Parameter) or not isinstance(value, Tensor):
        return value
    if shards.is_sharded(value):
        return plain(shards.local(value))
    if is_wrapper(value):
        names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
        note = {"format": _FORMAT, "class": _class_name(type(value)), "shape": tuple(value.shape)}
        note["settings"] = _settings(context)
        try:
            note["context"] = () if Encoder(context).blobs.values else (context,)
        except UnsupportedValueError:
            note["context"] = ()
        return {_NOTE: note, **{name: plain(getattr(value, name)) for name in names}}
    if issubclass(type(value), Parameter) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            return Parameter(Tensor.detach(value), value.requires_grad)
    return value


def recognise(skeleton: Any, layout_at: Callable[[tree.Path], ShardLayout | None], path: tree.Path = ()) -> Any:
    """Put a `Wrapper` or a `Shard` where `plain` took one apart. An invalid note raises any built-in exception."""
    if isinstance(skeleton, dict) and _NOTE in skeleton:
        note = skeleton[_NOTE]
        if note["format"] != _FORMAT:
            raise ProtocolError("the peer sent a tensor subclass in a later format. Upgrade p2psync.")
        inner = {name: recognise(item, lambda _: None) for name, item in skeleton.items() if name != _NOTE}
        if misfits := [item for item in inner.values() if isinstance(item, Misfit)]:
            return misfits[0]
        if not all(map(is_tensor, inner.values())):
            raise TypeError("a tensor subclass with other parts than tensors")
        context = tuple(note["context"])
        skeleton = Wrapper(str(note["class"]), checked_shape(note["shape"]), str(note["settings"]), context, inner)
    elif tree.is_container(skeleton):
        items = ((key, recognise(item, layout_at, (*path, key))) for key, item in tree.children(skeleton))
        return tree.like(skeleton, items)
    return Shard(skeleton, layout) if is_tensor(skeleton) and (layout := layout_at(path)) else skeleton


def _layouts_differ(theirs: ShardLayout | None, ours: ShardLayout | None) -> Misfit:
    return Misfit(f"is {describe_layout(theirs)} at the peer, and {describe_layout(ours)} here", SHARDING_ADVICE)


def _local_part(theirs: Any, layout: ShardLayout | None) -> Any:
    """What a rank with this layout holds of the peer's tensor, or a `Misfit`."""
    if layout is None and type(theirs) is Slot:
        return theirs
    there, shape = _whereabouts(theirs)
    box = whole(shape) if layout is None else layout.box if layout.shape == shape else None
    if isinstance(theirs, Spread):
        part: object = None if box is None else theirs.cut(box)
    else:
        both_whole = box == whole(shape) and (there is None or there.box == box)
        same = there == layout or (None in (there, layout) and both_whole)
        part = (theirs.local if isinstance(theirs, Shard) else theirs) if same else None
    return _layouts_differ(there, layout) if part is None else part


def _whereabouts(theirs: Any) -> tuple[ShardLayout | None, tuple[int, ...]]:
    """Its layout at the peer, and the shape of the whole."""
    there = theirs.layout if isinstance(theirs, Shard | Spread) else None
    return there, theirs.shape if there is None else there.shape


def overwrite(theirs: Any, target: Any, view: Callable[[Any], Any] = lambda tensor: tensor) -> Any:
    """The leaf of a write plan that writes the peer's value into the target, through a `view` of each plain tensor."""
    layout = None if type(target) in (Tensor, Parameter) else shards.layout_of(target)
    theirs = _local_part(theirs, layout)
    if isinstance(theirs, Misfit):
        return theirs
    if layout is not None:
        inner = overwrite(theirs, shards.local(target), view)
    elif is_wrapper(target) or isinstance(theirs, Wrapper):
        inner = _overwrite_wrapper(theirs, target, view)
    elif (writable := view(plain(target))) is target:
        return Overwrite(theirs, target)
    else:
        inner = Overwrite(theirs, writable)
    return inner if isinstance(inner, Misfit) else Compose(inner, lambda _: target)


def _overwrite_wrapper(theirs: Slot | Wrapper, target: Any, view: Callable[[Any], Any]) -> Any:
    there = f"a {printable(theirs.kind)}" if isinstance(theirs, Wrapper) else "a plain tensor"
    here = f"a {_class_name(type(target))}" if is_wrapper(target) else "a plain tensor"
    if isinstance(theirs, Wrapper) and there == here:
        names, context = target.__tensor_flatten__()
        ours = (tuple(target.shape), sorted(names), _settings(context))
        if (other := (theirs.shape, sorted(map(str, theirs.inner)), theirs.settings)) == ours:
            return {name: overwrite(theirs.inner[name], getattr(target, name), view) for name in names}
        there, here = f"{there} with {printable(other, 600)}", f"one with {ours}"
    return Misfit(f"is {there} at the peer, and {here} in the target")


def create(theirs: Any, device: torch.device, like: Tensor | None, replaces: Any = None) -> Any:
    """The leaf of a write plan that makes the peer's tensor anew. `like` lends its strides and its mesh."""
    there, shape = _whereabouts(theirs)
    if like is None and there is not None and (isinstance(theirs, Shard) or theirs.is_for_rank):
        return _layouts_differ(there, None)
    layout = _layout_beside(shards.layout_of(like), theirs)
    theirs = _local_part(theirs, layout)
    if isinstance(theirs, Misfit):
        return theirs
    if layout is not None:
        model: Any = like
        stride = (model if tuple(model.shape) == shape else torch.empty(shape, device="meta")).stride()
        return create_on_mesh(Shard(theirs, layout), model.device_mesh, stride, device, model, replaces)
    old = None if replaces is None else shards.local(replaces)
    if isinstance(theirs, Wrapper):
        return _create_wrapper(theirs, device, old)
    lender = None if like is None else plain(like)
    return Create(theirs, device, lender if isinstance(lender, Tensor) else None, old)


def _layout_beside(own: ShardLayout | None, theirs: Any) -> ShardLayout | None:
    """How a new tensor is sharded beside one of ours, as a statistic is beside its parameter."""
    there, shape = _whereabouts(theirs)
    if own is None:
        return None
    if isinstance(theirs, Shard) and there is not None and there[2:] == own[2:]:
        return there
    if own.shape == shape and (there is not None or shape):
        return own
    if there is None:
        return None
    placements = there.placements if len(there.mesh) == len(own.mesh) else ("Replicate()",) * len(own.mesh)
    return own._replace(shape=shape, placements=placements)


def create_on_mesh(
    theirs: Shard, mesh: Any, stride: tuple[int, ...], device: torch.device, like: Any = None, replaces: Any = None
) -> Any:
    layout = theirs.layout
    placements = shards.placements_named(layout.placements, () if like is None else like.placements)
    if placements is None:
        return _layouts_differ(layout, shards.layout_of(like))
    shard = create(theirs.local, device, None if like is None else shards.local(like), replaces)
    build = functools.partial(shards.as_dtensor, mesh=mesh, placements=placements, shape=layout.shape, stride=stride)
    return Compose(shard, functools.partial(_assembled, "DTensor", build))


def _create_wrapper(theirs: Wrapper, device: torch.device, old: Any) -> Any:
    """Its class is that of the tensor which it replaces, or one that `torch.load(weights_only=True)` allows."""
    allowed = [type(old), *torch.serialization.get_safe_globals()]
    classes = (kind for kind in allowed if isinstance(kind, type) and hasattr(kind, "__tensor_unflatten__"))
    kind: Any = next((kind for kind in classes if _class_name(kind) == theirs.kind), None)
    contexts = list(theirs.context)
    if kind is type(old) and _settings(context := old.__tensor_flatten__()[1]) == theirs.settings:
        contexts.append(context)
    if kind is None or not contexts:
        return Misfit(
            f"is a {printable(theirs.kind)} at the peer, which cannot be made here",
            "Import its library and allow the class with torch.serialization.add_safe_globals, or have the object "
            "make its own first, as an optimizer does in a step.",
        )

    def build(inner: dict[str, Tensor]) -> Any:
        stride = torch.empty(theirs.shape, device="meta").stride()
        return kind.__tensor_unflatten__(inner, contexts[0], theirs.shape, stride)

    inner = {name: create(item, device, None, _inner(old, name)) for name, item in theirs.inner.items()}
    return Compose(inner, functools.partial(_assembled, kind.__name__, build))


def _inner(wrapper: Any, name: str) -> Any:
    return getattr(wrapper, name) if is_wrapper(wrapper) and name in wrapper.__tensor_flatten__()[0] else None


def _assembled(kind: str, build: Callable[[Any], Any], parts: Any) -> Any:
    try:
        return build(parts)
    except Exception as error:  # the class's own code, on the peer's values
        raise ProtocolError(f"the peer sent an invalid {kind} ({printable(error)}).") from None
