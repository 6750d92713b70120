"""`p2psync serve`."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from p2psync import Node
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.layout import LAYOUT, SAVES
from p2psync._checkpoints.names import MAX_LISTED, accounted, listed, matches
from p2psync._checkpoints.source.lookout import SETTLE_S
from p2psync._checkpoints.source.naming import role
from p2psync._checkpoints.source.read import EASY_SHARE, Checkpoint, read_checkpoint
from p2psync._checkpoints.source.watch import Watcher
from p2psync._cli import handover
from p2psync._cli.console import allow_open_files, checking_options, tell
from p2psync._cli.offering import Offering
from p2psync._node.blocking import open_preparing
from p2psync._options import NodeOptions
from p2psync._text import format_bytes, printable

# A folder with very many files is looked at less often, so that the looking takes only this share of the time.
_BUSY_SHARE, _MAX_PAUSE_S = 0.2, 10.0


def run(
    path: Path,
    options: NodeOptions,
    *,
    receivers: list[str],
    exclude: list[str],
    from_disk: bool,
    watch: bool,
    as_json: bool,
    secrets: Sequence[str] = (),
) -> None:
    allow_open_files()
    describe = functools.partial(_describe, exclude=exclude)
    share = 0 if from_disk else EASY_SHARE
    if watch and not path.exists():
        raise CheckpointError(f"{printable(path)} is not a file or a folder. Check the path, or make the folder first.")
    checkpoint = None if watch else read_checkpoint(path, exclude=exclude, secrets=secrets, share=share)
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as preparation:  # a peer that found no layout would take us for a program
            with checking_options():
                node = stack.enter_context(open_preparing(options, LAYOUT, "preparing its checkpoint", preparation))
            offering = Offering(node, path)
            if checkpoint is None:  # the next one is read while the last is still held
                notes, tend = [], _Watch(offering, Watcher(path, exclude, share / 2, secrets), path, describe).start()
            else:
                offering.publish(checkpoint)
                notes, tend = describe(checkpoint), lambda: _stop_if_overwritten(node, offering)
        del checkpoint
        deliveries = [handover.offer_to(node, receiver, patient=watch) for receiver in dict.fromkeys(receivers)]
        notes.append(
            f"Connected. Serving {printable(path)} until the other side has written it."
            if receivers
            else f"Serving {printable(path)} at {', '.join(node.addresses)}. The ticket is a secret. "
            f"On the other machine, run: p2psync fetch TICKET -o PATH{' --follow' * watch}"
        )
        handover.hand_out_ticket(node, notes, as_json=as_json, until=deliveries, tend=tend)


def _describe(checkpoint: Checkpoint, exclude: Sequence[str]) -> list[str]:
    files = checkpoint.layout.files
    where = "from disk" if checkpoint.is_on_disk else "from a copy in memory"
    size = format_bytes(sum(entry.size for entry in files.values()))
    notes = [f"Sharing {size} {where}: {accounted(files)}"]
    if withheld := checkpoint.withheld:
        shown = ", ".join(f"{printable(path)} ({secret})" for path, secret in withheld.items())
        notes.append(f"Withheld as secret: {shown}. To share one, give --share-secret FILE.")
    if untrusted := [path for path, entry in files.items() if entry.kind.needs_trust]:
        needed = any(files[path].needed for path in untrusted)
        verdict = "The other side must fetch with --trust" if needed else "Only fetch --trust writes them"
        notes.append(f"Pickles or code: {accounted(untrusted)}. {verdict}.")
    if left_out := set(checkpoint.layout.skipped) - withheld.keys():
        notes.append(f"Left out, as hidden, excluded or unusable: {listed(left_out)}")
    return notes + [
        f"warning: --exclude '{printable(pattern)}' leaves out no file of this checkpoint."
        for pattern in exclude
        if not any(matches(path, [pattern]) for path in checkpoint.layout.skipped)
    ]


def _stop_if_overwritten(node: Node, offering: Offering) -> None:
    if changed := offering.overwritten():
        problem = f"{listed(changed)} was overwritten while it was served from disk"
        offering.announce_absence(f"{problem}. Have it served again")
        handover.linger(node)
        raise CheckpointError(f"{problem}. Serve it again once it is whole, or use --watch.")


class _Watch:
    def __init__(
        self, offering: Offering, watcher: Watcher, path: Path, describe: Callable[[Checkpoint], list[str]]
    ) -> None:
        self._offering, self._watcher, self._path, self._describe = offering, watcher, path, describe
        self._told: list[str] = []
        self._shared: set[str] = set()
        self._due = 0.0

    def start(self) -> Callable[[], object]:
        """Returns what to call from time to time."""
        if not self._look():
            time.sleep(SETTLE_S)
            if not self._look():
                self._wait("has no complete checkpoint yet")
        return self._tend

    def _wait(self, why: str) -> None:
        self._offering.announce_absence(f"its folder {why}. Try again later, or wait with --follow")
        self._offering.name_newer(self._told)
        tell(f"{printable(self._path)} {why}. Waiting for the next.")

    def _tend(self) -> None:
        if changed := self._offering.overwritten():
            self._wait(f"is having {listed(changed)} overwritten")
            self._watcher.withdraw()
        self._offering.sweep()
        if (began := time.monotonic()) >= self._due and not self._look():
            self._due = began + min((time.monotonic() - began) / _BUSY_SHARE, _MAX_PAUSE_S)

    def _look(self) -> bool:
        if (checkpoint := self._watcher.poll(time.time, self._publish)) is not None:
            origin = checkpoint.layout.origin
            assert origin is not None
            tell(f"Offering {printable(origin.name or self._path)} as {origin}.")
            shared = {*map(role, checkpoint.layout.files), *checkpoint.withheld}
            for note in self._describe(checkpoint) if shared != self._shared else ():
                tell(note)
            self._shared = shared
        newer = self._watcher.newer[:MAX_LISTED]
        for sentence in newer:
            if sentence not in self._told:
                tell(f"Newer, and not offered: {sentence}")
        self._told = newer
        self._offering.name_newer(newer)
        return checkpoint is not None

    def _publish(self, checkpoint: Checkpoint) -> None:
        origin = checkpoint.layout.origin
        self._offering.publish(checkpoint, origin.reached if origin and origin.unit != SAVES else None)
