"""What a collective moves from whom to whom, and whether the ranks' calls agree on that. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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


class Segment(NamedTuple):
    position: int
    """Of the rank in its group."""
    number: int


class Flow(NamedTuple):
    """These inputs are reduced, if there are several, and the result goes to these outputs."""

    sources: list[Segment]
    targets: list[Segment]


def _each(count: int, number: int) -> list[Segment]:
    return [Segment(position, number) for position in range(count)]


_FLOWS: dict[str, Callable[[int, int], list[Flow]]] = {
    "barrier": lambda n, root: [],
    "send": lambda n, root: [Flow([Segment(0, 0)], [Segment(1, 0)])],
    "broadcast": lambda n, root: [Flow([Segment(root, 0)], [s for s in _each(n, 0) if s.position != root])],
    "all_reduce": lambda n, root: [Flow(_each(n, 0), _each(n, 0))],
    "reduce": lambda n, root: [Flow(_each(n, 0), [Segment(root, 0)])],
    "reduce_scatter": lambda n, root: [Flow(_each(n, i), [Segment(i, 0)]) for i in range(n)],
    "all_gather": lambda n, root: [Flow([Segment(i, 0)], _each(n, i)) for i in range(n)],
    "gather": lambda n, root: [Flow([Segment(i, 0)], [Segment(root, i)]) for i in range(n)],
    "scatter": lambda n, root: [Flow([Segment(root, i)], [Segment(i, 0)]) for i in range(n)],
    "all_to_all": lambda n, root: [Flow([Segment(i, j)], [Segment(j, i)]) for i in range(n) for j in range(n)],
}
_ROOTED = {"broadcast": "from", "scatter": "from", "reduce": "to", "gather": "to"}


def _kind(call: Call) -> str:
    return "send" if call.kind == "recv" else call.kind


def flows_of(call: Call) -> list[Flow]:
    return _FLOWS[_kind(call)](len(call.ranks), call.root)


def sequence_of(call: Call) -> tuple[object, ...]:
    """Calls are matched by their number within this. A `send` is in step only with its `recv`."""
    return call.group, call.ranks, call.tag if _kind(call) == "send" else None


def id_of(call: Call) -> bytes:
    return blake3(pack([*sequence_of(call), call.number])).digest(ID_BYTES)


def check(call: Call, world_size: int) -> None:
    """For a call from another machine."""
    ranks = set(call.ranks)
    if not (
        _kind(call) in _FLOWS
        and call.rank in ranks
        and len(ranks) == len(call.ranks)
        and all(0 <= rank < world_size for rank in ranks)
        and 0 <= call.root < len(ranks)
        and (_kind(call) != "send" or len(ranks) == 2)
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
    """The calls that the ranks have made for one collective."""

    def __init__(self, first: Call) -> None:
        self.first = first
        self.flows = flows_of(first)
        self.called: set[int] = set()
        self._seen: dict[int, tuple[tuple[str, int], Call]] = {}  # for each flow, its tensor as somebody has it

    @property
    def missing(self) -> set[int]:
        return set(self.first.ranks) - self.called

    def add(self, call: Call) -> str | None:
        """Returns what is wrong, if the call does not fit an earlier one."""
        self.called.add(call.rank)
        if (other := self._clash(call)) is None:
            return None
        if other is call:
            return f"rank {call.rank} called {describe(call)}, whose inputs and outputs do not fit each other."
        one, other = sorted((call, other), key=lambda each: each.rank)
        number = f"message {call.number + 1} between" if _kind(call) == "send" else f"collective {call.number + 1} of"
        return (
            f"the ranks are out of step: rank {one.rank} called {describe(one)} where rank {other.rank} called "
            f"{describe(other)}, as {number} {name_ranks(call.ranks)}. {_KEEP_IN_STEP}"
        )

    def _clash(self, call: Call) -> Call | None:
        first = self.first
        if (_kind(call), call.op, call.root) != (_kind(first), first.op, first.root):
            return first
        position = call.ranks.index(call.rank)
        inputs = list(zip(call.inputs, call.input_sizes, strict=True))
        outputs = list(zip(call.outputs, call.output_sizes, strict=True))
        for index, flow in enumerate(self.flows):
            for segments, tensors in ((flow.sources, inputs), (flow.targets, outputs)):
                for number in (segment.number for segment in segments if segment.position == position):
                    if number >= len(tensors):
                        return call
                    tensor, other = self._seen.setdefault(index, (tensors[number], call))
                    if tensor != tensors[number]:
                        return other
        return None
