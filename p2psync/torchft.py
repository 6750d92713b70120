"""A checkpoint transport for torchft: `Manager(checkpoint_transport=Transport())`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, Unpack

try:
    from torchft.checkpointing.transport import CheckpointTransport
except ImportError as error:
    # torchft does not ask for the exporter that it imports, and fails with later releases of OpenTelemetry.
    raise type(error)(
        f"p2psync.torchft cannot import torchft ({error}). Run: pip install 'torchft>=0.2,<0.3' "
        "'opentelemetry-sdk<1.40' 'opentelemetry-exporter-otlp-proto-http<1.40'",
        name=error.name,
    ) from error

from p2psync._node import api
from p2psync._node.blocking import Node
from p2psync._options import NodeOptions
from p2psync._report import Report
from p2psync._training import replica
from p2psync._wire.ticket import format_ticket

__all__ = ["Transport"]

T = TypeVar("T")

_NAME = "p2psync.torchft"


class Transport(CheckpointTransport[T]):
    """Recovers replicas encrypted, verified and resumably, without pickle.

    Args:
        state_dict: Returns the tensors to receive into, as for torchft's `PGTransport`. Default: new CPU tensors.
        **options: The options of `p2psync.Node`. With a `key` or `P2PSYNC_KEY`, the same on every replica, the
            metadata holds no secret. Without one it holds a grant, which opens the checkpoints and nothing else.

    Attributes:
        last_report: What the latest `recv_checkpoint` cost.
    """

    last_report: Report | None = None

    def __init__(self, *, state_dict: Callable[[], object] | None = None, **options: Unpack[NodeOptions]) -> None:
        if not (state_dict is None or callable(state_dict)):
            raise TypeError("state_dict must be a function that returns the state, as Manager's is")
        options.setdefault("keep_versions", 1)
        options.setdefault("reseed", False)  # it would serve chunks after disallow_checkpoint
        self._state_dict = state_dict
        self._node = Node(**options)
        self._core = api.of(self._node)
        self._grant = self._core.grant(_NAME) if self._core.settings.key is None else None

    def metadata(self) -> str:
        """This replica's addresses and public key. It passes through torchft's coordinator in the clear."""
        return format_ticket(self._core.ticket(self._grant))

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta) -> None:
        """Copy the state, and serve it until `disallow_checkpoint`. It waits for no peer."""
        self._node.publish(replica.wrap(state_dict), step=step, name=_NAME)

    def disallow_checkpoint(self) -> None:
        """Stop serving, and free the copy. A receiver that is cut off keeps what it has for its next attempt."""
        self._core.unpublish(_NAME)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T:
        """Fetch exactly this step, waiting for it if need be. On any error the tensors of `state_dict` are untouched.

        After `timeout` it raises `p2psync.StalledError`, and the next call resumes.
        """
        request = api.Request(
            peers=[metadata],
            destination=replica.Recovery(self._state_dict() if self._state_dict else None),
            name=_NAME,
            step=step,
            wait=True,  # both sides act on the same quorum, so the receiver often asks before the sender has published
            timeout=max(0.0, timeout.total_seconds()),
        )
        fetched = self._core.fetch(request)
        self.last_report = fetched.report
        state: T = fetched.state
        return state

    def shutdown(self, wait: bool = True) -> None:
        """End running transfers and close the port. That takes milliseconds, so it always waits."""
        self._node.close()
