"""`p2psync fetch`."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from p2psync import Node
from p2psync._checkpoints import names
from p2psync._checkpoints.sink.choice import Wish
from p2psync._checkpoints.sink.keeping import furthest
from p2psync._checkpoints.sink.output import Output
from p2psync._cli import handover
from p2psync._cli.console import Interrupted, allow_open_files, checking_options, tell
from p2psync._cli.receiving import Receiver, Written
from p2psync._delivery.destinations import select
from p2psync._display import show_progress
from p2psync._errors import RESUMABLE
from p2psync._node import api
from p2psync._options import DEFAULT_NAME, NodeOptions, checked_name
from p2psync._text import format_bytes, printable


@dataclass(frozen=True, kw_only=True)
class Flags:
    name: str = DEFAULT_NAME
    cache_dir: Path | None = None
    include: Sequence[str] = ()
    trust: bool = False
    follow: bool = False
    seed: bool = False
    as_json: bool = False


def run(tickets: list[str], output: Output, options: NodeOptions, flags: Flags) -> None:
    """With no tickets, wait for a donor to connect."""
    allow_open_files()
    with checking_options():
        checked_name(flags.name)
        node = Node(**options)
    with node:
        if not (peers := tickets):
            handover.print_ticket(node, as_json=flags.as_json)
            tell(f"Waiting at {', '.join(node.addresses)}. On the other machine, run: p2psync serve PATH --to TICKET")
            peers = [handover.wait_for_offer(node)]
        hint = "To pick files of a folder, give a folder as the output."
        pick = functools.partial(select, include=flags.include, option="--include ", hint=hint)
        wish = Wish(output.path, flags.trust, flags.include, pick)
        request = api.Request(peers=peers, name=flags.name, keep_base=flags.follow, seed=flags.seed)
        receiver = Receiver(node, request, output, wish, flags.cache_dir)
        with handover.receipts(node, None if tickets else peers[0], follow=flags.follow) as confirm:

            def report(written: Written) -> None:
                confirm(written.parts)
                _report(output.path, written, flags)

            if flags.follow:
                return _follow(receiver, output, report)
            report(_shown(receiver, receiver.once))
        if flags.seed:
            with contextlib.suppress(Interrupted):
                tell("Seeding to the donor's other receivers until stopped.")
                handover.wait_until_finished(node, [])


def _follow(receiver: Receiver, output: Output, report: Callable[[Written], None]) -> None:
    """Once there is an output, being stopped is no failure."""
    origin, told = None, ""
    versions = receiver.follow()
    try:
        while True:
            written = _shown(receiver, versions.__next__)
            origin = written.origin
            if output.kept and told != (told := _where_kept(output)):
                tell(told)
            report(written)
    except BaseException as error:
        if origin is None:
            raise
        holds = f"{printable(output.path)} holds {origin}, whole."
        more = [_where_kept(output)] if output.kept else []
        more += [f"Newer at the peer, and not offered: {sentence}" for sentence in receiver.newer]
        if not isinstance(error, Interrupted):
            error.add_note(" ".join([holds, "The same command goes on from there.", *more]))
            raise
        if more:
            tell(" ".join([holds, *more]))


def _where_kept(output: Output) -> str:
    kept = output.kept
    places = (printable(output.shelf.path_of(copy), 1000) + " (furthest)" * (copy in furthest(kept)) for copy in kept)
    return f"Kept, since what replaced them may not be a later save of the same run: {', '.join(places)}."


def _shown(receiver: Receiver, work: Callable[[], Written]) -> Written:
    try:
        with show_progress() as receiver.show:
            return work()
    except BaseException as error:
        if receiver.progress.done_bytes and not getattr(error, "resumable", False):
            error.add_note(RESUMABLE)
        raise


def _report(path: Path, written: Written, flags: Flags) -> None:
    parts, size, skipped, seconds, untrusted, omitted, origin = written
    total = sum(part.report.total_bytes for part in parts)
    wire = sum(part.report.wire_bytes for part in parts)
    reused = sum(part.report.reused_bytes for part in parts)
    if untrusted:
        tell(f"Left out as pickles or code, which only --trust writes: {names.listed(untrusted)}")
    if unshared := set(skipped) - untrusted:
        tell(f"Also at the peer, and not written: {names.listed(unshared)}")
    if omitted:
        tell(f"warning: this is only part of the checkpoint. --include leaves out: {names.listed(omitted)}")
    saved = f", of which {format_bytes(reused)} did not need to travel" if reused > total / 100 else ""
    route = max((source for part in parts for source in part.report.sources), key=lambda s: s.wire_bytes).path
    what = f"{origin} to " if flags.follow else ""
    tell(f"Wrote {what}{printable(path)}: {format_bytes(size)} in {seconds:.1f} s{saved}. The path was {route}.")
    if flags.as_json:
        identity = {"output": str(path), "step": written.step, "version": parts[-1].version}
        cost = {"total_bytes": total, "wire_bytes": wire, "reused_bytes": reused, "seconds": seconds}
        print(json.dumps({**identity, **cost, "path": route, "skipped": skipped}), flush=True)
