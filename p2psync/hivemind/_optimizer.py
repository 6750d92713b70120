"""`Optimizer`: loading that neither hangs, nor spins, nor hides why it failed."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from hivemind.optim import optimizer as stock

from p2psync._backoff import Backoff
from p2psync._options import NodeOptions, checked_flag
from p2psync._report import Report
from p2psync.hivemind._averager import DecentralizedAverager, Inherited, building, resolve_options
from p2psync.hivemind._averaging.accounting import RoundReport, latest_of
from p2psync.hivemind._gradients import build_adopted, uses_loaded_state
from p2psync.hivemind._lightning import notice_lightning_schedulers
from p2psync.hivemind._log import logger
from p2psync.hivemind._state.entry import Entry, combined
from p2psync.hivemind._state.extra import ExtraState, ExtraStateOption
from p2psync.hivemind._state_averager import TrainingStateAverager

# The pause doubles from the first to the last, which is as long as a dead donor stays listed in the DHT.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
# A peer that is not known to be behind may only have met the records of a run that has ended.
_ATTEMPTS_WHEN_LEVEL = 2

_Stock: Any = stock.Optimizer

default_extra_state: ExtraStateOption = None
"""What `install` was given."""


class Optimizer(_Stock):
    """hivemind's optimizer, whose state and averaging rounds travel by p2psync.

    Args:
        node_options: The options of `p2psync.Node`, as a dict.
        catch_up: If the run moves on during a load, fetch what has changed. If the download outlasts an epoch, that
            is the parameters alone, and the optimizer statistics stay older. Without it such a peer never joins.
        extra_state: An object with `state_dict` and `load_state_dict`, such as an EMA, that is loaded along with the
            parameters and never averaged. Or a dict of them by name, or a function that returns either.

    All other arguments are hivemind's.
    """

    scheduled_grads: Any
    _parent_pid: int | None = None  # hivemind's __del__ reads it, also after a constructor has failed

    def __init__(
        self,
        *,
        node_options: NodeOptions | None = None,
        catch_up: bool = True,
        extra_state: ExtraStateOption = None,
        **kwargs: Any,
    ) -> None:
        checked_flag("catch_up", catch_up)
        # hivemind replaces client_mode=True by the DHT's mode, but the user has asked not to be reached.
        self._wants_client_mode = bool(kwargs.get("client_mode"))
        self._node_options = resolve_options(node_options, client_mode=self._wants_client_mode)
        self._backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        self._extra = ExtraState(default_extra_state if extra_state is None else extra_state)
        notice_lightning_schedulers()
        token = building.set(Inherited(self._node_options, self._extra))
        try:
            super().__init__(**kwargs)
        finally:
            building.reset(token)
        self._carries_state = isinstance(self.state_averager, TrainingStateAverager)
        # With local updates each peer's statistics are its own, so there is no step to be in.
        in_step = catch_up and self._carries_state and self.use_gradient_averaging and not self.auxiliary
        self._entry = Entry(self.tracker, enabled=in_step)
        self.state_averager._catches_up, self.state_averager._keeps_base = catch_up, in_step
        if not self._carries_state:
            logger.warning(
                "%s builds a state averager of stock hivemind, so p2psync does not carry its state%s. Call "
                "p2psync.hivemind.install() before the module that defines %s is imported",
                type(self).__name__,
                ", and its extra_state is not loaded" if self._extra.objects else "",
                type(self.state_averager).__name__,
            )

    @property
    def last_report(self) -> Report | None:
        """What the latest `load_state_from_peers` cost, or None if it loaded nothing."""
        return getattr(self.state_averager, "last_report", None)

    @property
    def last_round(self) -> RoundReport | None:
        """What the latest all-reduce of gradients or parameters did and cost, with the totals of both kinds."""
        reports = [getattr(averager, "last_round", None) for averager in (self.grad_averager, self.state_averager)]
        return latest_of([report for report in reports if report])

    def step(
        self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, grad_scaler: Any = None
    ) -> Any:
        def outside() -> Any:
            with self._extra.resting(False):  # Lightning's whole training_step runs in here
                return closure and closure()

        with self._extra.resting():
            return super().step(closure and outside, batch_size, grad_scaler)

    def is_alive(self) -> bool:
        return hasattr(self, "grad_averager") and bool(super().is_alive())

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> None:
        """Take over the run's newest parameters, optimizer state, epoch and learning rates, in place.

        Failures that may pass are retried with growing pauses. If no donor serves, this logs why and returns,
        and `step` tries again. If the state of every donor differs in structure from this peer's, it raises
        `StateMismatchError`.

        Args:
            wait: Must be True.
            timeout: Stop retrying after this many seconds without progress. Default: `load_state_timeout`.
        """
        if not wait:
            raise ValueError("an optimizer cannot load in the background: leave out wait=False")
        if not self._carries_state:
            super().load_state_from_peers()
            return
        timeout = self.load_state_timeout if timeout is None else timeout
        if self.scheduled_grads is not None and not self.scheduled_grads.done():
            self._tag_along_with_zero_weight(self.scheduled_grads)  # cancelling would restart the others' matchmaking
            self.scheduled_grads = None
        self.state_averager.step(wait_for_delayed_updates=True)

        with self._extra.resting(), self.tracker.pause_updates():
            self.state_averager._least_epoch = self.tracker.global_epoch - 1
            self._load_persistently(self.state_averager, timeout)
            self._fetch_last_deltas()
            if self.grad_averager is not None and uses_loaded_state(self.grad_averager):
                self._load_persistently(self.grad_averager, timeout)
            untrained = self._lacks_the_runs_weights()
            self._rejoin(untrained)
        if not untrained and (self.is_synchronized_with_peers() or self.last_report is not None):
            self._backoff.reset()
        else:  # the next step will be back here at once
            self._back_off(f"Nothing was loaded: the run is at epoch {self.tracker.global_epoch}", self._backoff.next())

    def _fetch_last_deltas(self) -> None:
        """A peer that lands one epoch behind would go on with optimizer statistics that lack a step."""
        averager, report = self.state_averager, self.last_report
        if report is None:
            return
        self._entry.begin(whole=report.step == report.statistics_step)
        while self._entry.lag(self.local_epoch) == 1 and self._entry.may_load_again():
            averager._least_epoch = self.local_epoch + 1
            averager.load_state_from_peers()
            if (delta := self.last_report) is None:
                break
            report = combined(report, delta)
        averager.last_report = report

    def _update_global_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Until a joiner has averaged with them, the others may end an epoch without it. It then loads the result."""
        entry = self._entry
        if entry.is_open and not self.delay_grad_averaging:  # there the epoch rises before its round is over
            if self._peers_lead() <= 0:
                if entry.has_averaged:  # and that was the others' round of the same epoch, or they would lead now
                    entry.end()
            elif entry.may_load_again():
                self.load_state_from_peers()
                return
        super()._update_global_epoch(*args, **kwargs)
        if entry.is_open and not self.delay_grad_averaging:
            entry.has_averaged = _was_shared(self.scheduled_grads)
            if entry.has_averaged:
                return
            if self._peers_lead() < 0:  # it is they who will have to follow
                entry.end()
            elif entry.may_load_again():
                self.load_state_from_peers()

    def _peers_lead(self) -> int:
        with self.tracker.pause_updates():
            return self._entry.lag(self.local_epoch)

    def _load_persistently(self, averager: Any, timeout: float | None) -> None:
        if not isinstance(averager, DecentralizedAverager):  # a subclass has built its own
            averager.load_state_from_peers(timeout=timeout)
            return
        attempts, most_bytes, progressed_at = 0, 0, time.monotonic()
        while True:
            averager._last_load = None
            averager.load_state_from_peers()  # the node's stall_timeout gives up on silent donors
            load, attempts = averager._last_load, attempts + 1
            if load is None or averager.last_report is not None or not load.is_worth_repeating:
                return
            if load.most_bytes > most_bytes:
                attempts, most_bytes, progressed_at = 1, load.most_bytes, time.monotonic()
            pause = self._backoff.next()
            if timeout is not None and time.monotonic() + pause - progressed_at > timeout:
                return
            if self.local_epoch >= self.tracker.global_epoch and attempts >= _ATTEMPTS_WHEN_LEVEL:
                return
            self._back_off("No donor has served yet", pause)

    def _back_off(self, reason: str, pause: float) -> None:
        logger.warning("%s, and this peer is at epoch %d. Retrying in %d s", reason, self.local_epoch, math.ceil(pause))
        time.sleep(pause)

    def _lacks_the_runs_weights(self) -> bool:
        """Whether this is a newcomer whose donors have failed. It would average its initial weights into the run."""
        load = getattr(self.state_averager, "_last_load", None)
        failed = self.last_report is None and load is not None and load.is_worth_repeating
        return failed and self.local_epoch == 0 < self.tracker.global_epoch

    def _rejoin(self, untrained: bool) -> None:
        """Start the epoch afresh, as hivemind does after a load."""
        if untrained:
            self._should_check_synchronization_on_update = True  # so that the next step loads again
        elif self.local_epoch == self.tracker.global_epoch - 1:  # within hivemind's tolerance
            logger.log(self.status_loglevel, "Catching up with collaboration step %d", self.tracker.global_epoch)
            self.state_averager.local_epoch = self.tracker.global_epoch
        if self.last_report is not None:
            # The tracker was paused meanwhile, and its stale epoch would call for another download at once.
            self._should_check_synchronization_on_update = False
        self.tracker.report_local_progress(local_epoch=self.local_epoch, samples_accumulated=0)
        if self.grad_averager is not None:
            self.grad_averager.reset_accumulated_grads_()
        for averager in (self.state_averager, self.grad_averager):
            if averager is not None and not averager.client_mode:
                averager.state_sharing_priority = self.local_epoch

    def _make_state_averager(self, **kwargs: Any) -> TrainingStateAverager:
        if self._wants_client_mode:
            kwargs.setdefault("allow_state_sharing", False)
        try:
            return TrainingStateAverager(
                dht=self.dht,
                prefix=f"{self.run_id}_state_averager",
                client_mode=self.client_mode,
                auxiliary=self.auxiliary,
                offload_optimizer=self.offload_optimizer,
                custom_gradients=self.offload_optimizer,
                min_matchmaking_time=self.matchmaking_time,
                allreduce_timeout=self.allreduce_timeout,
                next_chunk_timeout=self.next_chunk_timeout,
                shutdown_timeout=self.shutdown_timeout,
                status_loglevel=self.status_loglevel,
                start=True,
                **kwargs,
            )
        except BaseException:
            self.tracker.shutdown(self.shutdown_timeout)  # or it would go on reporting a peer that does not exist
            raise

    def _make_gradient_averager(self, factory: Any, **kwargs: Any) -> Any:
        options = getattr(self.state_averager, "_node_options", self._node_options)
        build = functools.partial(build_adopted, factory, options, may_share=not self._wants_client_mode)
        try:
            return super()._make_gradient_averager(build, **kwargs)
        except BaseException:
            self.tracker.shutdown(self.shutdown_timeout)
            self.state_averager.shutdown()
            raise


def _was_shared(step: Any) -> bool:
    """Whether an averager's step has averaged with another peer."""
    return bool(step and step.done() and not step.cancelled() and not step.exception() and len(step.result()) > 1)
