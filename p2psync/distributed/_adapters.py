"""Torch's functions that work only with a backend that they know by name, in forms that work with ours too."""

from __future__ import annotations

import datetime
import functools
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.distributed.constants import default_pg_timeout
from torch.distributed.nn.functional import _AllGatherBase

from p2psync.distributed._group import ProcessGroup

# Earlier, `split_group` sorts each part's ranks, and gives None to a rank that is in no part.
_SPLIT_KEEPS_ORDER = torch.__version__ >= "2.14"

Replacement = tuple[object, str, object]
"""An object, and the name and new value of its attribute."""


def replacements(make_group: Callable[..., Any]) -> Iterator[Replacement]:
    """`make_group` stands for `_new_process_group_helper`."""
    yield from _in_c10d("split_group", functools.partial(split_group, make_group, Counter()))
    for adapter in (monitored_barrier, _set_pg_timeout, _get_pg_default_device):
        if theirs := getattr(c10d, adapter.__name__, None):
            yield from _in_c10d(adapter.__name__, functools.wraps(theirs)(functools.partial(adapter, theirs)))
    yield _AllGatherBase, "backward", staticmethod(functools.partial(_scatter_gradient, _AllGatherBase.backward))
    keep = functools.partial(_notify_and_keep, Join.notify_join_context, weakref.WeakKeyDictionary())
    yield Join, "notify_join_context", staticmethod(keep)


def _in_c10d(name: str, value: object) -> Iterator[Replacement]:
    """Torch's public functions are also attributes of `torch.distributed`."""
    return ((module, name, value) for module in (c10d, dist) if hasattr(module, name))


def split_group(
    make_group: Callable[..., Any],
    names: Counter[tuple[int, ...]],
    /,
    parent_pg: Any = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: datetime.timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """Torch's own splits an NCCL communicator. This makes a new group, which only its members need know of."""
    parent = parent_pg or c10d._get_default_group()
    members, given = dist.get_process_group_ranks(parent), [rank for part in split_ranks or () for rank in part]
    if not (split_ranks and all(split_ranks) and len(set(given) & set(range(len(members)))) == len(given)):
        raise ValueError(f"split_ranks must be lists of the parent group's {len(members)} ranks, with none twice")
    if (own := next((part for part in split_ranks if parent.rank() in part), None)) is None:
        return dist.GroupMember.NON_GROUP_MEMBER if _SPLIT_KEEPS_ORDER else None
    ranks = [members[rank] for rank in (own if _SPLIT_KEEPS_ORDER else sorted(own))]
    names[tuple(ranks)] += 1
    name = hashlib.sha256(f"split {ranks} {names[tuple(ranks)]}".encode()).hexdigest()[:32]
    place = len(ranks), ranks.index(dist.get_rank()), ranks
    options = {"backend_options": pg_options, "timeout": timeout or default_pg_timeout, "group_desc": group_desc}
    group, _ = make_group(*place, backend or dist.get_backend(parent), c10d._get_default_store(), name, **options)
    c10d._world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(ranks)}
    return group


def _ours(group: Any) -> ProcessGroup | None:
    group = c10d._get_default_group() if group is None else group
    return group if isinstance(group, ProcessGroup) else None


def monitored_barrier(
    theirs: Callable[..., None], /, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    limit = datetime.timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    if ours := _ours(group):
        return ours.monitored_barrier(limit, wait_all_ranks)
    return theirs(group, limit, wait_all_ranks)


def _set_pg_timeout(theirs: Callable[..., None], /, timeout: datetime.timedelta, group: Any = None) -> None:
    return ours.set_timeout(timeout) if (ours := _ours(group)) else theirs(timeout, group)


def _get_pg_default_device(theirs: Callable[..., torch.device], /, group: Any = None) -> torch.device:
    """FSDP1 and checkpoints put their tensors there. Torch's says the CPU for any group that takes CPU tensors."""
    return ours.default_device if (ours := _ours(group)) else theirs(group)


def _scatter_gradient(theirs: Callable[..., Any], context: Any, gradient: torch.Tensor) -> Any:
    if not (ours := _ours(context.group)):
        return theirs(context, gradient)
    own = gradient.new_empty(len(gradient) // ours.size(), *gradient.shape[1:])
    ours.reduce_scatter_single(own, gradient).wait()
    return None, own, None


def _notify_and_keep(theirs: Callable[[Any], Any], kept: weakref.WeakKeyDictionary[Any, Any], joinable: Any) -> Any:
    """DDP gives this `Work` to C++ for the backward pass, and C++ does not keep its Python half alive."""
    work = theirs(joinable)
    if isinstance(joinable, torch.nn.Module):
        kept[joinable] = work
    return work
