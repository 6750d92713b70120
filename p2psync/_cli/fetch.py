"""`p2psync fetch`."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path

from p2psync import Fetched, Node, Progress
from p2psync._cli import exchange
from p2psync._cli.console import checking_options, tell
from p2psync._cli.serve import print_ticket
from p2psync._display import show_progress
from p2psync._options import DEFAULT_NAME, NodeOptions, checked_name
from p2psync._state.checkpoints import names
from p2psync._state.checkpoints.layout import Checkpoint
from p2psync._state.checkpoints.output import Output
from p2psync._state.checkpoints.write import check_lossless, write_checkpoint
from p2psync._text import format_bytes, printable


def run(tickets: list[str], output: Output, options: NodeOptions, *, name: str, cache_dir: Path, as_json: bool) -> None:
    """With no tickets, wait for a donor to connect."""
    with checking_options():
        checked_name(name)
        node = Node(**options)
    with node:
        if not tickets:
            print_ticket(node, as_json=as_json)
            tell(f"Waiting at {', '.join(node.addresses)}. On the other machine, run: p2psync serve PATH --to TICKET")
            tickets = [exchange.wait_for_offer(node)]
        _save(_Download(node, tickets, cache_dir), name, output, as_json=as_json)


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
            return Checkpoint(None, self._fetch(name, show).state, {})

        layout, version = exchange.fetch_layout(self._node, self._tickets)
        while True:
            check_lossless(layout, output.format)
            output.check(layout.paths if layout else None)
            self.parts.clear()
            checkpoint = exchange.fetch_contents(layout, lambda name: self._fetch(name, show))
            if layout is None:
                return checkpoint
            # A donor that restarted meanwhile may serve other files, and parts of two would not fit.
            pinned = version
            layout, version = exchange.fetch_layout(self._node, self._tickets)
            if version == pinned:
                return checkpoint

    def _fetch(self, name: str, show: Callable[[Progress], None]) -> Fetched:
        before = sum(part.report.total_bytes for part in self.parts)

        def update(now: Progress) -> None:
            done, total = before + now.done_bytes, before + now.total_bytes
            self.progress = dataclasses.replace(now, done_bytes=done, total_bytes=total if now.total_bytes else 0)
            show(self.progress)

        # In one cache, the weights could evict the optimizer state that came before them.
        cache_dir = self._cache_dir / name if name == exchange.OTHERS else self._cache_dir
        self._node._engine.use_cache(cache_dir.expanduser().absolute())
        self.parts.append(self._node.fetch(self._tickets, name=name, progress=update))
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
