"""`TrainingSync`, the front for training loops."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from p2psync._fetch.fetch import CatchUp
from p2psync._format.tree import Path
from p2psync._node import api
from p2psync._node.api import Prepared, Request
from p2psync._node.async_node import ProgressOption
from p2psync._node.blocking import Node
from p2psync._node.portal import deferring_interrupts
from p2psync._options import DEFAULT_NAME, checked_name, checked_step, checked_timeout, strings
from p2psync._report import Fetched
from p2psync._training.loading import Loading
from p2psync._training.part import Stateful
from p2psync._training.ranks import Ranks
from p2psync._training.serving import LOADING, PAUSED, UPDATING, LiveRun
from p2psync._training.small_parts import Generators
from p2psync._training.state import parts_for


class TrainingSync:
    """Serves the state of a training loop to peers that ask, and takes over a peer's.

    No parameter or optimizer state is copied until a peer asks. `node.unpublish(name)` ends the serving.

    Args:
        node: Serves and fetches the state.
        model: May be wrapped by DDP or `torch.compile`, or sharded by FSDP2.
        optimizer: If there are several, give the others in `extra`.
        scheduler: A learning rate scheduler.
        scaler: A `GradScaler`.
        extra: Further objects with `state_dict` and `load_state_dict`, by name.
        rng: Include the global random number generators of Python, numpy and torch.
        trainable_only: Leave out the model's frozen parameters, which are then neither sent nor checked.
        step: The number of updates made so far.
        name: The name under which the state is served and loaded.
        group: The ranks that call `load` together and end on one step. Default: all of them if the state
            is sharded, and else this process alone.
    """

    def __init__(
        self,
        node: Node,
        *,
        model: torch.nn.Module,
        optimizer: Stateful | None = None,
        scheduler: Stateful | None = None,
        scaler: Stateful | None = None,
        extra: Mapping[str, Stateful] | None = None,
        rng: bool = False,
        trainable_only: bool = False,
        step: int = 0,
        name: str = DEFAULT_NAME,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(node, Node):
            raise TypeError(f"node must be a p2psync.Node, not a {type(node).__name__}")
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        extra = {} if extra is None else extra
        if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
            raise TypeError("extra must map names to objects, as in extra={'ema': ema}")
        engine = node._engine
        engine.check_usable()
        named = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        subjects: dict[Path, Any] = {(key,): subject for key, subject in named.items() if subject is not None}
        subjects |= {("extra", key): subject for key, subject in extra.items()}
        if rng:  # last, since other objects may draw numbers as they load
            subjects["rng",] = Generators(model)
        self._node = node
        self._name = checked_name(name)
        self._group = group
        self._parts = parts_for(subjects, trainable_only=trainable_only)
        self._run = LiveRun(engine.catalog, engine.stager, name, self._parts, checked_step(step))
        engine.catalog.attach(name, self._run)

    @property
    def step(self) -> int:
        """The number of completed updates. `load` sets it, and so may you after restoring a checkpoint."""
        return self._run.step

    @step.setter
    def step(self, step: int) -> None:
        step = checked_step(step)
        with self._run.block(PAUSED):
            self._run.step = step
            self._run.forget_snapshots()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """The block in which weights and optimizer state change. It counts one step, unless it raises.

        Peers get the state as such a block left it. After an exception they wait for one that completes.
        """
        with self._run.block(UPDATING), self._run.changing(UPDATING):
            yield
            self._run.step += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block for other changes, such as swapping in an EMA to evaluate. It counts no step."""
        with self._run.block(PAUSED), self._run.changing(PAUSED):
            yield

    def load(
        self,
        ticket: str | Iterable[str],
        *,
        step: int | None = None,
        timeout: float | None = None,
        progress: ProgressOption = False,
        catch_up: CatchUp = False,
    ) -> Fetched:
        """Take over a peer's state and its step. An error or Ctrl-C during the transfer changes nothing.

        Args:
            ticket: As for `Node.fetch`. With several ranks: this rank's counterpart's, or all in rank order.
            step: Exactly this step.
            timeout: The most seconds to take in all. Default: as long as the peer makes progress.
            progress: As for `Node.fetch`.
            catch_up: As for `Node.fetch`. Not with several ranks.
        """
        loading = Loading(self._parts)
        sharded = self._group is None and loading.is_sharded
        ranks = Ranks(dist.group.WORLD if sharded else self._group)
        if catch_up and ranks.size > 1:
            raise ValueError("catch_up cannot be used with several ranks, which would end on different steps")
        tickets = strings("the ticket", ticket)
        with contextlib.ExitStack() as stack:
            fetch = self._download(stack, loading, ranks, tickets, step, timeout, progress, catch_up)
            with deferring_interrupts(), self._run.block(LOADING):
                with contextlib.ExitStack() as undo:
                    with ranks.together():
                        loading.load(undo)
                    undo.pop_all()
                with self._run.changing(LOADING):
                    fetched = fetch.commit()
                    self.step = fetched.step
        return fetched

    def _download(
        self,
        stack: contextlib.ExitStack,
        loading: Loading,
        ranks: Ranks,
        tickets: list[str],
        step: int | None,
        timeout: float | None,
        progress: ProgressOption,
        catch_up: CatchUp,
    ) -> Prepared:
        """A fetch that lacks only its `commit`, at the same step on every rank. It stays open on the stack."""
        node, timeout, started = self._node, checked_timeout(timeout), time.monotonic()
        if ranks.size > 1 and tickets:
            tickets = [tickets[ranks.rank % len(tickets)]]

        def time_left() -> float | None:
            return None if timeout is None else round(max(timeout - (time.monotonic() - started), 0), 2)

        def download(step: int | None) -> Prepared:
            if ranks.size > 1 and step is not None:
                with ranks.together():  # so that no rank downloads a step that another has missed
                    api.of(node).reserve(Request(peers=tickets, name=self._name, step=step, timeout=time_left()))
            with contextlib.ExitStack() as attempt:
                with ranks.together():
                    dialers = node._engine.dialers(tickets)
                    fetch = attempt.enter_context(
                        node._downloaded(dialers, loading, self._name, step, time_left(), progress, catch_up)
                    )
                stack.push(attempt.pop_all())
            return fetch

        if ranks.size == 1 or step is not None:
            return download(step)
        return ranks.at_one_step(
            lambda: api.of(node).peek(Request(peers=tickets, name=self._name, timeout=time_left())), download
        )
