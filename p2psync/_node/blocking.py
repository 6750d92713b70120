"""The node, for ordinary blocking code."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Generator, Iterable
from typing import Any, Self, Unpack

from p2psync import _torch
from p2psync._fetch.request import CatchUp, ProgressOption
from p2psync._node.api import Core
from p2psync._node.follower import Background
from p2psync._node.front import Front, destinations, fetch_request
from p2psync._node.subscription import Subscription
from p2psync._options import DEFAULT_NAME, NodeOptions, Settings, checked_name
from p2psync._report import Fetched
from p2psync._torch import Device


class Node(Front):
    """Serves states and fetches them. It runs on threads of its own, and any thread may call it.

    Args:
        listen: A port or `"host:port"`. Default: every interface, on the announced port or a free one.
            `None`: dial out only.
        announce: Further addresses to put in the ticket, as `"host:port"`, or `"host"` for the port of `listen`.
        relay: The ticket of a `p2psync relay`, or a list of them, through which peers reach this node.
        port_mapping: Ask the router to forward the port (PCP, NAT-PMP or UPnP) until the node closes. Default: off.
        key: The swarm key, as 64 hex digits or 32 bytes. Default: `P2PSYNC_KEY`, or else a new one.
        identity: A file, made if need be, that keeps the ticket the same across restarts.
        keep_versions: How many versions of each state stay available. Default: 2.
        pinned_limit: The most host memory to pin for CUDA copies, in bytes.
        max_state_size: The largest state to fetch, in bytes. Default: what the memory or the cache holds.
        cache_limit: The most bytes to keep for resuming fetches. Any size may be text, such as `"2GB"`.
        cache_dir: A folder in which fetches assemble, so that they survive the process and need not fit in RAM.
        stall_timeout: The seconds without a byte after which a peer is given up. Default: 30.
        upload_limit: The most bytes a second to send, to all peers together, or text such as `"80Mbit"`.
        download_limit: The most bytes a second to fetch, from all peers together.
        compression: `"auto"` (the default) compresses and sends deltas while the link is slower than the codec.
            `"on"` always does, and `"off"` on either side never.
        reseed: While fetching, trade chunks with the other receivers of the same version. Default: on.
    """

    def __init__(self, **options: Unpack[NodeOptions]) -> None:
        self._adopt(Core(Settings(**options)))

    def _adopt(self, core: Core) -> None:
        self._core, self._engine, self._portal = core, core._engine, core._portal
        atexit.register(self.close)

    def close(self) -> None:
        """Stop serving, end running fetches and free the snapshots. Fetched states stay valid."""
        self._core.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self, state: Any, *, step: int = 0, name: str = DEFAULT_NAME) -> None:
        """Copy a nested state and make it the current version. Returns once the tensors may change again.

        A state that is refused changes nothing. If the copy itself fails, the version that it replaces may be gone.
        """
        self._core.publish(name, state, step)

    def unpublish(self, name: str = DEFAULT_NAME) -> None:
        """Stop serving every version of a state, and free them. An unknown name is no error."""
        self._core.check_usable()
        self._core.unpublish(checked_name(name))

    def connect(self, ticket: str) -> None:
        """Keep a connection open to a peer, so that it can fetch from this node although it cannot dial it."""
        self._core.run(lambda: self._core.connect(ticket))

    def fetch(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: Device | str | int | None = None,
        step: int | None = None,
        include: str | Iterable[str] | None = None,
        timeout: float | None = None,
        progress: ProgressOption = False,
        catch_up: CatchUp = False,
        wait: bool = False,
        seed: bool = False,
    ) -> Fetched:
        """Fetch exactly one verified version of a state.

        An error or Ctrl-C leaves `into` untouched and keeps the chunks for the next fetch. Ctrl-C during the
        final copy is raised when that copy is complete.

        Args:
            ticket: A ticket or `"host:port"`, or a list of them. The highest step wins, then list order.
            name: Which of the peer's states.
            into: A module, or a tree of tensors and modules, to write to in place.
            device: Where to put a new state's tensors. Default: the CPU.
            step: Exactly this step, and not the current one.
            include: Only the keys whose dotted paths match one of these shell-style patterns.
            timeout: The most seconds to take in all. Default: as long as data keeps coming.
            progress: `True` to show progress on standard error, or a function to call, in this thread,
                with a `Progress` about ten times a second.
            catch_up: `True`: if the peer has moved on by the end, continue by deltas while that gains on it.
                `"parameters"`: the same, but keep the optimizer's statistics from the first version.
            wait: Wait for a peer that answers, but has yet to publish the state or the step.
            seed: Go on serving this version, to the receivers that its donor introduces, until `unpublish(name)`.
        """
        to = destinations(into, device, include)
        request = fetch_request(
            ticket, name, to, step=step, timeout=timeout, progress=progress, catch_up=catch_up, wait=wait, seed=seed
        )
        return self._core.fetch(request)

    def follow(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: Device | str | int | None = None,
        include: str | Iterable[str] | None = None,
        timeout: float | None = None,
        progress: ProgressOption = False,
        wait: bool = False,
        seed: bool = False,
        rollback: bool = True,
    ) -> Generator[Fetched, None, None]:
        """The current version and then each newer one, as deltas. The arguments are those of `fetch`.

        Each step of the iterator waits for a version, fetches it and applies it whole, so `into` never changes
        during the body of the loop. Versions published meanwhile are skipped. `timeout` bounds each step.
        With `rollback=False`, so are versions whose step is below that of the last one.
        """
        to = destinations(into, device, include)
        follower = self._follower(ticket, name, to, rollback, wait=wait, seed=seed, timeout=timeout, progress=progress)
        return self._core._versions(follower)

    def subscribe(
        self,
        ticket: str | Iterable[str],
        *,
        name: str = DEFAULT_NAME,
        into: Any = None,
        device: Device | str | int | None = None,
        include: str | Iterable[str] | None = None,
        wait: bool = False,
        seed: bool = False,
        rollback: bool = True,
    ) -> Subscription:
        """Like `follow`, but versions are downloaded and verified in the background, and written when you `apply`."""
        _torch.expect()
        follower = self._follower(ticket, name, destinations(into, device, include), rollback, wait=wait, seed=seed)
        return Subscription(self._core, Background(self._engine, follower))

    def compare(
        self,
        ticket: str | Iterable[str],
        state: Any,
        *,
        name: str = DEFAULT_NAME,
        step: int | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """The dotted paths at which a module or a nested state differs from the peer's, in any bit or by being absent.

        Only hashes travel, and nothing is written.
        """
        return self._core.run(self._comparing(ticket, name, state, step=step, timeout=timeout))

    def drain(self, timeout: float | None = None) -> None:
        """Return once no peer is fetching from this node, and the followers that were waiting have its last version.

        Raises `StalledError` after `timeout` seconds.
        """
        self._core.run(lambda: self._engine.drain(timeout))


def open_preparing(options: NodeOptions, name: str, phase: str, until: contextlib.ExitStack) -> Node:
    """A node that is in `Catalog.preparing` from its first answer, which may come seconds before it has opened."""
    node = Node.__new__(Node)
    node._adopt(Core(Settings(**options), lambda catalog: until.enter_context(catalog.preparing(name, phase))))
    return node
