"""The all-reduce of a sparse tensor: the ranks gather each other's entries, and each adds them up in the same order."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from p2psync.distributed._work import CollectiveError

Gather = Callable[[list[list[Tensor]], list[Tensor]], object]
"""An `allgather_coalesced` that waits."""


@torch.no_grad()
def all_reduce(tensor: Tensor, op: str, size: int, gather: Gather) -> None:
    """It blocks: what the ranks send depends on what they first tell each other, and no call may come between."""
    if op not in ("SUM", "AVG") or (op == "AVG" and not (tensor.is_floating_point() or tensor.is_complex())):
        raise ValueError(f"all_reduce cannot apply {op} to a sparse tensor of {tensor.dtype}. Use SUM, or to_dense()")
    own = tensor.coalesce().cpu()
    parts = [
        [own.indices().new_empty(own.sparse_dim(), count), own.values().new_empty(count, *own.values().shape[1:])]
        for count in _counts(own, size, gather)
    ]
    gather(parts, [own.indices(), own.values()])
    tensor.copy_(_total(parts, own, size if op == "AVG" else 1).to(tensor.device))
    if tensor.is_cuda:  # every stream is to see the result
        torch.cuda.current_stream(tensor.device).synchronize()


def _counts(own: Tensor, size: int, gather: Gather) -> list[int]:
    """How many entries each rank has."""
    header = torch.tensor([len(own.values()), own.sparse_dim(), *own.shape], device="cpu")
    gather(rows := [[torch.empty_like(header)] for _ in range(size)], [header])
    headers = [row.tolist() for (row,) in rows]
    for position, (count, sparse, *shape) in enumerate(headers):
        if [sparse, *shape] != headers[0][1:] or not 0 <= count <= math.prod(shape[:sparse]):
            raise CollectiveError(
                f"the ranks are out of step: in an all_reduce of sparse tensors, the group's rank 0 has the shape "
                f"{headers[0][2:]} with {headers[0][1]} sparse dimensions, and its rank {position} has {count} entries "
                f"in the shape {shape} with {sparse}."
            )
    return [count for count, *_ in headers]


def _total(parts: list[list[Tensor]], like: Tensor, divisor: int) -> Tensor:
    indices, values = zip(*parts, strict=True)
    sparse_shape = like.shape[: like.sparse_dim()]
    steps = torch.tensor([math.prod(sparse_shape[n + 1 :]) for n in range(len(sparse_shape))], device="cpu").long()
    every = torch.cat(indices, 1)
    distinct, places = (every * steps[:, None]).sum(0).unique(return_inverse=True)
    wide = torch.float32 if like.is_floating_point() and like.itemsize < 4 else like.dtype
    total = values[0].new_zeros(len(distinct), *values[0].shape[1:], dtype=wide)
    for where, rows in zip(places.split([len(rows) for rows in values]), values, strict=True):
        total.index_add_(0, where, rows.to(wide))  # a rank has no index twice, so the order is that of the ranks
    merged = every.new_empty(len(every), len(distinct)).index_copy_(1, places, every)
    total = total if divisor == 1 else total / divisor
    # The check keeps another rank's indices within the tensor.
    return torch.sparse_coo_tensor(
        merged, total.to(like.dtype), like.shape, device="cpu", check_invariants=True, is_coalesced=True
    )
