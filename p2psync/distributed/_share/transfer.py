"""Moving the files of some versions from one machine's vault towards another's, by the mirror."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
from collections.abc import Sequence
from pathlib import Path

import trio

from p2psync import Node
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.source import naming
from p2psync._errors import Blame, Gone, NoStateError, SyncError
from p2psync._group import Group
from p2psync._mirror import listing
from p2psync._mirror.files import Files
from p2psync._mirror.layout import FILES, LAYOUT
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._mirror.receiving import Receiver
from p2psync._net.dial.dialer import Dialer
from p2psync._node import api
from p2psync._threads import Stop, stoppable
from p2psync.distributed._share.index import FILE, Version, View
from p2psync.distributed._share.messages import Offered, Refused
from p2psync.distributed._share.replica import SMALL_BYTES
from p2psync.distributed._share.vault import Vault

# Each takes a descriptor.
_BASES = 64


@dataclasses.dataclass
class _Customer:
    """A machine that fetches from this one."""

    key: bytes
    offerings: dict[str, Offering]
    sent: dict[str, int] = dataclasses.field(default_factory=dict)
    turn: trio.Lock = dataclasses.field(default_factory=trio.Lock)


class Transfers:
    """Use it in the trio thread."""

    def __init__(self, node: Node, folder: int, vault: Vault) -> None:
        self._node, self._core, self._folder, self._vault = node, api.of(node), folder, vault
        self._customers: dict[bytes, _Customer] = {}
        self._dialers: dict[bytes, tuple[bytes, Dialer]] = {}  # by member, with its key
        self.stall_timeout = self._core.settings.stall_timeout
        self.sent = self.received = 0
        """The bytes of the fetches that have ended."""

    # Giving

    async def offer(self, member: bytes, versions: Sequence[Version]) -> Offered | Refused:
        # An offering's last set is the base of its deltas, so logs must not take the place of a checkpoint.
        small, large = (f"share/{self._folder}/{member.hex()}/{kind}" for kind in ("small", "large"))
        name = large if any(version.size > SMALL_BYTES for version in versions) else small
        if (customer := self._customers.get(member)) is None:
            key = self._core.network.keyring.grant(
                [f"{it}.{part}" for it in (small, large) for part in (LAYOUT, FILES)]
            )
            offerings = {it: Offering(self._node, name=it) for it in (small, large)}
            customer = self._customers[member] = _Customer(key, offerings)

        def publish(stop: Stop) -> None:
            paths = {it.path: twin[1] for it in versions if it.kind == FILE and (twin := self._vault.twin(it))}
            if len(paths) < len(versions):
                raise Gone
            customer.offerings[name].publish(Files.of(paths), None, stop=stop)
            customer.offerings[name].sweep()

        async with customer.turn:
            with contextlib.suppress(Gone, OSError, CheckpointError):
                await stoppable(publish)
                return Offered(name, customer.key)
        return Refused("its files have changed meanwhile.")

    def note_served(self, member: bytes) -> None:
        if customer := self._customers.get(member):
            for name in customer.offerings:
                sent = sum(it.wire_bytes for it in self._core.server.receivers(f"{name}.{FILES}"))
                known = customer.sent.get(name, 0)
                self.sent += sent - known if sent >= known else sent  # the server forgets a peer that is silent
                customer.sent[name] = sent

    def forget(self, member: bytes) -> None:
        if customer := self._customers.pop(member, None):
            self._core.revoke(customer.key)
            for offering in customer.offerings.values():
                offering.withdraw()
        if member in self._dialers:
            self._dialers.pop(member)[1].close()

    # Taking

    async def fetch(
        self, group: Group, member: bytes, offered: Offered, versions: Sequence[Version], view: View
    ) -> dict[Version, Path]:
        """Each has a path of its own. The caller is to move their files away. `view` has older ones, to save bytes."""
        if self._dialers.get(member, [b""])[0] != offered.key:
            self._dialers[member] = offered.key, group.dialer(member, offered.key)
        root = self._vault.folder / f"from-{member.hex()}"
        fetch = functools.partial(self._fetch, self._dialers[member][1], offered.name, root, versions, view)
        try:
            return await stoppable(fetch)
        except SyncError:
            if member in self._dialers:  # the way to it may be another by now
                self._dialers.pop(member)[1].close()
            raise

    def _fetch(
        self, dialer: Dialer, name: str, root: Path, versions: Sequence[Version], view: View, stop: Stop
    ) -> dict[Version, Path]:
        """What has arrived of a fetch that broke off is kept under `root`, and the next one resumes."""
        receiver = Receiver(self._node, api.Request(peers=[dialer], progress=lambda _: stop.check()), name=name)
        try:
            layout = receiver.ask()
            sizes = {path: entry.size for path, entry in layout.listing.items() if entry.kind is listing.FILE}
            if sizes != {version.path: version.size for version in versions}:
                raise NoStateError("the peer offers other files than were asked for.")
            root.mkdir(exist_ok=True)
            with Output(root, merge=True, is_folder=True).claimed() as output:
                staged = receiver.stage(layout, output, earlier=self._earlier(versions, view))
                self.received += sum(report.wire_bytes for report in staged.reports)
                files = {version: root / f"{number}" for number, version in enumerate(versions)}
                for version, file in files.items():
                    (output.staging / version.path).rename(file)
            return files
        except (Gone, FileNotFoundError):
            raise NoStateError("an earlier file that it was to be compared with has gone.") from None
        except (OSError, CheckpointError) as error:
            raise SyncError(str(error), blame=Blame.LOCAL) from None

    def _earlier(self, versions: Sequence[Version], view: View) -> dict[str, Path]:
        """For each, the newest file with the same name but for the step."""

        def kind(path: str) -> tuple[str, str]:
            folder, _, name = path.rpartition("/")
            return naming.role(folder), naming.role(name) if naming.stated_count(name) or naming.bare_count(
                name
            ) else name

        large = sorted((it for it in view.values() if it.size > SMALL_BYTES), key=lambda it: it.order)
        newest = {kind(version.path): version for version in large}
        wanted = heapq.nlargest(_BASES, versions, key=lambda it: it.size)
        bases = {it.path: view.get(it.path) or newest.get(kind(it.path)) for it in wanted}
        return {path: file for path, base in bases.items() if base and (file := self._vault.get(base))}
