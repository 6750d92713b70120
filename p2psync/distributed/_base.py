"""All of torch's `ProcessGroup` but the collectives. Each method works here, or fails at once by name.

Torch's own pass the call on to the group's C++ backends. A Python group has none, so some would do nothing in silence.
"""

from __future__ import annotations

import datetime
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from p2psync.distributed._work import Work

NAME = "p2psync"
_UNSET = datetime.timedelta(milliseconds=-1)  # as in torch's options
# These need no backend.
_INHERITED = {"rank", "size", "boxed", "unbox"}
# Any public method that we do not know is refused too. An unknown private one may be how torch sets a group up.
_PRIVATE_AND_REFUSED = {
    "_backend_id",
    "_enable_collectives_timing",
    "_register_backend",
    "_register_on_completion_hook",
    "_set_default_backend",
}


def unsupported(name: str) -> str:
    return f"p2psync's backend has no {name}. Do without it, or use it on a group whose ranks are all on one machine."


def device_types() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class _NoBackend:
    """What torch asks of the backend behind a group."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def name(self) -> str:
        return NAME

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(unsupported(f"Backend.{name}"))


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **options: object) -> NoReturn:
        raise NotImplementedError(unsupported(f"ProcessGroup.{name}"))

    return refuse


class Base(dist.ProcessGroup):
    supports_reconfigure = supports_window = use_pg_for_symm_mem_rendezvous = False

    def __init_subclass__(cls) -> None:
        for name, inherited in vars(dist.ProcessGroup).items():
            is_missing = inspect.isroutine(inherited) and inspect.getattr_static(cls, name) is inherited
            if is_missing and name not in _INHERITED and (name in _PRIVATE_AND_REFUSED or not name.startswith("_")):
                setattr(cls, name, _refusal(name))

    def __init__(self, position: int, size: int, store: Store, timeout: float | None) -> None:
        super().__init__(position, size)  # type: ignore[call-arg]  # the form for subclasses
        self._store, self._timeout = store, timeout
        self._name = self._description = ""
        self._works: weakref.WeakSet[Work] = weakref.WeakSet()
        self._count = 0
        self._extra_seconds = 0.0
        self._coalescing: list[Work] | None = None
        self.default_device = torch.device("cpu")
        """Where the backend that the script asked for would want its tensors."""
        self.on_shutdown: Callable[[], object] = lambda: None

    def _limit(self, opts: Any) -> float | None:
        """How many seconds the next call waits for the other ranks."""
        timeout = getattr(opts, "timeout", _UNSET)
        seconds = self._timeout if timeout < datetime.timedelta(0) else timeout.total_seconds()
        return None if seconds is None else seconds + self._extra_seconds

    def _note(self, work: Work) -> None:
        self._works.add(work)
        self._count += 1
        if self._coalescing is not None:
            self._coalescing.append(work)
        if extra := self._extra_seconds:
            work.get_future().add_done_callback(lambda _: self._take_back(extra))

    def _unfinished(self) -> list[Work]:
        return [work for work in self._works.copy() if not work.is_completed()]

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _add_ephemeral_timeout(self, timeout: datetime.timedelta) -> None:
        """It lasts until a later call has ended."""
        self._extra_seconds += timeout.total_seconds()

    def _take_back(self, seconds: float) -> None:
        if self._extra_seconds == seconds:
            self._extra_seconds = 0.0

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalescing = self._coalescing or [], None
        return Work.of_all(works)

    def _wait_for_pending_works(self) -> None:
        for work in self._unfinished():
            work.wait()

    def _has_hooks(self) -> bool:
        return False

    def shutdown(self) -> None:
        self.on_shutdown()

    def getBackendName(self) -> str:
        return NAME

    name = _get_backend_name = getBackendName

    def _get_backend(self, device: torch.device) -> Any:
        return _NoBackend()

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in device_types()]

    def get_group_store(self) -> Store:
        return self._store

    def _set_sequence_number_for_group(self) -> None:
        """Every member's starts at 0 as it is."""

    def _get_sequence_number_for_group(self) -> int:
        return self._count

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
