"""What a collective moves from whom to whom, and whether the ranks' calls agree on that. No I/O and no clock."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from blake3 import blake3

from p2psync._collectives.job.messages import Call
from p2psync._errors import ProtocolError
from p2psync._packing import pack
from p2psync._text import printable

ID_BYTES = 16
# In `Call.ranks`, as the source of a `recv`.
ANY_RANK = -1
_SHOWN = 4
_KEEP_IN_STEP = (
    "Every rank must make the same calls in the same order. Look for a loop or a branch that depends on a rank's "
    "own data."
)


class _Pattern(NamedTuple):
    """A collective consists of *flows*. Each takes a segment from some ranks, and gives it, or the reduction, to some.

    Both functions are also given the size of the group and the position of its root.
    """

    flows: Callable[[int, int, int], tuple[Sequence[int], Sequence[int]]]
    """For a position in the group, the flow of each of its inputs, and of each of its outputs."""
    ends: Callable[[int, int, int], tuple[Sequence[int], Sequence[int]]]
    """For a flow, the positions that it takes from, and those that it gives to."""


_PATTERNS = {
    "barrier": _Pattern(lambda at, n, root: ((), ()), lambda flow, n, root: ((), ())),
    "send": _Pattern(lambda at, n, root: ((), (0,)) if at else ((0,), ()), lambda flow, n, root: ((0,), (1,))),
    "broadcast": _Pattern(
        lambda at, n, root: ((0,), ()) if at == root else ((), (0,)),
        lambda flow, n, root: ((root,), (*range(root), *range(root + 1, n))),
    ),
    "all_reduce": _Pattern(lambda at, n, root: ((0,), (0,)), lambda flow, n, root: (range(n), range(n))),
    "reduce": _Pattern(lambda at, n, root: ((0,), (0,) * (at == root)), lambda flow, n, root: (range(n), (root,))),
    "reduce_scatter": _Pattern(lambda at, n, root: (range(n), (at,)), lambda flow, n, root: (range(n), (flow,))),
    "all_gather": _Pattern(lambda at, n, root: ((at,), range(n)), lambda flow, n, root: ((flow,), range(n))),
    "gather": _Pattern(lambda at, n, root: ((at,), range(n * (at == root))), lambda flow, n, root: ((flow,), (root,))),
    "scatter": _Pattern(lambda at, n, root: (range(n * (at == root)), (at,)), lambda flow, n, root: ((root,), (flow,))),
    "all_to_all": _Pattern(
        lambda at, n, root: (range(at * n, at * n + n), range(at, n * n, n)),
        lambda flow, n, root: ((flow // n,), (flow % n,)),
    ),
}
_ROOTED = {"broadcast": "from", "scatter": "from", "reduce": "to", "gather": "to"}


def _kind(call: Call) -> str:
    return "send" if call.kind == "recv" else call.kind


def is_message(call: Call) -> bool:
    return _kind(call) == "send"


def flows_at(call: Call, position: int) -> tuple[Sequence[int], Sequence[int]]:
    return _PATTERNS[_kind(call)].flows(position, len(call.ranks), call.root)


def ends_of(call: Call, flow: int) -> tuple[Sequence[int], Sequence[int]]:
    return _PATTERNS[_kind(call)].ends(flow, len(call.ranks), call.root)


def sequence_of(call: Call) -> tuple[object, ...]:
    """Calls are matched by their number within this. A `send` is in step only with its `recv`."""
    return call.group, call.ranks, call.tag if is_message(call) else None


def id_of(call: Call) -> bytes:
    return blake3(pack([*sequence_of(call), call.number])).digest(ID_BYTES)


def check(call: Call, world_size: int) -> None:
    """For a call from another machine."""
    ranks = set(call.ranks)
    if not (
        _kind(call) in _PATTERNS
        and call.rank in ranks
        and len(ranks) == len(call.ranks)
        and 0 <= min(ranks) <= max(ranks) < world_size
        and 0 <= call.root < len(ranks)
        and (not is_message(call) or len(ranks) == 2)
        and (len(call.inputs), len(call.outputs)) == (len(call.input_sizes), len(call.output_sizes))
    ):
        raise ProtocolError("the peer announced a call that cannot be.")


def describe(call: Call) -> str:
    """Such as `all_reduce(float32[2, 3], op=SUM)`."""
    sent, received = _listed(call.inputs), _listed(call.outputs)
    words = [f"{sent} into {received}" if sent and received and sent != received else sent or received]
    if call.op:
        words.append(f"op={call.op}")
    if call.kind in _ROOTED:
        words.append(f"{_ROOTED[call.kind]} rank {call.ranks[call.root]}")
    elif call.kind == "send":
        words.append(f"to rank {call.ranks[1]}")
    elif call.kind == "recv":
        words.append("from any rank" if call.ranks[0] == ANY_RANK else f"from rank {call.ranks[0]}")
    return printable(f"{call.kind}({', '.join(filter(None, words))})", 400)


def _listed(segments: tuple[str, ...]) -> str:
    if len(set(segments)) <= 1:
        return "".join(segments[:1])
    return f"[{', '.join(segments[:_SHOWN])}{', ...' * (len(segments) > _SHOWN)}]"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    shown = ", ".join(numbers[: 2 * _SHOWN]) + ", ..." * (len(numbers) > 2 * _SHOWN)
    return f"rank {shown}" if len(numbers) == 1 else f"ranks {shown}"


def deadlock(*waits: tuple[int, Call]) -> str:
    """For two ranks, each with the call that it waits in."""
    (one, call), (other, theirs) = sorted(waits, key=lambda wait: wait[0])
    return (
        f"the ranks are out of step: rank {one} waits in {describe(call)} for rank {other}, which waits for it in "
        f"{describe(theirs)}, on another group or as another message. {_KEEP_IN_STEP}"
    )


class Matching:
    """The calls that the ranks have made for one collective. Each costs no more than its own segments."""

    def __init__(self, first: Call) -> None:
        self.first = first
        self.positions = {rank: position for position, rank in enumerate(first.ranks)}
        self.missing = set(first.ranks)
        # While every segment is like the first one, as is usual, no call has to be compared flow by flow.
        self._usual = (*first.inputs, *first.outputs, "")[0], (*first.input_sizes, *first.output_sizes, 0)[0]
        self._uncompared: list[Call] = []
        self._seen: dict[int, tuple[tuple[str, int], Call]] = {}  # for each flow, its tensor as somebody has it

    def add(self, call: Call) -> str | None:
        """Returns what is wrong, if the call does not fit an earlier one."""
        self.missing.discard(call.rank)
        if (other := self._clash(call)) is None:
            return None
        if other is call:
            return f"rank {call.rank} called {describe(call)}, whose inputs and outputs do not fit each other."
        one, other = sorted((call, other), key=lambda each: each.rank)
        number = f"message {call.number + 1} between" if is_message(call) else f"collective {call.number + 1} of"
        return (
            f"the ranks are out of step: rank {one.rank} called {describe(one)} where rank {other.rank} called "
            f"{describe(other)}, as {number} {name_ranks(call.ranks)}. {_KEEP_IN_STEP}"
        )

    def _clash(self, call: Call) -> Call | None:
        first = self.first
        if (_kind(call), call.op, call.root) != (_kind(first), first.op, first.root):
            return first
        texts, sizes = call.inputs + call.outputs, call.input_sizes + call.output_sizes
        if tuple(map(len, flows_at(call, self.positions[call.rank]))) != (len(call.inputs), len(call.outputs)):
            return call
        if not self._seen and texts.count(self._usual[0]) == sizes.count(self._usual[1]) == len(texts):
            self._uncompared.append(call)
            return None
        for earlier in self._uncompared:
            self._compare(earlier)
        self._uncompared.clear()
        return self._compare(call)

    def _compare(self, call: Call) -> Call | None:
        flows = itertools.chain(*flows_at(call, self.positions[call.rank]))
        tensors = zip(call.inputs + call.outputs, call.input_sizes + call.output_sizes, strict=True)
        for flow, tensor in zip(flows, tensors, strict=True):
            known, other = self._seen.setdefault(flow, (tensor, call))
            if known != tensor:
                return other
        return None
