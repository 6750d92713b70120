"""What the callbacks for Trainer and Lightning share: a `TrainingSync` whose blocks span several hooks."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist

from p2psync._errors import NoStateError, SyncError
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._options import checked_name, checked_timeout, strings
from p2psync._report import Report
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.averaging.run import AveragedRun
from p2psync._training.live_run import Block
from p2psync._training.part import Stateful, is_stateful
from p2psync._training.ranks import Ranks
from p2psync._training.state import check_ahead, subjects_by_path
from p2psync._training.sync import TrainingSync, checked_average, gather_ticket
from p2psync._wire.ticket import parse_ticket, split_tickets

logger = logging.getLogger("p2psync")

# Loading a model and preparing its data can take minutes.
_BEGINNING_S = 600.0
_ASK_AGAIN_S = 0.5
# More than a run has. A sampler adds the epoch to its seed.
_EPOCHS_APART = 1 << 20


def _all_ranks() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def check_release(package: str, release: str, lowest: str) -> None:
    """A join sets private members of the framework's, and an older release would ignore some of them."""

    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:3]]

    if numbers(release) < numbers(lowest):
        raise TypeError(
            f"a join needs {package} {lowest} or later, and this is {release}. Upgrade it: "
            f"pip install '{package}>={lowest}'"
        )


class _Skipped:
    """By how many steps the schedule is ahead of the member's own count. It goes wherever the schedule does."""

    steps = 0

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps = int(state["steps"])


class Attachment:
    """What `attach` returns.

    Attributes:
        sync: The run's `TrainingSync`, once training has begun.
        last_report: What the join cost, once it has happened.
    """

    sync: TrainingSync | None = None
    last_report: Report | None = None

    def __init__(
        self,
        node: Node,
        join: str | Iterable[str] | None,
        extra: Mapping[str, Stateful] | None,
        trainable_only: bool,
        name: str,
        timeout: float | None,
        progress: api.ProgressOption,
        average: bool | Averaging,
    ) -> None:
        checked_average(average)
        if not isinstance(node, Node):
            raise TypeError(f"node must be a p2psync.Node, not a {type(node).__name__}")
        self._node = node
        self._join = None if join is None else strings("join", join)
        if self._join == []:
            raise ValueError("join is empty. Give a ticket, or None to serve only")
        for text in self._join or ():
            for ticket in split_tickets(text):
                parse_ticket(ticket)
        self._extra = dict(extra or {})
        self._trainable_only = trainable_only
        self._name = checked_name(name)
        self._timeout = checked_timeout(timeout)
        self._progress = progress
        self._average = average
        self._averaged: AveragedRun | None = None
        self._skipped = _Skipped()
        self._block: Block | None = None

    def gather_ticket(self) -> str:
        """One ticket for all ranks. It is a collective: call it on every rank, once the process group exists."""
        return gather_ticket(self._node, None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a p2psync.Node cannot move to another process. Start the ranks with torchrun, not by spawning")

    def _check_ahead(self, callbacks: Iterable[object], extra: Mapping[str, Stateful], **subjects: Any) -> None:
        """Before it becomes one of these callbacks. The objects are those of `_start` that exist by now."""
        if any(isinstance(callback, Attachment) for callback in callbacks):
            raise ValueError("this trainer is attached already. Attach it once")
        given = {key: subject for key, subject in subjects.items() if is_stateful(subject)}  # and no stand-in for one
        check_ahead(subjects_by_path(given, {**extra, **self._extra}), trainable_only=self._trainable_only)

    def _start(self, step: int, extra: Mapping[str, Stateful], **subjects: Any) -> bool:
        """Serve the run, from inside an open block. Returns whether it has joined another, which it does once."""
        self.sync, self._block = None, None
        if self._averaged is not None:  # its training was cut short
            self._averaged.leave()
        self.sync = TrainingSync(
            self._node,
            **subjects,
            extra={**extra, **self._extra, **({"averaging": self._skipped} if self._average else {})},
            rng=True,
            trainable_only=self._trainable_only,
            step=step,
            name=self._name,
            group=_all_ranks(),
            average=self._average,
        )
        self._averaged = self.sync._averaged("average") if self._average else None
        if self._averaged is not None:
            self._averaged.ahead = self._skipped.steps
        self._open()
        if self._join is None:
            return False
        with self._unpublishing_on_failure():
            timeout = self._wait_for_the_peer(self._join)
            self.last_report = self.sync.load(self._join, timeout=timeout, progress=self._progress).report
        self._join = None
        return True

    @contextlib.contextmanager
    def _unpublishing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            api.of(self._node).unpublish(self._name)  # nobody should join a run that never began
            raise

    @contextlib.contextmanager
    def _joining(self) -> Iterator[None]:
        """For what a join does after its load. If that fails on one rank, it fails on all."""
        with self._unpublishing_on_failure(), Ranks(_all_ranks()).together():
            yield

    def _wait_for_the_peer(self, tickets: list[str]) -> float | None:
        """A peer prints its ticket well before it begins to train. Returns what is left of the timeout."""
        core, began = api.of(self._node), time.monotonic()
        patience = _BEGINNING_S if self._timeout is None else self._timeout

        def has_yet_to_begin(text: str) -> bool:
            try:
                core.peek(api.Request(peers=split_tickets(text), name=self._name, timeout=_ASK_AGAIN_S * 10))
            except SyncError as error:  # the load will meet any other again, and raise it on all ranks
                return isinstance(error, NoStateError)
            return False

        for turn in itertools.count():
            if time.monotonic() - began + 2 * _ASK_AGAIN_S > patience or not all(map(has_yet_to_begin, tickets)):
                break
            if not turn:
                logger.warning("the peer serves no run named %r yet. Waiting for it to begin training.", self._name)
            time.sleep(_ASK_AGAIN_S)
        return None if self._timeout is None else max(self._timeout - (time.monotonic() - began), 0)

    def _open(self) -> None:
        """From here on the state may change."""
        if self.sync is not None and self._block is None:
            self._block = self.sync.updating()
            self._block.__enter__()

    def _is_awaited(self, step: int) -> bool:
        return self._block is not None and self._block.is_awaited(step)

    def _close(self, step: int, *, last: bool = False, serve: bool = True) -> None:
        """The state is whole again, at this step. After the `last`, no newcomer is given an earlier snapshot."""
        block, self._block = self._block, None
        if block is not None:
            block.finish_at(step, jump=last, serve=serve)

    def _skip_ahead(self, step: int, last_step: float) -> range:
        """The steps that faster members have taken since the last call. The schedule is to take them too."""
        run, before = self._averaged, self._skipped.steps
        if run is not None:
            self._skipped.steps = int(max(before, min(run.ahead, last_step - step)))
        return range(before, self._skipped.steps)

    def _apart(self, epoch: int) -> int:
        """For `set_epoch`, so that each member shuffles in its own way."""
        return epoch % _EPOCHS_APART + _EPOCHS_APART * (self._averaged.member if self._averaged else 0)

    def _finish(self) -> None:
        if self._averaged is not None:
            self._averaged.finish(None)

    def _warn_of_other_schedule(self, reason: str) -> None:
        logger.warning("joined, but with another schedule or end than the peer's: %s.", reason)

    @staticmethod
    def _warn_of_difference(reason: str) -> None:
        logger.warning("joined, but will not go on exactly as the peer does: %s.", reason)
