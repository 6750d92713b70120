"""A `TrainingStateAverager` takes over a peer's state, as one write plan."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from hivemind.utils import nested_pack

from p2psync._delivery.fit import why_unwritable
from p2psync._delivery.mismatch import mismatch
from p2psync._delivery.plan import Compose, Loader, Overwrite, WritePlan
from p2psync._delivery.writes import plan_writes
from p2psync._format.slots import Slot, memory_key
from p2psync._format.torch_dtypes import OURS
from p2psync._node.api import Patience
from p2psync._staging import Stager, Streams
from p2psync.hivemind._log import logger
from p2psync.hivemind._state.envelope import Incoming
from p2psync.hivemind._state.extra import ExtraState
from p2psync.hivemind._state.schemas import ADVICE, TrainingState
from p2psync.hivemind._state.sharing import AVERAGING, STEPPING


class Takeover(TrainingState):
    def __init__(self, averager: Any, stager: Stager, streams: Streams, *, custom: bool = False) -> None:
        super().__init__(averager, custom=custom)
        self._averager = averager
        self._extra: ExtraState = averager._extra
        self._stager, self._streams = stager, streams
        # An optimizer may make some tensors of its state_dict on request. Only it can load those.
        self._derived = set(self._not_in(TrainingState(averager)))

    def plan(self, metadata: Any, tensors: Sequence[Incoming], extra: Mapping[str, Any] | None) -> WritePlan:
        writes = [*zip(self.tensors, itertools.count()), *self._mirrors()]
        unfit = [f"{self._names[i]} here {why}" for target, i in writes if (why := why_unwritable(target))]
        objects = {} if extra is None else self._extra.wanted(extra, unfit)
        if unfit:
            raise mismatch(unfit, ADVICE)

        @functools.cache
        def converted(index: int, dtype: torch.dtype) -> Compose:
            return Compose(tensors[index], lambda value: value.detach().to(dtype).contiguous())

        def leaf(target: torch.Tensor, index: int) -> Overwrite | Compose:
            theirs = tensors[index]
            if isinstance(theirs, Slot) and theirs.dtype is OURS[target.dtype] and index not in self._derived:
                return Overwrite(theirs, target)
            return converted(index, target.dtype)

        @contextlib.contextmanager
        def still_fitting() -> Iterator[None]:
            """With wait=False, training has gone on since the first check."""
            TrainingState(self._averager).check_metadata(metadata)
            yield

        copies: list[tuple[torch.Tensor, torch.Tensor]] = []

        def load(state: dict[str, Any], undo: contextlib.ExitStack) -> None:
            copies.extend(self._load_optimizer(metadata, state["tensors"], undo))

        def finish(state: dict[str, Any]) -> None:
            for (target, _), value in zip(writes, state["tensors"], strict=True):
                if value is not target and target.numel():
                    self._stager.scatter(value.view(-1).view(torch.uint8).numpy().data, [(target, 0)], self._streams)
            for kept, original in copies:
                with self._streams.activate(kept.device):
                    kept.copy_(original)
            self._averager._loads += 1
            if extra is None and self._extra.objects:
                logger.warning(
                    "The donor sent no %s, so this peer keeps its own. It runs stock hivemind or another release of "
                    "p2psync",
                    " and no ".join(self._extra.objects),
                )

        loads = [Loader("the optimizer", load), *self._extra.loads(objects, lambda state: state["extra"])]
        wanted = {"tensors": [leaf(*write) for write in writes], "extra": objects}
        plan = plan_writes(wanted, loads=loads, agree=still_fitting, finish=finish, advice=ADVICE)
        mirrors = {id(tensor) for tensor, _ in writes} - set(map(id, self.tensors))
        return dataclasses.replace(plan, own=[(tensor, blob) for tensor, blob in plan.own if id(tensor) not in mirrors])

    @contextlib.contextmanager
    def committing(self, patience: Patience) -> Iterator[None]:
        averager = self._averager
        with (
            patience.holding(averager.lock_optimizer, STEPPING),
            patience.holding(averager.lock_averaged_tensors, AVERAGING),
            torch.no_grad(),
        ):
            yield
            self._extra.mark()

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

    def _not_in(self, other: TrainingState) -> Iterator[int]:
        """The indices of our tensors for which the other has another."""
        pairs = enumerate(zip(self.tensors, other.tensors, strict=True))
        return (index for index, (ours, theirs) in pairs if memory_key(ours) != memory_key(theirs))

    def _load_optimizer(
        self, metadata: Any, values: Sequence[torch.Tensor], undo: contextlib.ExitStack
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Give it the peer's settings with our own tensors, which are filled later.

        Returns the copies that it keeps in place of some of those, each with its original.
        """
        optimizer = self._averager.optimizer
        undo.callback(optimizer.load_state_dict, optimizer.state_dict())
        scheduled = self._advance_to(metadata["epoch"], undo)
        indices = iter(range(self.model_count, len(self.tensors)))

        def entry(theirs: dict[str, Any], ours: Any) -> Any:
            if not isinstance(ours, torch.Tensor):
                return theirs["value"]
            return values[index].to(ours.device) if (index := next(indices)) in self._derived else ours

        pairs = zip(metadata["optimizer_metadata"], self.entries, strict=True)
        optimizer.load_state_dict(nested_pack([entry(theirs, ours) for theirs, (_, ours) in pairs], self.state_dict))
        for group, settings in zip(optimizer.param_groups, scheduled, strict=True):
            group.update(settings)
        now = TrainingState(self._averager)
        return [(now.tensors[i].detach(), self.tensors[i]) for i in self._not_in(now) if i not in self._derived]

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
        for wrapper in averager._lightning_schedulers:
            undo.callback(setattr, wrapper, "current_step", wrapper.current_step)
            undo.callback(wrapper.load_state_dict, copy.copy(wrapper.state_dict()))
            wrapper.step()
        # Lightning steps them when it sees fit, so a donor's rate may be that of an earlier epoch.
        kept = {"lr"} if averager._lightning_schedulers else set()
        return [
            {key: value for key, value in group.items() if key in kept or value is not old.get(key)}
            for group, old in zip(averager.optimizer.param_groups, before, strict=True)
        ]
