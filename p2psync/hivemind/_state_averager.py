"""`TrainingStateAverager`: consistent snapshots out, and checked states in."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from hivemind.compression import CompressionInfo, TensorRole
from hivemind.optim import state_averager as stock

from p2psync._format.manifest import padded
from p2psync._node.api import Patience
from p2psync._staging import Stager, Streams
from p2psync.hivemind._averager import DecentralizedAverager, building
from p2psync.hivemind._compatibility import require
from p2psync.hivemind._state.envelope import wrap
from p2psync.hivemind._state.extra import ExtraState
from p2psync.hivemind._state.schemas import TrainingState
from p2psync.hivemind._state.sharing import AVERAGING, STEPPING, HeldState
from p2psync.hivemind._state.step_ledger import StepLedger
from p2psync.hivemind._state.takeover import Takeover

# hivemind's default averaging_timeout, which bounds a delayed step. After it the epoch before is served.
_DELAYED_STEP_S = 60.0

_Stock: Any = stock.TrainingStateAverager


class TrainingStateAverager(_Stock, DecentralizedAverager):
    """hivemind's training state averager, whose state travels by p2psync.

    Args:
        node_options: The options of `p2psync.Node`, as a dict. All other arguments are hivemind's.

    Attributes:
        last_report: What the latest `load_state_from_peers` cost, or None if it loaded nothing.
    """

    _least_epoch = 0  # an optimizer sets it, so that one newcomer does not load from another

    def __init__(self, *, start: bool, **kwargs: Any) -> None:
        self._extra = given.extra if (given := building.get()) else ExtraState()
        self._lightning_schedulers: list[Any] = []
        super().__init__(start=False, **kwargs)
        require(self, "lock_optimizer", "step_executor", "finished_optimizer_step")
        # Every change to the state takes this lock. An overridden get_current_state may take it again.
        self.lock_optimizer = threading.RLock()
        self.step_executor: StepLedger = StepLedger(self.step_executor)
        self.finished_optimizer_step = self.step_executor.finished_event()
        if start:
            self.run_in_background(await_ready=True)

    def step(
        self,
        wait_for_delayed_updates: bool | None = None,
        apply_delayed_updates: bool = True,
        increment_epoch: bool = False,
        optimizer_step: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self.step_executor.announcing(self.local_epoch) if optimizer_step else contextlib.nullcontext():
            return super().step(
                wait_for_delayed_updates, apply_delayed_updates, increment_epoch, optimizer_step, *args, **kwargs
            )

    def get_current_state(self) -> tuple[dict[str, Any], list[torch.Tensor], list[CompressionInfo]]:
        """The metadata, a CPU copy of the tensors as they were between two steps, and their compression infos."""
        group_bits = self.get_group_bits()
        with self._standing_still(Patience()):
            state = TrainingState(self)
            metadata, tensors = self._metadata(state, group_bits), self._copy_to_host(state.tensors)
        keys = [
            *((name, TensorRole.PARAMETER) for name in self.parameter_names),
            *((number, TensorRole.UNSPECIFIED) for number in range(len(self.extra_tensors))),
            *((number, TensorRole.OPTIMIZER) for number in range(len(tensors) - state.model_count)),
        ]
        infos = [
            CompressionInfo.from_tensor(t, key=key, role=role) for t, (key, role) in zip(tensors, keys, strict=True)
        ]
        return metadata, tensors, infos

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Take over a donor's parameters, extra tensors, optimizer state and epoch: all of them, or none.

        If no donor can serve, this logs why and changes nothing. If the state of every donor differs in
        structure from this peer's, it raises `StateMismatchError`.

        Args:
            wait: If False, return a future at once. The state is applied in the background.
            timeout: With `wait`, raise `TimeoutError` after this many seconds in which nothing has arrived.
        """
        return self._load(wait, timeout)

    def _apply_averaging_results_(self) -> None:
        with self.lock_optimizer:
            super()._apply_averaging_results_()

    @property
    def _shared_epoch(self) -> int:
        return int(self.local_epoch)

    @property
    def _sends_custom_state(self) -> bool:
        return type(self).get_current_state is not TrainingStateAverager.get_current_state

    def _schema(self, stager: Stager, streams: Streams) -> Takeover:
        with self.lock_optimizer:
            return Takeover(self, stager, streams, custom=self._sends_custom_state)

    def _preview(self) -> object:
        if self._sends_custom_state:
            return None
        return [tensor.detach() for tensor in TrainingState(self).tensors], self._extra.state()

    @contextlib.contextmanager
    def _standing_still(self, patience: Patience) -> Iterator[None]:
        """All-reduce holds its lock for a whole round, but touches the state only if it works in the same memory."""
        with (
            patience.holding(self.lock_optimizer, STEPPING),
            patience.holding(self.lock_averaged_tensors, AVERAGING) if self.reuse_tensors else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def _held_state(self, patience: Patience) -> Iterator[HeldState]:
        stepped, deadline = self.step_executor.waiter(), time.monotonic() + _DELAYED_STEP_S
        patience.until(lambda seconds: stepped(seconds) or time.monotonic() > deadline, STEPPING)
        group_bits = self.get_group_bits()
        with patience.holding(self.lock_optimizer, STEPPING):
            custom = self.get_current_state() if self._sends_custom_state else None
            with self._standing_still(patience), self._extra.still(patience) as (extra, verify):
                state = TrainingState(self)
                metadata, tensors, *_ = custom or (
                    self._metadata(state, group_bits),
                    [t.detach() for t in state.tensors],
                )
                data = self.serializer.dumps(metadata)
                yield HeldState(self._true_epoch(), wrap(data, tensors, state.layout, state.statistics, extra), verify)

    def _true_epoch(self) -> int:
        return self.step_executor.epoch(lambda: int(self.local_epoch))

    def _metadata(self, state: TrainingState, group_bits: str) -> dict[str, Any]:
        return {"epoch": self._true_epoch(), "group_bits": group_bits, "optimizer_metadata": state.optimizer_metadata()}

    def _copy_to_host(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Into ordinary memory, since these go on to hivemind's forked child, where pinned memory is not mapped."""
        offsets = list(itertools.accumulate((padded(tensor.nbytes) for tensor in tensors), initial=0))
        placements = list(zip(tensors, offsets, strict=False))
        flat = torch.empty(offsets[-1], dtype=torch.uint8, device="cpu")
        with contextlib.ExitStack() as stack:
            endpoint = self._endpoint
            stager = endpoint.core.stager if endpoint else stack.enter_context(contextlib.closing(Stager()))
            stager.gather(placements, flat.numpy().data, Streams.capture())
        return [flat[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape) for tensor, at in placements]
