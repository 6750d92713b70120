"""The ranks of a DDP model that was given no group: which of them load together.

A program may load on one rank and broadcast by itself, and a collective would then hang or pair up with one of the
program's own. So the ranks first meet in their group's store, where nobody has to answer.
"""

from __future__ import annotations

import json
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from p2psync._errors import SyncError

logger = logging.getLogger("p2psync")

# DDP keeps its ranks within a step of each other, and a program that loads on one rank loses only this much.
MEETING_S = 20.0
_POLL_S = 0.02

Record = dict[str, Any]


def widest_ddp(subjects: Iterable[object]) -> DistributedDataParallel | None:
    """Of the wrappers at any depth in these objects, that with the most ranks, if it has several."""
    modules = (module for subject in subjects if isinstance(subject, Module) for module in subject.modules())
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    widest = max(wrappers, key=lambda wrapper: wrapper.process_group.size(), default=None)
    return widest if widest is not None and widest.process_group.size() > 1 else None


class Meeting:
    """One rank's attendance, for one load of the state with this name."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._store = dist.distributed_c10d._get_process_group_store(group)
        self._meeting, self._alone = f"p2psync/meeting/{name}", f"p2psync/alone/{name}"
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)

    def all_come(self, timeout: float | None) -> bool:
        """Wait for the other ranks. All that were waiting at one time get the same answer."""
        patience = MEETING_S if timeout is None else min(MEETING_S, timeout / 2)
        deadline = time.monotonic() + patience

        def is_open(record: Record) -> bool:
            return 0 < len(record.get("ranks", ())) < self._size

        def enter(record: Record) -> Record:
            if is_open(record) and self._rank not in record["ranks"]:
                return {**record, "ranks": [*record["ranks"], self._rank]}
            return {"id": secrets.token_hex(8), "ranks": [self._rank]}

        record = self._update(self._meeting, enter)
        ours = record["id"]
        try:
            while record.get("id") == ours and is_open(record) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                record = json.loads(self._store.get(self._meeting))
        finally:
            # A full meeting's record stays until its ranks have been through a collective, so each of them sees it.
            record = self._update(self._meeting, lambda now: {} if now.get("id") == ours and is_open(now) else now)
        if record.get("id") == ours:
            self._update(self._alone, lambda _: {})
            return True
        logger.warning(
            "rank %d loads alone, as some ranks of its DDP model did not call load in time. Call it on every rank, "
            "or name the ranks that load together with group=.",
            self._rank,
        )
        return False

    def load_alone(self, step: int) -> None:
        """Raises if another rank has loaded alone too, and got another step."""

        def claim(record: Record) -> Record:
            if self._rank in record.get("ranks", [self._rank]):
                return {"step": step, "ranks": [self._rank]}
            return {**record, "ranks": [*record["ranks"], self._rank]} if record["step"] == step else record

        if (record := self._update(self._alone, claim))["step"] != step:
            raise SyncError(
                f"rank {record['ranks'][0]} of this DDP model has loaded step {record['step']} alone, and rank "
                f"{self._rank} would load step {step}, so the two would train different models. Give TrainingSync "
                "group=torch.distributed.group.WORLD, with which the ranks wait for each other."
            )

    def _update(self, key: str, change: Callable[[Record], Record]) -> Record:
        """Atomically."""
        text = self._store.compare_set(key, "", "{}").decode()
        while True:
            wanted = json.dumps(record := change(json.loads(text)))
            if (text := self._store.compare_set(key, text, wanted).decode()) == wanted:
                return record
