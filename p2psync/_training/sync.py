"""`TrainingSync`, the front for training loops."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist

from p2psync._errors import UnreachableError
from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._options import DEFAULT_NAME, checked_name, checked_step, checked_timeout, strings
from p2psync._report import Fetched
from p2psync._signals import uninterrupted
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.averaging.report import RoundReport
from p2psync._training.averaging.run import AveragedRun
from p2psync._training.ddp import Meeting, widest_ddp
from p2psync._training.live_run import Activity, Block, LiveRun
from p2psync._training.loading import Loading
from p2psync._training.part import Stateful
from p2psync._training.ranks import Ranks
from p2psync._training.small_parts import Generators
from p2psync._training.state import parts_for, subjects_by_path
from p2psync._wire.ticket import join_tickets, split_tickets


def gather_ticket(node: Node, group: dist.ProcessGroup | None) -> str:
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    return join_tickets(Ranks(group).gather(node.ticket))


def checked_average(average: object) -> None:
    if not isinstance(average, bool | Averaging):
        raise TypeError(f"average must be True, False or a p2psync.Averaging, not {average!r}")


def _since(started: float, request: api.Request) -> api.Request:
    """With what is left of its timeout."""
    left = request.timeout and round(max(request.timeout - (time.monotonic() - started), 0), 2)
    return dataclasses.replace(request, timeout=left)


class TrainingSync:
    """Serves the state of a training loop to peers that ask, and takes over a peer's.

    No parameter or optimizer state is copied until a peer asks. `node.unpublish(name)` ends the serving.

    Args:
        node: Serves and fetches the state.
        model: May be wrapped by DDP or `torch.compile`, or sharded by FSDP. A DeepSpeed engine brings its own
            optimizer and scheduler.
        optimizer: If there are several, give the others in `extra`.
        scheduler: A learning rate scheduler.
        scaler: A `GradScaler`.
        extra: Further objects with `state_dict` and `load_state_dict`, by name.
        rng: Include the global random number generators of Python, numpy and torch.
        trainable_only: Leave out the model's frozen parameters that no optimizer holds. They are then neither sent
            nor checked.
        step: The number of updates made so far.
        name: The name under which the state is served and loaded.
        group: The ranks that call `load` together and end on one step. Default: all of them if the state
            is sharded, those of a DDP model if they all call it, and else this process alone.
        average: `True`, or an `Averaging`: train together with the runs that load from this one, and with those that
            it loads from. Their changes are merged in the background, and applied as an `updating` block ends.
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
        average: bool | Averaging = False,
    ) -> None:
        checked_average(average)
        if not isinstance(node, Node):
            raise TypeError(f"node must be a p2psync.Node, not a {type(node).__name__}")
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        named = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        subjects = subjects_by_path(named, {} if extra is None else extra)
        self._node, self._core = node, api.of(node)
        self._core.check_usable()
        if rng:  # last, since other objects may draw numbers as they load
            subjects["rng",] = Generators(model)
        self._name = checked_name(name)
        self._group = group
        self._subjects = list(subjects.values())
        self._parts = parts_for(subjects, trainable_only=trainable_only)
        self._generators = subjects.get(("rng",))
        if average:
            ddp = widest_ddp(self._subjects) if group is None else None
            self._group = group if ddp is None else ddp.process_group
            settings = None if average is True else average
            self._run: LiveRun = AveragedRun(
                self._parts, checked_step(step), self._core, self._name, settings, Ranks(self._group)
            )
        else:
            self._run = LiveRun(self._parts, checked_step(step))
        self._core.serve_live(name, self._run)

    @property
    def step(self) -> int:
        """The number of completed updates. `load` sets it, and so may you after restoring a checkpoint."""
        return self._run.step

    @step.setter
    def step(self, step: int) -> None:
        step = checked_step(step)
        with self._run.block(Activity.PAUSED, mends=False):
            self._run.jump(step)

    @property
    def member(self) -> int:
        """A small number that no other member of the group has had, to seed the data with. `load` sets it."""
        return self._averaged("member").member

    @property
    def run_step(self) -> int:
        """How far the group is, on the scale of one member's steps. It follows the fastest, and never goes back."""
        return self._run.run_step if isinstance(self._run, AveragedRun) else self._run.step

    @property
    def last_round(self) -> RoundReport | None:
        """The last round that has been applied here. None before the first."""
        return self._averaged("last_round").accounts.last

    def finish(self, *, timeout: float | None = None) -> None:
        """Wait for the other members to finish too, and merge once more. All then have the same model, bit for bit.

        After a timeout or Ctrl-C, call it again to go on waiting. Steps after it are this run's alone.
        """
        self._averaged("finish").finish(checked_timeout(timeout))

    def _averaged(self, name: str) -> AveragedRun:
        if not isinstance(self._run, AveragedRun):
            raise AttributeError(f"{name} belongs to a run that averages. Give TrainingSync average=True")
        return self._run

    def updating(self) -> Block:
        """The block in which weights and optimizer state change. It counts one step, unless it raises.

        Peers get the state as such a block left it. After an exception they wait for one that completes.
        """
        return self._run.block(Activity.UPDATING)

    def paused(self) -> Block:
        """A block for other changes, such as swapping in an EMA to evaluate. It counts no step."""
        return self._run.block(Activity.PAUSED)

    def gather_ticket(self) -> str:
        """One ticket for all ranks of this run. It is a collective: every rank of the group must call it."""
        return gather_ticket(self._node, self._group)

    def load(
        self,
        ticket: str | Iterable[str],
        *,
        step: int | None = None,
        timeout: float | None = None,
        progress: api.ProgressOption = False,
        catch_up: api.CatchUp = False,
    ) -> Fetched:
        """Take over a peer's state and its step. An error or Ctrl-C during the transfer changes nothing.

        With `average`, it then enters the peer's group, and returns once it has caught up with the rounds.

        Args:
            ticket: As for `Node.fetch`. For a run of several ranks: that of its `gather_ticket`, or all its ranks'.
                If both runs are sharded alike, this rank's counterpart's will do too.
            step: Exactly this step.
            timeout: The most seconds to take in all. Default: as long as the peer makes progress.
            progress: As for `Node.fetch`.
            catch_up: As for `Node.fetch`. Not with several ranks.
        """
        peers, run, started = strings("the ticket", ticket), self._run, time.monotonic()
        request = api.Request(
            peers=peers, name=self._name, step=step, timeout=timeout, progress=progress, catch_up=catch_up
        )
        if not isinstance(run, AveragedRun):
            return self._take_over(request)
        settings = run.ask_to_join(peers, request.timeout)
        fetched = self._take_over(_since(started, request))
        run.join(peers, settings, _since(started, request).timeout, progress)
        if self._generators is not None:
            with self.paused():
                self._generators.diverge(run.member)
        return fetched

    def _take_over(self, request: api.Request) -> Fetched:
        loading, timeout, catch_up = Loading(self._parts, self._group), request.timeout, request.catch_up
        ddp = widest_ddp(self._subjects) if self._group is None and loading.ranks.size == 1 else None
        request = dataclasses.replace(request, destination=loading)
        with contextlib.ExitStack() as stack:
            meeting = None if ddp is None else Meeting(ddp.process_group, self._name)
            if ddp is not None and meeting is not None:
                started = time.monotonic()
                if meeting.all_come(timeout):
                    loading.ranks, meeting = Ranks(ddp.process_group), None
                    if ddp.device.type == "cuda":  # NCCL gathers on the current one, which DDP does not need set
                        stack.enter_context(torch.cuda.device(ddp.device))
                request = _since(started, request)
            if loading.ranks.size == 1:
                prepared = stack.enter_context(self._core.prepare(request))
            elif catch_up:
                raise ValueError("catch_up cannot be used with several ranks, which would end on different steps")
            else:
                prepared = self._prepare_from_ranks(stack, loading.ranks, request)
            if meeting is not None:
                meeting.load_alone(prepared.step)
            with uninterrupted(), self._run.block(Activity.LOADING, undone=loading.was_undone):
                fetched = prepared.commit()
                self._run.jump(fetched.step)
        return fetched

    def _prepare_from_ranks(self, stack: contextlib.ExitStack, ranks: Ranks, request: api.Request) -> api.Prepared:
        """From all the peer's ranks. If they are as many as ours and some are out of reach, from the counterpart."""
        started = time.monotonic()
        try:
            return self._prepare_together(stack, ranks, request, started)
        except Exception as error:
            if not all(ranks.gather(isinstance(error, UnreachableError) and len(request.peers) == ranks.size)):
                raise
        counterpart = dataclasses.replace(request, peers=[request.peers[ranks.rank]])
        return self._prepare_together(stack, ranks, counterpart, started)

    def _prepare_together(
        self, stack: contextlib.ExitStack, ranks: Ranks, request: api.Request, started: float
    ) -> api.Prepared:
        """The same step on every rank. It stays open on the stack."""
        core = self._core
        tickets = [ticket for text in request.peers for ticket in split_tickets(str(text))]
        request = dataclasses.replace(request, peers=tickets, rank=(ranks.rank, ranks.size))

        def at(step: int | None) -> api.Request:
            return dataclasses.replace(_since(started, request), step=step)

        def prepare(step: int) -> api.Prepared:
            with ranks.together():  # so that no rank downloads a step that another has missed
                core.reserve(at(step))
            with contextlib.ExitStack() as attempt:
                with ranks.together():
                    prepared = attempt.enter_context(core.prepare(at(step)))
                stack.push(attempt.pop_all())
            return prepared

        if request.step is not None:
            return prepare(request.step)
        return ranks.at_one_step(lambda: core.peek(at(None)), prepare)
