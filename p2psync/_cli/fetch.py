"""`p2psync fetch`."""

from __future__ import annotations

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path

from p2psync import Fetched, Node, NoStateError, Progress
from p2psync._checkpoints import names
from p2psync._checkpoints.layout import Checkpoint
from p2psync._checkpoints.output import Output
from p2psync._checkpoints.write import check_lossless, write_checkpoint
from p2psync._cli import exchange, handover
from p2psync._cli.console import checking_options, tell
from p2psync._cli.serve import print_ticket
from p2psync._display import show_progress
from p2psync._options import DEFAULT_NAME, NodeOptions, checked_name
from p2psync._text import format_bytes, printable


def run(tickets: list[str], output: Output, options: NodeOptions, *, name: str, cache_dir: Path, as_json: bool) -> None:
    """With no tickets, wait for a donor to connect."""
    with checking_options():
        checked_name(name)
        node = Node(**options)
    with node:
        if tickets:
            return _save(_Download(node, tickets, cache_dir), name, output, as_json=as_json)
        print_ticket(node, as_json=as_json)
        tell(f"Waiting at {', '.join(node.addresses)}. On the other machine, run: p2psync serve PATH --to TICKET")
        donor = handover.wait_for_offer(node)
        _save(_Download(node, [donor], cache_dir), name, output, as_json=as_json)
        handover.say_finished(node, donor)


def _save(download: _Download, name: str, output: Output, *, as_json: bool) -> None:
    began = time.monotonic()
    try:
        with show_progress() as show:
            checkpoint = download.checkpoint(name, output, show)
            show(dataclasses.replace(download.progress, phase="writing", rate=0, eta=None, peers=()))
            refused = write_checkpoint(checkpoint, output.staged)
            output.commit()
    except BaseException as error:
        if download.progress.done_bytes and "resume" not in str(error):
            error.add_note("What has arrived is kept: fetch again to resume.")
        raise
    skipped = sorted({*refused, *(checkpoint.layout.skipped if checkpoint.layout else [])})
    _report(output.path, download.parts, skipped, time.monotonic() - began, as_json=as_json)


class _Download:
    """The several states of one checkpoint, shown as one transfer."""

    def __init__(self, node: Node, tickets: list[str], cache_dir: Path) -> None:
        self._node = node
        self._tickets = tickets
        self._cache_dir = cache_dir
        self.parts: list[Fetched] = []
        self.progress = Progress(phase="connecting", done_bytes=0, total_bytes=0, rate=0, eta=None, peers=())

    def checkpoint(self, name: str, output: Output, show: Callable[[Progress], None]) -> Checkpoint:
        show(self.progress)
        if name != DEFAULT_NAME:
            check_lossless(None, output.format)
            return Checkpoint(None, self._fetch(show, name, None).state, {})

        def show_phase(now: Progress) -> None:
            if now.phase.startswith("waiting for peer"):
                show(dataclasses.replace(self.progress, phase=now.phase))

        contents = exchange.fetch_contents(self._node, self._tickets, show_phase)
        while True:
            check_lossless(contents.layout, output.format)
            output.check(contents.layout.paths if contents.layout else None)
            self.parts.clear()
            try:
                return exchange.fetch_checkpoint(contents, functools.partial(self._fetch, show))
            except NoStateError:  # the donor may have been restarted with other files
                tried, contents = contents, exchange.fetch_contents(self._node, self._tickets, show_phase)
                if contents == tried:
                    raise

    def _fetch(self, show: Callable[[Progress], None], name: str, version: bytes | None) -> Fetched:
        before = sum(part.report.total_bytes for part in self.parts)

        def update(now: Progress) -> None:
            done, total = before + now.done_bytes, before + now.total_bytes
            self.progress = dataclasses.replace(now, done_bytes=done, total_bytes=total if now.total_bytes else 0)
            show(self.progress)

        # In one cache, the weights could evict the optimizer state that came before them.
        cache_dir = self._cache_dir / name if name == exchange.OTHERS else self._cache_dir
        cache_dir = cache_dir.expanduser().absolute()
        self.parts.append(exchange.fetch_part(self._node, self._tickets, name, version, cache_dir, update))
        return self.parts[-1]


def _report(path: Path, parts: list[Fetched], skipped: list[str], seconds: float, *, as_json: bool) -> None:
    total = sum(part.report.total_bytes for part in parts)
    wire = sum(part.report.wire_bytes for part in parts)
    reused = sum(part.report.reused_bytes for part in parts)
    if skipped:
        tell(f"Left out, as neither weights nor plain data: {names.listed(skipped)}")
    saved = f", of which {format_bytes(reused)} did not need to travel" if reused else ""
    route = max((source for part in parts for source in part.report.sources), key=lambda s: s.wire_bytes).path
    tell(f"Wrote {printable(path)}: {format_bytes(total)} in {seconds:.1f} s{saved}. The path was {route}.")
    if as_json:
        identity = {"output": str(path), "step": parts[-1].step, "version": parts[-1].version}
        cost = {"total_bytes": total, "wire_bytes": wire, "reused_bytes": reused, "seconds": seconds}
        print(json.dumps({**identity, **cost, "path": route, "skipped": skipped}))
