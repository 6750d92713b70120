"""An averager's all-reduce rounds: ordered by its child process, and run on the node in the trainer's."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import torch
from hivemind.averaging.partition import AllreduceException, TensorPartContainer
from hivemind.p2p import PeerID

from p2psync._collectives.averaging.chunks import DTYPES, Exact, Round, TensorPart, cut
from p2psync._collectives.averaging.member import Member
from p2psync._collectives.averaging.progress import MemberOutcome, Outcome
from p2psync._errors import SyncError
from p2psync._net.connection import TUNNEL
from p2psync._wire.handshake import VERSION
from p2psync.hivemind._averaging.accounting import Accounts, MemberReport
from p2psync.hivemind._averaging.agreement import OPTIONS, LaneGroup, Negotiator, is_exact
from p2psync.hivemind._averaging.lossy import Lossy
from p2psync.hivemind._averaging.parent_rpc import ParentRpc
from p2psync.hivemind._libp2p.endpoint import Endpoint
from p2psync.hivemind._libp2p.peer_dialer import PeerDialer

# A node has 256 lanes, and its gradient and state averagers may each need one for every member.
MAX_GROUP = 100
_ID_BYTES, _ENDED_GROUPS = 16, 8
_BANNED = "is left out of the rest of this peer's part: it has failed or fallen silent."


def suits_lanes(tensors: Sequence[torch.Tensor], group: object, options: dict[str, Any]) -> bool:
    """The answer is the same for every member."""
    return (
        isinstance(group, LaneGroup)
        and 1 < group.group_size <= MAX_GROUP
        and options.keys() == OPTIONS
        and all(tensor.dtype in DTYPES for tensor in tensors)
    )


class Rounds:
    """Make it before the averager forks."""

    def __init__(self, averager: Any, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._prefix, self._me = averager.prefix, averager.peer_id
        self._protocol = averager._get_handle_name(averager.prefix, f"p2psync-averaging/{VERSION}")
        self._listens = not averager.client_mode
        self._steps = multiprocessing.RawValue("i")
        self._ended = multiprocessing.RawArray("B", _ID_BYTES * _ENDED_GROUPS)
        self._patience = max(endpoint.settings.stall_timeout, averager._allreduce_timeout or 0)
        self.accounts = Accounts(self._prefix, endpoint.note_path)
        self.came_to_nothing = False
        """In the child: whether failures left the latest round with nothing averaged."""
        # Through `data`, so that writing to them is no more visible to autograd than when the child does it.
        shared = {id(tensor): tensor.data for tensor in averager._averaged_tensors if tensor.is_cpu}
        options = (averager.allreduce_kwargs["compression"], averager.tensor_infos)
        self._originals = averager._averaged_tensors  # so that their ids stay theirs
        self._shared = shared.keys()
        self._parent = ParentRpc(shared | {id(option): option for option in options if option is not None})
        core = endpoint.core
        self._member = Member(
            f"averaging {self._prefix} {id(self)}",
            core.network,
            core.server,
            core.stager,
            core.settings,
            self._is_expecting,
            lambda member: PeerDialer(endpoint, PeerID(member), self._protocol),
        )
        if self._listens:
            endpoint.answer(self._protocol, lambda peer: self._member.grant(peer.to_bytes()))
        self._parent.serve(self)

    def close(self) -> None:
        """Waits while members are still collecting the answers of a round that is over here."""
        self._parent.close()
        if self._listens:
            self._endpoint.stop_answering(self._protocol)
        with contextlib.suppress(SyncError):  # the interpreter is exiting, and has closed the node
            self._endpoint.run(functools.partial(self._member.close, self._patience))

    def _is_expecting(self, round_id: bytes) -> bool:
        """A round's id begins with its group's."""
        return bool(self._steps.value > 0 and round_id[:_ID_BYTES] not in bytes(self._ended))

    @contextlib.contextmanager
    def stepping(self, averager: Any, step: object) -> Iterator[None]:
        """In the child, around each step: members that are triggered sooner are then asked to wait."""
        if not isinstance(averager._matchmaking.look_for_group, Negotiator):
            averager._matchmaking.look_for_group = Negotiator(averager)
        self._steps.value += 1
        try:
            yield
        finally:
            self._steps.value -= 1
            if group_id := averager._matchmaking.look_for_group.groups.pop(id(step), None):
                self._ended[:] = (group_id[:_ID_BYTES] + bytes(self._ended))[: len(self._ended)]

    async def order(
        self, tensors: Sequence[torch.Tensor], round_id: bytes, peers: Sequence[PeerID], alpha: float, **options: Any
    ) -> None:
        """In the child. Tensors that are not in shared memory from before the fork, as PowerSGD's, go by value."""
        copied = [index for index, tensor in enumerate(tensors) if id(tensor) not in self._shared]
        members = [peer.to_bytes() for peer in peers]
        reply, error = await self._parent.call("_run", list(tensors), copied, round_id, members, alpha, options)
        if error is not None:
            raise AllreduceException(error)
        results, self.came_to_nothing = reply
        for index, result in zip(copied, results, strict=True):
            tensors[index].detach().copy_(result)

    @contextlib.asynccontextmanager
    async def on_the_slow_path(self, tensors: Sequence[torch.Tensor], running: Any) -> AsyncIterator[None]:
        """In the child, around hivemind's own all-reduce. `running` is the future that gets its runner."""
        began, share = time.monotonic(), 0.0
        try:
            yield
            share = _share_averaged_by(running.result())
        finally:
            if running.done() and (runner := running.result()).group_size > 1:
                members = [
                    MemberReport(peer=str(peer), path=TUNNEL, error=_BANNED if peer in runner.banned_senders else None)
                    for peer in runner.ordered_peer_ids
                    if peer != self._me
                ]
                self.came_to_nothing = not share
                size = sum(tensor.nbytes for tensor in tensors)
                await self._parent.call("_record_slow", size, time.monotonic() - began, share, members)

    def _record_slow(self, *figures: Any) -> None:
        self.accounts.record(*figures, lanes=False)

    def _run(
        self,
        tensors: list[torch.Tensor],
        copied: list[int],
        round_id: bytes,
        members: list[bytes],
        alpha: float,
        options: dict[str, Any],
    ) -> tuple[list[torch.Tensor], bool]:
        began, compression = time.monotonic(), options["compression"]
        partition = TensorPartContainer(
            tensors, options["peer_fractions"], compression, options["part_size_bytes"], options["tensor_infos"]
        )  # it empties its lists when it is collected
        spans = [cut(TensorPart(*part) for part in span) for span in partition._input_parts_by_peer]
        round_ = Round(
            id=round_id,
            me=self._me.to_bytes(),
            spans=dict(zip(members, spans, strict=True)),
            weight=float(options["weight"]),
            alpha=alpha,
            coding=Exact() if is_exact(compression) else Lossy(compression),
            sender_timeout=options["sender_timeout"],
            reducer_timeout=options["reducer_timeout"],
        )
        outcome = Outcome()
        try:
            self._endpoint.run(functools.partial(self._member.average, round_, outcome), self._parent.check)
        finally:
            reports = [_report_of(member, figures) for member, figures in outcome.members.items()]
            size, seconds = sum(tensor.nbytes for tensor in tensors), time.monotonic() - began
            if isinstance(round_.coding, Lossy) and round_.coding.fault:  # and no member is to blame
                raise round_.coding.fault
            if reports:
                self.accounts.record(size, seconds, outcome.averaged_share, reports, lanes=True)
        return [tensors[index] for index in copied], not outcome.averaged_share and any(r.error for r in reports)


def _report_of(member: bytes, figures: MemberOutcome) -> MemberReport:
    return MemberReport(peer=str(PeerID(member)), **vars(figures))


def _share_averaged_by(runner: Any) -> float:
    """hivemind counts the parts whose reducers failed. Our own part is lost too if no other sender is left."""
    parts, others = runner.tensor_part_container, set(runner.sender_peer_ids) - {runner.peer_id}
    alone = bool(others) and others <= runner.banned_senders
    lost = parts.failed_size + alone * sum(part.numel() for part in runner.parts_for_local_averaging)
    return float(max(1 - lost / max(parts.total_size, 1), 0))
