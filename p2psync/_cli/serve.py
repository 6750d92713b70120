"""`p2psync serve`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from p2psync import Node
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.names import accounted, listed, matches
from p2psync._cli import handover
from p2psync._cli.console import allow_open_files, checking_options, tell
from p2psync._mirror.backup import Backup
from p2psync._mirror.base import Bases
from p2psync._mirror.files import Files
from p2psync._mirror.layout import LAYOUT, NAME
from p2psync._mirror.offering import Offering
from p2psync._mirror.source import Rules, read_source
from p2psync._node.blocking import open_preparing
from p2psync._options import NodeOptions
from p2psync._store.files.held import Changed
from p2psync._text import format_bytes, printable


def run(
    path: Path,
    options: NodeOptions,
    rules: Rules,
    *,
    base: Sequence[str],
    receivers: list[str],
    watch: bool,
    as_json: bool,
) -> None:
    allow_open_files()
    (bases := Bases(base, tell)).check()
    describe = functools.partial(_describe, exclude=rules.exclude)
    if watch and not path.exists():
        raise CheckpointError(f"{printable(path)} is not a file or a folder. Check the path, or make the folder first.")
    files = None if watch else read_source(path, rules)
    tend: Callable[[], object]
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as preparation:  # a peer that found no layout would take us for a program
            with checking_options():
                opened = open_preparing(options, f"{NAME}.{LAYOUT}", "preparing its checkpoint", preparation)
                node = stack.enter_context(opened)
            offering = Offering(node, path, bases=bases)
            if files is None:
                (backup := Backup(offering, path, rules, tell, describe)).start()
                notes, tend = [], backup.tend
            else:
                _publish(offering, files)
                notes, tend = describe(files), lambda: _stop_if_overwritten(node, offering)
        del files
        deliveries = [handover.offer_to(node, receiver, patient=watch) for receiver in dict.fromkeys(receivers)]
        notes.append(
            f"Connected. Serving {printable(path)} until the other side has written it."
            if receivers
            else f"Serving {printable(path)} at {', '.join(node.addresses)}. The ticket is a secret. "
            f"On the other machine, run: p2psync fetch TICKET -o PATH{' --follow' * watch}"
        )
        handover.hand_out_ticket(node, notes, as_json=as_json, until=deliveries, tend=tend)


def _publish(offering: Offering, files: Files) -> None:
    try:
        offering.publish(files)
    except Changed as error:
        raise CheckpointError(
            f"{printable(error.path)} was written to while it was read. Wait until it is whole, or use --exclude."
        ) from None


def _describe(files: Files, exclude: Sequence[str]) -> list[str]:
    assert files.checkpoint is not None
    contents, withheld = files.checkpoint.contents, files.checkpoint.withheld
    where = "from disk" if files.is_on_disk else "from a copy in memory"
    size = format_bytes(sum(file.size for file in files.held.values()))
    notes = [f"Sharing {size} {where}: {accounted(files.held) or 'no files'}"]
    if withheld:
        shown = ", ".join(f"{printable(path)} ({secret})" for path, secret in withheld.items())
        notes.append(f"Withheld as secret: {shown}. To share one, give --share-secret FILE.")
    if untrusted := [path for path, kind in contents.kinds.items() if kind.needs_trust]:
        needed = contents.needed.intersection(untrusted)
        verdict = "The other side must fetch with --trust" if needed else "Only fetch --trust writes them"
        notes.append(f"Pickles or code: {accounted(untrusted)}. {verdict}.")
    if left_out := set(files.skipped) - withheld.keys():
        notes.append(f"Left out, as hidden, excluded or unusable: {listed(left_out)}")
    return notes + [
        f"warning: --exclude '{printable(pattern)}' leaves out no file of this checkpoint."
        for pattern in exclude
        if not any(matches(path, [pattern]) for path in files.skipped)
    ]


def _stop_if_overwritten(node: Node, offering: Offering) -> None:
    if changed := offering.overwritten():
        problem = f"{listed(changed)} was overwritten while it was served from disk"
        offering.announce_absence(f"{problem}. Have it served again")
        handover.linger(node)
        raise CheckpointError(f"{problem}. Serve it again once it is whole, or use --watch.")
