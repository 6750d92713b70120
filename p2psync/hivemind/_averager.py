"""`DecentralizedAverager`, and what the other averagers inherit from it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import InvalidStateError
from contextvars import ContextVar
from typing import Any, AsyncIterator, NamedTuple  # noqa: UP035 - hivemind knows a stream only by this name

import torch
from hivemind.averaging import averager as stock
from hivemind.p2p import P2PContext
from hivemind.proto import averaging_pb2
from hivemind.utils import MPFuture, get_dht_time

from p2psync._errors import SyncError, out_of_threads
from p2psync._node.api import Patience
from p2psync._options import NodeOptions, Settings
from p2psync._report import Report
from p2psync._staging import Stager, Streams
from p2psync.hivemind._averaging.accounting import Accounts, RoundReport
from p2psync.hivemind._averaging.rounds import Rounds, suits_lanes
from p2psync.hivemind._codecs import check_compression
from p2psync.hivemind._compatibility import require
from p2psync.hivemind._dht_requests import settle_requests
from p2psync.hivemind._libp2p.endpoint import Endpoint, acquire_endpoint, release_endpoint
from p2psync.hivemind._libp2p.introduction import PROTOCOL
from p2psync.hivemind._log import logger
from p2psync.hivemind._state.envelope import Schema, wrap
from p2psync.hivemind._state.extra import ExtraState
from p2psync.hivemind._state.load import Abandoned, LoadAttempt
from p2psync.hivemind._state.sharing import AVERAGING, HeldState, Sharing

default_options: NodeOptions = {}
"""What `install` was given."""

_REACHABILITY_OPTIONS = ("announce", "relay", "port_mapping")
_FOLLOWER_CLOSES_S = 2.0


class Inherited(NamedTuple):
    node_options: NodeOptions
    extra: ExtraState


building: ContextVar[Inherited | None] = ContextVar("building", default=None)
"""What the optimizer under construction gives its averagers, also those that a subclass builds its own way."""


def resolve_options(options: NodeOptions | None, *, client_mode: bool = False) -> NodeOptions:
    # Reseeding would serve chunks whatever allow_state_sharing says.
    resolved: Any = {"reseed": False, **default_options, **(options or {})}
    Settings(**resolved)
    if client_mode:
        resolved = {name: value for name, value in resolved.items() if name not in _REACHABILITY_OPTIONS}
        resolved |= {"listen": None, "relay": None, "reseed": False}
    return NodeOptions(**resolved)  # type: ignore[typeddict-item]


# hivemind names its RPCs after the class, so only a class of the stock name can talk to stock peers.
class DecentralizedAverager(stock.DecentralizedAverager):
    """hivemind's averager, whose state and averaging rounds travel by p2psync.

    Args:
        node_options: The options of `p2psync.Node`, as a dict. All other arguments are hivemind's.

    Attributes:
        last_report: What the latest `load_state_from_peers` cost, or None if it loaded nothing.
    """

    last_report: Report | None = None
    _last_load: LoadAttempt | None = None
    _loads = 0  # of those that replaced the state
    _catches_up = _keeps_base = False
    _endpoint: Endpoint | None = None
    _sharing: Sharing | None = None
    _rounds: Rounds | None = None
    _accounts: Accounts | None = None
    _parent_pid: int | None = None  # hivemind's __del__ reads it, also after a constructor has failed

    def __init__(self, *args: Any, node_options: NodeOptions | None = None, **kwargs: Any) -> None:
        if node_options is None and (given := building.get()):
            node_options = given.node_options
        self._node_options = resolve_options(node_options)
        super().__init__(*args, **kwargs)

    def start(self) -> None:
        # The child lists this peer in the DHT at once, and a peer that found no handler would take the slow path.
        self._join_network(self._node_options)
        try:
            super().start()
        except BaseException:
            self._leave_network()
            raise

    def run(self) -> None:
        super().run()
        settle_requests(self.dht)

    def shutdown(self) -> None:
        # The garbage collector may call this on one of the node's own threads, which closing waits for.
        # It is no daemon, so that a program that exits now still delivers the last round's answers.
        leaving = threading.Thread(target=self._leave_network, name="p2psync shutdown", daemon=False)
        try:
            leaving.start()
        except RuntimeError:  # the interpreter is exiting
            self._leave_network()
        else:
            leaving.join(self.shutdown_timeout)
        super().shutdown()

    @property
    def last_round(self) -> RoundReport | None:
        """What the latest all-reduce did and cost, or None before the first."""
        return self._accounts.last if self._accounts else None

    @property
    def allow_state_sharing(self) -> bool:
        """Whether other peers can download this peer's state. Turning it off also ends p2psync peers' downloads."""
        return bool(super().allow_state_sharing)

    @allow_state_sharing.setter
    def allow_state_sharing(self, value: bool) -> None:
        _STOCK_SHARING.__set__(self, value)
        if not value and (sharing := self._sharing) and os.getpid() == self._parent_pid:
            sharing.revoke()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Download a donor's `(metadata, tensors)`. If none can serve, log why and return None.

        Args:
            wait: If False, return a future at once. Cancelling it ends the download and keeps what has arrived.
            timeout: With `wait`, raise `TimeoutError` after this many seconds in which nothing has arrived.
        """
        return self._load(wait, timeout)

    async def rpc_join_group(
        self, request: averaging_pb2.JoinRequest, context: P2PContext
    ) -> AsyncIterator[averaging_pb2.MessageFromLeader]:
        """The follower closes first, which cancels this. Else the daemon may drop the news of the group."""
        async for response in super().rpc_join_group(request, context):
            yield response
        await asyncio.sleep(_FOLLOWER_CLOSES_S)

    async def _step(self, *, step: Any, **kwargs: Any) -> None:
        step.wait_for_cancel = functools.partial(_until_cancelled, step, step.wait_for_cancel)
        with self._rounds.stepping(self, step) if self._rounds else contextlib.nullcontext():
            try:
                await super()._step(step=step, **kwargs)
            finally:
                _keep_cancelled_tasks()

    async def _aggregate_with_group(self, *args: Any, **kwargs: Any) -> Any:
        gathered = await super()._aggregate_with_group(*args, **kwargs)
        # hivemind's callers take the size of this for the number of peers that were averaged with, and log it.
        return {self.peer_id: gathered[self.peer_id]} if self._rounds and self._rounds.came_to_nothing else gathered

    async def _run_allreduce_inplace_(
        self, tensors: Sequence[torch.Tensor], group_info: Any, group_id: bytes | None = None, **kwargs: Any
    ) -> None:
        group_id = group_info.group_id if group_id is None else group_id
        running = self._running_groups[group_id]
        if self._rounds is None or not suits_lanes(tensors, group_info, kwargs):
            async with self._rounds.on_the_slow_path(tensors, running) if self._rounds else contextlib.nullcontext():
                await super()._run_allreduce_inplace_(tensors, group_info, group_id, **kwargs)
            return
        running.set_result(None)  # or hivemind would warn that it did not finish
        await self._rounds.order(tensors, group_id, group_info.peer_ids, self._averaging_alpha, **kwargs)
        self.last_updated = get_dht_time()
        self._state_updated.set()

    def _join_network(self, options: NodeOptions) -> None:
        require(
            self,
            "_averaged_tensors",
            "_allreduce_timeout",
            "_averaging_alpha",
            "_running_groups",
            "lock_averaged_tensors",
        )
        check_compression(self)
        options = resolve_options(options, client_mode=self.client_mode)
        options.setdefault("stall_timeout", max(Settings().stall_timeout, self.next_chunk_timeout or 0))
        self._loading = threading.Lock()
        self._endpoint = acquire_endpoint(self.dht, options)
        try:
            if not self.client_mode:
                self._sharing = Sharing(self, self._endpoint, self._get_handle_name(self.prefix, PROTOCOL))
            if not self.is_alive():  # a child that is running already knows nothing of lanes
                self._rounds = Rounds(self, self._endpoint)
                self._accounts = self._rounds.accounts
        except BaseException:
            self._leave_network()
            raise

    def _leave_network(self) -> None:
        endpoint, sharing, rounds = self._endpoint, self._sharing, self._rounds
        if endpoint is not None and os.getpid() == self._parent_pid:
            self._endpoint = self._sharing = self._rounds = None
            if sharing is not None:
                sharing.close()
            if rounds is not None:
                rounds.close()
            release_endpoint(endpoint)

    @property
    def _shared_epoch(self) -> int:
        return 0

    @contextlib.contextmanager
    def _held_state(self, patience: Patience) -> Iterator[HeldState]:
        """The epoch and the state to publish, whose tensors stand still until the block ends."""
        with patience.holding(self.lock_averaged_tensors, AVERAGING):
            pass  # get_current_state takes the lock itself, and cannot be stopped while it waits
        metadata, tensors, *_ = self.get_current_state()
        with patience.holding(self.lock_averaged_tensors, AVERAGING):
            yield HeldState(self._shared_epoch, wrap(self.serializer.dumps(metadata), tensors))

    @property
    def _sends_custom_state(self) -> bool:
        return type(self).get_current_state is not DecentralizedAverager.get_current_state

    def _preview(self) -> object:
        return None if self._sends_custom_state else [tensor.detach() for tensor in self._averaged_tensors]

    def _schema(self, stager: Stager, streams: Streams) -> Schema:
        return Schema(self.serializer, self._averaged_tensors, custom=self._sends_custom_state)

    def _load(self, wait: bool, timeout: float | None) -> Any:
        endpoint = self._endpoint
        if endpoint is None:
            raise SyncError("this averager is not running. Start it with start=True or run_in_background().")
        endpoint.core.check_usable()
        future, streams = None if wait else MPFuture(), Streams.capture()

        def is_wanted() -> bool:
            return self._endpoint is endpoint and not (future is not None and future.cancelled())

        def run() -> Any:
            with contextlib.suppress(Abandoned):
                # As in hivemind, a caller who does not wait sets its own deadline on the future.
                load = LoadAttempt(self, endpoint, streams, timeout if wait else None, is_wanted)
                with Patience(load.check_wanted).holding(self._loading, "waiting for another load"):
                    self._last_load, self.last_report = load, None
                    result = load.run()
                    self.last_report = load.report
                    return result
            return None

        if future is None:
            return run()
        try:
            threading.Thread(target=_fulfil, args=(future, run), name="p2psync load", daemon=True).start()
        except RuntimeError:
            raise out_of_threads() from None
        return future


_STOCK_SHARING = stock.DecentralizedAverager.allow_state_sharing
_cancelled: set[asyncio.Task[Any]] = set()


async def _until_cancelled(step: Any, told: Callable[[], Awaitable[None]]) -> None:
    """hivemind tells the child of a cancellation before it marks the step, and the child looks only once.

    A search that it leaves running takes the next round's group, and the members then wait out their timeouts.
    """
    await told()
    while not step.done():
        await asyncio.sleep(0.002)


def _keep_cancelled_tasks() -> None:
    """hivemind drops a search that it has cancelled, and holds the DHT's futures only weakly.

    If the garbage collector then ends the search in its clean-up, this averager never finds a group again.
    """
    for task in asyncio.all_tasks() - _cancelled:
        if task.cancelling():
            _cancelled.add(task)
            task.add_done_callback(_cancelled.discard)


def _fulfil(future: MPFuture, work: Callable[[], object]) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled
        try:
            result = work()
        except Exception as error:
            logger.error("Failed to load state from peers: %s", error)  # the future may never be looked at
            future.set_exception(error)
        else:
            future.set_result(result)
