"""All that a caller can ask of one fetch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from p2psync._delivery.host_state import HostState
from p2psync._delivery.plan import Destination
from p2psync._format.manifest import Manifest
from p2psync._net.dial.dialer import Dialer
from p2psync._options import DEFAULT_NAME, checked_flag, checked_name, checked_step, checked_timeout
from p2psync._report import Phase, Progress
from p2psync._store.snapshot import BaseAt
from p2psync._store.store import Cache
from p2psync._threads import Stop

CatchUp = bool | Literal["parameters"]
FindBase = Callable[[Manifest, bytes, Stop], BaseAt | None]
"""Given a state and its donor's public key, finds a model that the state derives from. It may block."""
ProgressOption = bool | Callable[[Progress], object] | None


@dataclass(frozen=True, kw_only=True)
class Request:
    """Checked when it is made. Vary one with `dataclasses.replace`."""

    peers: Sequence[str | Dialer] = field(repr=False)
    """Tickets, addresses or dialers. The highest step wins, then this order."""
    destination: Destination = field(default_factory=HostState)
    name: str = DEFAULT_NAME
    step: int | None = None
    version: bytes | None = None
    """The only one that will do. A peer that offers another is passed over."""
    rank: tuple[int, int] | None = None
    """This process's and the number of ranks, if several load together. The peers are then the ranks of one run."""
    catch_up: CatchUp = False
    tolerance: int = 0
    """The steps of lag that are not worth a round of catching up."""
    keep_base: bool = False
    """Ask the peers to keep the version for a while, since a request for deltas against it may follow."""
    cache: Cache | None = None
    """Where to assemble the state, if not in the node's own cache."""
    base: FindBase | None = None
    wait: bool | None = None
    """Wait for a live peer that has yet to publish the state, or the step. With False, the error names this option."""
    seed: bool = False
    """Go on serving the version, to the receivers that its donor introduces."""
    timeout: float | None = None
    progress: ProgressOption = False
    watch: Callable[[Phase, Progress], object] | None = None
    """Like `progress`, for code that acts on the phase. What either raises ends the fetch."""

    def __post_init__(self) -> None:
        if not self.peers:
            raise ValueError("the list of tickets is empty. Give at least one")
        if not (isinstance(self.catch_up, bool) or self.catch_up == "parameters"):
            raise ValueError(f'catch_up must be False, True or "parameters", not {self.catch_up!r}')
        if self.catch_up and self.step is not None:
            raise ValueError("pass step= or catch_up=, not both: catching up moves on to later steps")
        if not (callable(self.progress) or self.progress in (True, False, None)):
            raise TypeError(f"progress must be a bool or a callable, not {self.progress!r}")
        checked_name(self.name)
        checked_flag("wait", False if self.wait is None else self.wait)
        checked_flag("seed", self.seed)
        object.__setattr__(self, "peers", (self.peers,) if isinstance(self.peers, str) else tuple(self.peers))
        object.__setattr__(self, "step", None if self.step is None else checked_step(self.step))
        object.__setattr__(self, "timeout", checked_timeout(self.timeout))
