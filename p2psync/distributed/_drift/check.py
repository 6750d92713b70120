"""A rank's drift check: the hooks on the training thread, and the thread that compares samples.

Samples meet on the job's first machine, and no collective is involved. The first member of a process group to have
its sample of a step leaves it there. Each later one gets that sample back, and judges. So nobody waits for anybody, and
a sample that no other rank takes is simply never compared.
"""

from __future__ import annotations

import atexit
import logging
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from p2psync._collectives.job.messages import Call
from p2psync._format.torch_dtypes import DTYPES
from p2psync._signals import Flag, start_thread
from p2psync.distributed._client import JobClient
from p2psync.distributed._drift import command, optimizers, sample
from p2psync.distributed._drift.verdict import HEADLINE, judge
from p2psync.distributed._drift.watch import Draft, Reductions, Watch
from p2psync.distributed._work import CollectiveError

logger = logging.getLogger("p2psync")

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
# A script that has more makes them for each step or for each parameter, and watching all would slow it.
_MAX_OPTIMIZERS = 64
_MAX_QUEUED = 64
# Under torch.compile, these leave the graph around each step anyway. For another, doing so would undo the compiling.
_BREAKING_THE_GRAPH = torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adagrad
# An ending rank waits this long for the first machine to answer about its last samples.
_FLUSH_S = 60.0
# Without a launcher to outlast it, it then waits this long for the others to have judged theirs.
_OTHERS_S = 5.0


class Check:
    """It watches every optimizer of the process, from now until `finish` or the process's exit."""

    def __init__(self, client: JobClient, arguments: Sequence[str], *, is_launched: bool) -> None:
        self._client, self._arguments, self._is_launched = client, list(arguments), is_launched
        self._process = os.getpid()
        self._lock = threading.RLock()  # a signal handler may call a collective
        self._reductions: dict[bytes, Reductions] = {}
        self._watching: weakref.WeakKeyDictionary[Optimizer, Watch | None] = weakref.WeakKeyDictionary()
        self._watches: list[Watch] = []  # these outlast their optimizers
        self._drafts: queue.SimpleQueue[Draft | None] = queue.SimpleQueue()
        self._judged = Flag()
        self._is_comparing = self._is_excused = self._is_finished = False
        self._verdict: str | None = None
        self._hooks = (
            register_optimizer_step_pre_hook(self._hook(self._before)),
            register_optimizer_step_post_hook(self._hook(self._after)),
        )
        atexit.register(self._at_exit)

    def note(self, call: Call) -> None:
        """Any thread tells of each collective as it calls it."""
        if call.kind in _REDUCTIONS and len(call.ranks) > 1:
            with self._lock:
                if (group := self._reductions.get(call.group)) is None:
                    group = self._reductions[call.group] = Reductions(call.group, call.ranks)
                group.calls += 1
                group.values += sum(call.input_sizes) // DTYPES[call.dtype].itemsize
                group.scatters |= call.kind == "reduce_scatter"

    def excuse(self) -> None:
        """This rank is meant to miss steps. Its optimizer and its schedule will never be the others' again."""
        self._is_excused = True

    def _hook(self, look: Callable[[Optimizer], None]) -> Callable[..., None]:
        def look_carefully(optimizer: Optimizer) -> None:
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if not (self._is_excused or is_capturing):
                try:
                    look(optimizer)
                except Exception as error:
                    self._give_up(error)

        outside_the_graph = torch._disable_dynamo(look_carefully)  # type: ignore[attr-defined]

        def hook(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                look_carefully(optimizer)
            elif type(optimizer) in _BREAKING_THE_GRAPH:
                outside_the_graph(optimizer)

        return hook

    def _before(self, optimizer: Optimizer) -> None:
        watch = self._watching.get(optimizer)
        if watch is None and optimizer not in self._watching and len(self._watches) < _MAX_OPTIMIZERS:
            watch = self._watching[optimizer] = Watch(optimizer)
            self._watches.append(watch)
            if (inner := optimizers.holder_of_state(optimizer)) is not optimizer:
                self._watching[inner] = None  # each rank's has other tensors, which may look like replicas
        if watch:
            watch.before_step(optimizer)

    def _after(self, optimizer: Optimizer) -> None:
        watch = self._watching.get(optimizer)
        if watch and (draft := watch.after_step(optimizer, list(self._reductions.values()))):
            self._offer(draft)

    def _give_up(self, error: Exception) -> None:
        """An optimizer may be anything, and one that we cannot read must still work."""
        self._is_excused = True
        logger.warning("Rank %d is no longer checked for drift: %r", self._client.rank, error, exc_info=error)

    def _offer(self, draft: Draft) -> None:
        if os.getpid() != self._process:
            return
        if not self._is_comparing:
            self._is_comparing = True
            script = getattr(sys.modules["__main__"], "__file__", None)
            start_thread(threading.Thread(target=self._compare_all, args=[script], name="p2psync drift", daemon=True))
        if self._drafts.qsize() < _MAX_QUEUED:
            self._drafts.put(draft)

    def _compare_all(self, script: str | None) -> None:
        try:
            started_by = command.describe(script, self._arguments)
            while self._verdict is None and (draft := self._drafts.get()):
                for name, own in draft.samples(self._client.rank, started_by):
                    self._compare(name, own)
        except Exception as error:
            self._give_up(error)
        finally:
            self._judged.set()

    def _compare(self, name: str, own: sample.Sample) -> None:
        first = self._client.earlier_sample(name, sample.encode(own))
        if first and self._verdict is None and (verdict := judge(sample.decode(first), own)):
            switch = "--allow-drift" if self._is_launched else "allow_drift=True"
            self._verdict = (
                f"{verdict} Give every machine the same code, settings and checkpoint. "
                f"If the ranks are meant to differ, give {switch} on every machine."
            )
            self._client.fail(self._verdict)

    def finish(self) -> CollectiveError | None:
        """Remove the hooks, and see the last steps judged. Returns the verdict, if there is one and no launcher."""
        if self._is_finished or os.getpid() != self._process:
            return None
        self._is_finished = True
        atexit.unregister(self._at_exit)
        for hook in self._hooks:
            hook.remove()
        if self._is_comparing:
            try:
                for watch in () if self._is_excused else self._watches:
                    if draft := watch.last_draft():
                        self._drafts.put(draft)
            except Exception as error:
                self._give_up(error)
            self._drafts.put(None)
            self._judged.wait(_FLUSH_S)
        if self._is_launched:
            return None
        verdict = self._verdict or self._await_others()
        return CollectiveError(verdict) if verdict else None

    def _await_others(self) -> str | None:
        failure = self._client.await_verdict(_OTHERS_S if self._is_comparing else 0)
        return failure if failure and failure.startswith(HEADLINE) else None

    def _at_exit(self) -> None:
        if verdict := self.finish():
            logger.error("%s", verdict)
