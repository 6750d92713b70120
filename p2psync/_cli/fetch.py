"""`p2psync fetch`."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from p2psync import Node, _torch
from p2psync._checkpoints import names
from p2psync._cli import handover
from p2psync._cli.console import Interrupted, allow_open_files, checking_options, tell
from p2psync._display import show_progress
from p2psync._errors import RESUMABLE
from p2psync._mirror.base import Bases
from p2psync._mirror.choice import Wish
from p2psync._mirror.output import Output
from p2psync._mirror.receiving import Receiver
from p2psync._mirror.updating import Updater, Written
from p2psync._node import api
from p2psync._options import DEFAULT_NAME, NodeOptions, checked_name
from p2psync._text import printable


@dataclass(frozen=True, kw_only=True)
class Flags:
    name: str = DEFAULT_NAME
    cache_dir: Path | None = None
    base: Sequence[str] = ()
    include: Sequence[str] = ()
    trust: bool = False
    follow: bool = False
    seed: bool = False
    as_json: bool = False


def run(tickets: list[str], output: Output, options: NodeOptions, flags: Flags) -> None:
    """With no tickets, wait for a donor to connect."""
    allow_open_files()
    (bases := Bases(flags.base, tell)).check()
    with checking_options():
        checked_name(flags.name)
        node = Node(**options)
    with node:
        if not (peers := tickets):
            handover.print_ticket(node, as_json=flags.as_json)
            tell(f"Waiting at {', '.join(node.addresses)}. On the other machine, run: p2psync serve PATH --to TICKET")
            peers = [handover.wait_for_offer(node)]
        wish = Wish(output.path, flags.trust, flags.include, functools.partial(_select, flags.include))
        request = api.Request(peers=peers, name=flags.name, keep_base=flags.follow, seed=flags.seed)
        receiver = Receiver(node, request, cache_dir=flags.cache_dir, bases=bases, tell=tell)
        updater = Updater(node, receiver, output, wish)
        with handover.receipts(node, None if tickets else peers[0], follow=flags.follow) as confirm:

            def report(written: Written) -> None:
                confirm(written.version)
                _report(written, flags)

            if flags.follow:
                return _follow(receiver, updater, output, report)
            report(_shown(receiver, updater.once))
        if flags.seed:
            with contextlib.suppress(Interrupted):
                tell("Seeding to the donor's other receivers until stopped.")
                handover.wait_until_finished(node, [])


def _select(include: Sequence[str], skeleton: object) -> object:
    _torch.require("converting a state")
    from p2psync._delivery.destinations import select

    return select(
        skeleton, include, option="--include ", hint="To pick files of a folder, give a folder as the output."
    )


def _follow(receiver: Receiver, updater: Updater, output: Output, report: Callable[[Written], None]) -> None:
    """Once there is an output, being stopped is no failure."""
    origin = None
    versions = updater.follow()
    try:
        while True:
            written = _shown(receiver, versions.__next__)
            origin = written.origin
            report(written)
    except BaseException as error:
        if origin is None:
            raise
        holds = f"{printable(output.path)} holds {origin}, whole."
        more = [output.where_kept] if output.kept else []
        more += [f"Newer at the peer, and not offered: {sentence}" for sentence in updater.newer]
        if not isinstance(error, Interrupted):
            error.add_note(" ".join([holds, "The same command goes on from there.", *more]))
            raise
        if more:
            tell(" ".join([holds, *more]))


def _shown(receiver: Receiver, work: Callable[[], Written]) -> Written:
    try:
        with show_progress() as receiver.show:
            return work()
    except BaseException as error:
        if receiver.progress.done_bytes and not getattr(error, "resumable", False):
            error.add_note(RESUMABLE)
        raise


def _report(written: Written, flags: Flags) -> None:
    if written.untrusted:
        tell(f"Left out as pickles, code or links, which only --trust writes: {names.listed(written.untrusted)}")
    if unshared := set(written.skipped) - written.untrusted:
        tell(f"Also at the peer, and not written: {names.listed(unshared)}")
    if written.omitted:
        tell(f"warning: this is only part of the checkpoint. --include leaves out: {names.listed(written.omitted)}")
    tell(written.sentence())
    if flags.as_json:
        print(json.dumps(written.summary()), flush=True)
