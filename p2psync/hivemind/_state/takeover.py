"""A `TrainingStateAverager` takes over a peer's state, as one write plan."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from hivemind.utils import nested_pack

from p2psync._delivery.mismatch import mismatch, why_unwritable
from p2psync._delivery.plan import Compose, Load, Overwrite, WritePlan, plan_writes
from p2psync._format.slots import Slot
from p2psync._node.api import Patience
from p2psync._staging import Stager, Streams
from p2psync.hivemind._state.envelope import Incoming
from p2psync.hivemind._state.schemas import ADVICE, TrainingState
from p2psync.hivemind._state.sharing import AVERAGING, STEPPING


class Takeover(TrainingState):
    def __init__(self, averager: Any, stager: Stager, streams: Streams, *, custom: bool = False) -> None:
        super().__init__(averager, custom=custom)
        self._averager = averager
        self._stager, self._streams = stager, streams

    def plan(self, metadata: Any, tensors: Sequence[Incoming]) -> WritePlan:
        writes = [*zip(self.tensors, itertools.count()), *self._mirrors()]
        if unfit := [f"{self._names[i]} here {why}" for target, i in writes if (why := why_unwritable(target))]:
            raise mismatch(unfit, ADVICE)

        @functools.cache
        def converted(index: int, dtype: torch.dtype) -> Compose:
            return Compose(tensors[index], lambda value: value.detach().to(dtype).contiguous())

        def leaf(target: torch.Tensor, index: int) -> Overwrite | Compose:
            theirs = tensors[index]
            if isinstance(theirs, Slot) and theirs.dtype == target.dtype:
                return Overwrite(theirs, target)
            return converted(index, target.dtype)

        scheduled: list[dict[str, Any]] = []

        def advance(_: object, undo: contextlib.ExitStack) -> None:
            undo.callback(self._averager.optimizer.load_state_dict, self._averager.optimizer.state_dict())
            scheduled[:] = self._advance_to(metadata["epoch"], undo)

        def finish(values: list[torch.Tensor]) -> None:
            for (target, _), value in zip(writes, values, strict=True):
                if value is not target and target.numel():
                    self._stager.scatter(value.view(-1).view(torch.uint8).numpy().data, [(target, 0)], self._streams)
            # Again, since an optimizer may keep copies of the tensors that it is given, and these are filled only now.
            self._load_optimizer(metadata)
            for group, settings in zip(self._averager.optimizer.param_groups, scheduled, strict=True):
                group.update(settings)
            self._averager._loads += 1

        @contextlib.contextmanager
        def still_fitting() -> Iterator[None]:
            """With wait=False, training has gone on since the first check."""
            TrainingState(self._averager).check_metadata(metadata)
            yield

        loads = [Load("the scheduler", advance), Load("the optimizer", lambda *_: self._load_optimizer(metadata))]
        plan = plan_writes(
            [leaf(*write) for write in writes], loads=loads, agree=still_fitting, finish=finish, advice=ADVICE
        )
        originals = set(map(id, self.tensors))
        return dataclasses.replace(plan, own=[(tensor, blob) for tensor, blob in plan.own if id(tensor) in originals])

    @contextlib.contextmanager
    def committing(self, patience: Patience) -> Iterator[None]:
        averager = self._averager
        with (
            patience.holding(averager.lock_optimizer, STEPPING),
            patience.holding(averager.lock_averaged_tensors, AVERAGING),
            torch.no_grad(),
        ):
            yield

    def _mirrors(self) -> Iterator[tuple[torch.Tensor, int]]:
        """The copies that hivemind keeps of the state's tensors, each with the index of its original."""
        averager = self._averager
        if averager.offload_optimizer:
            yield from zip(averager.main_parameters, itertools.count())
        if not averager.reuse_tensors:
            indices = {id(tensor): index for index, tensor in enumerate(self.tensors)}
            for local, averaged in zip(averager._local_tensors(), averager._averaged_tensors, strict=True):
                if id(local) in indices:  # if not, the next averaging round refreshes it
                    yield averaged, indices[id(local)]

    def _load_optimizer(self, metadata: Any) -> None:
        """With our tensors, and the peer's other values."""
        entries = zip(metadata["optimizer_metadata"], self.entries, strict=True)
        values = [theirs.get("value", ours) for theirs, (_, ours) in entries]
        self._averager.optimizer.load_state_dict(nested_pack(values, self.state_dict))

    def _advance_to(self, epoch: int, undo: contextlib.ExitStack) -> list[dict[str, Any]]:
        """Take over the epoch. Returns what the scheduler then set in each parameter group.

        It starts from this peer's own rates. Most schedulers multiply the current rate, and would apply the
        decay a second time to the donor's.
        """
        averager = self._averager
        before = [dict(group) for group in averager.optimizer.param_groups]
        undo.callback(setattr, averager, "local_epoch", averager.local_epoch)
        if hasattr(scheduler := averager.scheduler, "state_dict"):
            undo.callback(scheduler.load_state_dict, copy.copy(scheduler.state_dict()))
        averager.local_epoch = epoch
        averager._update_scheduler()
        return [
            {key: value for key, value in group.items() if value is not old.get(key)}
            for group, old in zip(averager.optimizer.param_groups, before, strict=True)
        ]
