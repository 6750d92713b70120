"""torch.distributed's `ProcessGroup`: each method turns its arguments into calls."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from p2psync._collectives.job import fold
from p2psync._collectives.job.matching import ANY_RANK, is_message
from p2psync._collectives.job.messages import Call
from p2psync._staging import Streams
from p2psync.distributed import _sparse
from p2psync.distributed._arguments import (
    Tensors,
    check_holds,
    dense,
    filled_in,
    flattened,
    listed,
    only,
    operation,
    pieces,
    rows_of,
    sources,
)
from p2psync.distributed._base import Base
from p2psync.distributed._meetings import is_meeting
from p2psync.distributed._rank import Rank, Request, Streak
from p2psync.distributed._work import KEEPS_PYTHON_WORK, CollectiveError, StandInForCpp, Work


class _Part(NamedTuple):
    """The segments of one call."""

    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    whole: Tensor | None = None
    """A strided tensor that has to be copied to be cut up. `inputs` then only stand for its pieces' shapes."""


def _opaque(method: Callable[..., Work]) -> Any:
    """torch.compile must call it, and not trace it."""
    method = torch._disable_dynamo(method)  # type: ignore[attr-defined]
    return method if KEEPS_PYTHON_WORK else StandInForCpp(method)


def _check_not_capturing(kind: str, tensors: Sequence[Tensor]) -> None:
    if (device := next((tensor.device for tensor in tensors if tensor.is_cuda), None)) is not None:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise CollectiveError(
                    f"{kind} cannot be captured in a CUDA graph, as it goes through host memory. Call it outside the "
                    "graph, or on an NCCL group whose ranks are all on one machine."
                )


class ProcessGroup(Base):
    def __init__(self, rank: Rank, ranks: Sequence[int], store: Store, timeout: float | None) -> None:
        """`ranks` are the members' global ranks, in the group's order."""
        self._position = list(ranks).index(rank.seat.rank)
        super().__init__(self._position, len(ranks), store, timeout)
        self._rank, self._ranks, self._id = rank, tuple(ranks), rank.name_group(ranks)
        self._streak = Streak()
        self._is_aborted = False

    def _start(
        self, kind: str, parts: Sequence[_Part], results: Sequence[Tensor], opts: Any = None, **fields: Any
    ) -> Work:
        """`fields` are those of each `Call`, but for `op`, which is torch's."""
        if self._is_aborted:
            raise CollectiveError("this process group has been aborted.")
        _check_not_capturing(kind, [tensor for part in parts for tensor in (*part.inputs[:1], *part.outputs[:1])])
        if self._rank.seat.shares and is_meeting(kind, is_of_sizes=all(it.dtype == torch.long for it in results)):
            self._rank.seat.flush()
        op, factor = operation(fields.pop("op")) if "op" in fields else ("", None)
        blank = Call(kind, self._id, fields.pop("ranks", self._ranks), op=op, rank=self._rank.seat.rank, **fields)
        work, streams, seconds, requests = Work(results, len(parts)), Streams.capture(), self._limit(opts), []
        if self._streak.is_over:
            self._streak = Streak()
        streak = Streak() if is_message(blank) else self._streak
        for part in parts:
            inputs, outputs = ([dense(tensor) for tensor in side] for side in (part.inputs, part.outputs))
            dtype = next((tensor.dtype for tensor in (*inputs, *outputs)), torch.uint8)
            if op and (not fold.supports(op, dtype) or any(tensor.dtype != dtype for tensor in (*inputs, *outputs))):
                raise ValueError(f"{kind} cannot apply {op} to {dtype}, or to tensors of several dtypes")
            call, (reads, make_inputs) = filled_in(blank, inputs, outputs, dtype), sources(inputs, part.whole, factor)
            requests.append(Request(call, reads, make_inputs, outputs, seconds, streams, work, streak))
        for request in requests:
            self._rank.enqueue(request)
        work.ranks = self._ranks
        self._note(work)
        return work

    def _each(self, tensors: Sequence[Tensor] | Sequence[Sequence[Tensor]]) -> list[Tensor]:
        if len(row := flattened(tensors)) != self.size():
            raise ValueError(f"the list must have a tensor for each of the {self.size()} ranks, and it has {len(row)}")
        return row

    def _root(self, opts: Any) -> int:
        root: int = opts if isinstance(opts, int) else 0 if opts is None else opts.rootRank
        if not 0 <= root < self.size():
            raise ValueError(f"the root must be one of the group's {self.size()} ranks, not {root}")
        return root

    @_opaque
    def allreduce(self, tensors: Tensors, opts: Any = None, *, op: Any = None) -> Work:
        tensors, op = listed(tensors), opts if op is None else op
        if tensors and all(tensor.is_sparse for tensor in tensors):
            return self._allreduce_sparse(tensors, opts, op)
        return self._start("all_reduce", [_Part([tensor], [tensor]) for tensor in tensors], tensors, opts, op=op)

    def _allreduce_sparse(self, tensors: list[Tensor], opts: Any, op: Any) -> Work:
        _check_not_capturing("all_reduce", tensors)
        for tensor in tensors:
            _sparse.all_reduce(
                tensor, operation(op)[0], self.size(), lambda *sides: self.allgather_coalesced(*sides, opts).wait()
            )
        return Work(tensors, 0)

    @_opaque
    def broadcast(self, tensors: Tensors, opts: Any = None, *, root: int | None = None) -> Work:
        root, tensor = self._root(opts if root is None else root), only(tensors)
        part = _Part(inputs=[tensor]) if root == self._position else _Part(outputs=[tensor])
        return self._start("broadcast", [part], [tensor], opts, root=root)

    @_opaque
    def reduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> Work:
        root, tensor = self._root(opts), only(tensors)
        part = _Part([tensor], [tensor] if root == self._position else [])
        return self._start("reduce", [part], [tensor], opts, root=root, op=opts if op is None else op)

    @_opaque
    def allgather(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Work:
        return self._start("all_gather", [_Part([only(inputs)], self._each(outputs))], flattened(outputs), opts)

    @_opaque
    def allgather_coalesced(self, outputs: Sequence[Sequence[Tensor]], inputs: Tensors, opts: Any = None) -> Work:
        parts = [_Part([tensor], self._each([row[n] for row in outputs])) for n, tensor in enumerate(listed(inputs))]
        return self._start("all_gather", parts, flattened(outputs), opts)

    @_opaque
    def all_gather_single(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        pairs = zip(listed(outputs), listed(inputs), strict=True)
        parts = [_Part([own], pieces(whole, own, self.size())) for whole, own in pairs]
        return self._start("all_gather", parts, listed(outputs), opts)

    @_opaque
    def reduce_scatter(self, outputs: Tensors, inputs: Any, opts: Any = None, *, op: Any = None) -> Work:
        part = _Part(self._each(inputs), [only(outputs)])
        return self._start("reduce_scatter", [part], listed(outputs), opts, op=opts if op is None else op)

    @_opaque
    def reduce_scatter_single(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        parts = []
        for own, whole in zip(listed(outputs), listed(inputs), strict=True):
            if dense(whole).is_contiguous():
                parts.append(_Part(pieces(whole, own, self.size()), [own]))
            else:
                check_holds(whole, own, self.size())
                parts.append(_Part([own] * self.size(), [own], dense(whole)))
        return self._start("reduce_scatter", parts, listed(outputs), opts, op=opts)

    @_opaque
    def gather(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Work:
        root = self._root(opts)
        part = _Part([only(inputs)], self._each(outputs) if root == self._position else [])
        return self._start("gather", [part], part.outputs, opts, root=root)

    @_opaque
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = self._root(opts)
        part = _Part([input], pieces(output, input, self.size()) if root == self._position else [])
        return self._start("gather", [part], [output], opts, root=root)

    @_opaque
    def scatter(self, outputs: Tensors, inputs: Any, opts: Any = None) -> Work:
        root = self._root(opts)
        part = _Part(self._each(inputs) if root == self._position else [], [only(outputs)])
        return self._start("scatter", [part], part.outputs, opts, root=root)

    @_opaque
    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self._start("all_to_all", [_Part(self._each(inputs), self._each(outputs))], outputs, opts)

    @_opaque
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int], opts: Any = None
    ) -> Work:
        part = _Part(rows_of(input, input_sizes, self.size()), rows_of(output, output_sizes, self.size()))
        return self._start("all_to_all", [part], [output], opts)

    @_opaque
    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", [_Part()], [], opts)

    def monitored_barrier(self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier here names the ranks that it waits for."""
        opts = dist.BarrierOptions()
        if timeout is not None:
            opts.timeout = timeout
        self.barrier(opts).wait()

    @_opaque
    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        ranks = self._rank.seat.rank, self._other(destination)
        return self._start("send", [_Part(inputs=[only(tensors)])], listed(tensors), ranks=ranks, tag=tag)

    @_opaque
    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        ranks = self._other(source), self._rank.seat.rank
        return self._start("recv", [_Part(outputs=[only(tensors)])], listed(tensors), ranks=ranks, tag=tag)

    @_opaque
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        ranks = ANY_RANK, self._rank.seat.rank
        return self._start("recv", [_Part(outputs=[only(tensors)])], listed(tensors), ranks=ranks, tag=tag)

    def _other(self, position: int) -> int:
        if not 0 <= position < self.size() or position == self._position:
            raise ValueError(f"the other side must be another of the group's {self.size()} ranks, not {position}")
        return self._ranks[position]

    # Torch has renamed these, and their coalesced forms take lists.
    allreduce_coalesced = allreduce
    all_gather_single_coalesced = _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    reduce_scatter_single_coalesced = _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def abort(self) -> None:
        """The other ranks may have its unfinished calls already, so those can only end with the job."""
        self._is_aborted = True
        if self._unfinished():
            self._rank.seat.fail(f"rank {self._rank.seat.rank} aborted a process group that had unfinished calls.")
        self.shutdown()
