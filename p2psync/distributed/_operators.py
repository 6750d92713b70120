"""Collectives that reach torch's dispatcher, as the operators of the namespace `c10d`.

C++ calls a Python group's method only for some collectives, and which those are differs with each version. It hands
the others to these operators, as it does all collectives of gloo's and NCCL's groups.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from p2psync.distributed._base import unsupported
from p2psync.distributed._group import ProcessGroup

# Every call passes this key, after autograd and any tracing, and just before its device's kernel.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_GROUP = "process_group"
# An operator is named for its method, but for a last underscore and for these.
_METHODS = {"recv_any_source": "recv_anysource"}
_POSITIONAL = "output_split_sizes", "input_split_sizes", "dst", "src", "tag"

OnOther = Callable[[dist.ProcessGroup, str, Any], object]
"""Is told of a call on a group that is not ours: the group, the method's name and the input tensors."""


def intercept(on_other: OnOther) -> Callable[[], object]:
    """Returns how to undo it."""
    library = torch.library.Library("c10d", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, name = qualified.split("::")
        if namespace == "c10d" and "." not in name:
            operator = getattr(torch.ops.c10d, name).default
            names = [argument.name for argument in operator._schema.arguments]
            if _GROUP in names and not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, _KEY):
                method = _METHODS.get(name.rstrip("_"), name.rstrip("_"))
                kernel = functools.partial(_run, on_other, operator, method, names)
                library.impl(name, torch._disable_dynamo(kernel), _KEY.name, with_keyset=True)  # type: ignore[attr-defined]
    return library._destroy


def _run(on_other: OnOther, operator: Any, method: str, names: list[str], keys: Any, *args: Any, **more: Any) -> Any:
    tensors = args[: names.index(_GROUP)]
    group = dist.ProcessGroup.unbox(args[len(tensors)])
    if not isinstance(group, ProcessGroup):
        on_other(group, method, tensors[-1])
        return operator.redispatch(keys & _BELOW, *args, **more)
    given = dict(zip(names, args, strict=False)) | more  # those at their defaults are left out
    opts = SimpleNamespace(
        reduceOp=_reduce_op(given.get("reduce_op"), method),
        rootRank=given.get("root_rank", 0),
        timeout=datetime.timedelta(milliseconds=given.get("timeout", -1)),
    )
    if method == "monitored_barrier":
        return group.monitored_barrier(opts.timeout)
    if not hasattr(group, method):
        raise NotImplementedError(unsupported(operator.name()))
    arguments = [*(() if method == "barrier" else tensors), *(given[name] for name in _POSITIONAL if name in given)]
    work = getattr(group, method)(*arguments, *(() if "tag" in given else (opts,))).boxed()
    return work if len(operator._schema.returns) == 1 else (tensors[0], work)


def _reduce_op(boxed: Any, method: str) -> Any:
    if boxed is None:
        return None
    if not hasattr(boxed, "op") or boxed.op() == dist.ReduceOp.PREMUL_SUM.value:
        raise NotImplementedError(unsupported(f"{method} from C++ with a reduce operation that Python cannot read"))
    return dist.ReduceOp.RedOpType(boxed.op())
