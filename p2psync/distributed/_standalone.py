"""A rank without a launcher does the launcher's work itself, for as long as it is in the job."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os

import trio
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from p2psync._channel.health import TICK_S
from p2psync._collectives.job.roster import Terms
from p2psync._collectives.job.store import HOST
from p2psync._errors import SyncError
from p2psync._node import api
from p2psync._signals import uninterrupted
from p2psync.distributed._async_save import adopting_savers, is_saving
from p2psync.distributed._client import LocalClient
from p2psync.distributed._launcher.server import RankServer

# Torch waits for the store's answer to these with the GIL held, which the node needs in order to pass the request on.
_KEEPING_THE_GIL = "list_keys", "queue_len"


class StandaloneClient(LocalClient):
    def __init__(self, core: api.Core) -> None:
        super().__init__(core)
        self._undo = contextlib.ExitStack()

    def join(self, terms: Terms, timeout: datetime.timedelta | None) -> None:
        super().join(terms, timeout)
        with uninterrupted("the making of the process group"):
            self._undo.enter_context(adopting_savers(self, lambda: self._server.address))
            for name, value in {"MASTER_ADDR": HOST, "MASTER_PORT": str(self.store_port)}.items():
                self._undo.callback(_set_variable, name, os.environ.get(name))
                _set_variable(name, value)
            for name in _KEEPING_THE_GIL:
                if name in vars(Store):
                    self._refuse(name)

    def _refuse(self, name: str) -> None:
        method = vars(Store)[name]

        def refusing(store: Store, *arguments: object, **options: object) -> object:
            inner = store
            while isinstance(inner, PrefixStore):
                inner = inner.underlying_store
            if isinstance(inner, TCPStore) and inner.port == self.store_port:
                raise SyncError(f"the store's {name}() cannot work here. Start the script with `p2psync run`.")
            return method.__get__(store)(*arguments, **options)

        self._undo.callback(setattr, Store, name, method)
        setattr(Store, name, refusing)

    def leave(self) -> None:
        try:
            super().leave()
        finally:
            with uninterrupted("the end of the process group"):
                self._undo.close()

    async def _close(self) -> None:
        """A save outlasts the script's groups, but it could not outlast the job."""
        try:
            while is_saving() and self._membership and (job := self._membership.job) and not job.failure:
                await trio.sleep(TICK_S)
        finally:
            await super()._close()

    @functools.cached_property
    def _server(self) -> RankServer:
        server = self._undo.enter_context(contextlib.closing(RankServer(self.job)))
        server.open({os.getpid(): self.rank})
        return server


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
