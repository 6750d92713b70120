"""How much a relay takes on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    peers: int = 2000
    """Registered nodes."""
    connections: int = 750
    """Requests other than registration, forwarded connections above all. One node's callers get half."""
    upload_limit: int | None = None
    """Bytes a second, for all together."""

    @property
    def descriptors(self) -> int:
        """A forwarded connection has two sockets. Strangers and the process itself need the rest.

        The defaults fit the 4,096 that Linux allows a process unless it is configured otherwise.
        """
        return self.peers + 2 * self.connections + 512
