"""The three ways to run `p2psync bench`: on one machine, as the sender, and as the receiver."""

from __future__ import annotations

import contextlib
import json
import statistics
from pathlib import Path

from p2psync._cli.bench.peers import Donor, Joiner
from p2psync._cli.bench.process import Remote
from p2psync._cli.console import checking_options, tell
from p2psync._cli.handover import hand_out_ticket
from p2psync._display import show_progress
from p2psync._text import format_bytes

DEFAULT_SIZE = 10**9
RUNS = 3  # the fewest whose median ignores one disturbed run
# A transfer this long is its own average, and what a warm-up saves is lost in it.
LONG_RUN_S = 10


def run_locally(source: Path | int, *, as_json: bool) -> None:
    tell("Starting a sender in a second process.")
    with Remote(Donor, source, "127.0.0.1:0") as donor:
        receive(donor.call("ticket"), as_json=as_json)


def send(source: Path | int, *, listen: str, announce: list[str] | None, as_json: bool) -> None:
    with checking_options():
        donor = Donor(source, listen, announce)
    with contextlib.closing(donor):
        hand_out_ticket(donor.node, ["On the other machine, run: p2psync bench TICKET"], as_json=as_json)


def receive(ticket: str, *, as_json: bool) -> None:
    joiner = Joiner(ticket)
    with show_progress() as show:
        first = joiner.fetch(show)
    size = first.report.total_bytes
    runs = [(first.rate, joiner.plain_rate(size))]
    if first.seconds < LONG_RUN_S:
        runs = [(joiner.fetch().rate, joiner.plain_rate(size)) for _ in range(RUNS)]

    ours = statistics.median(rate for rate, _ in runs)
    plain_rates = [rate for _, rate in runs if rate]
    plain = statistics.median(plain_rates) if plain_rates else None
    if as_json:
        print(json.dumps({"total_bytes": size, "runs": len(runs), "p2psync_rate": ours, "plain_tcp_rate": plain}))
    else:
        print(_table(size, len(runs), ours, plain))


def _table(size: int, runs: int, ours: float, plain: float | None) -> str:
    def row(label: str, rate: float) -> str:
        ratio = f"{rate / plain:.2f}x" if plain else "-"
        return f"{label:<32}{rate / 1e6:>9,.1f}{rate * 8 / 1e6:>10,.0f}{ratio:>14}"

    title = f"{format_bytes(size)}, " + (f"median of {runs}" if runs > 1 else "one run")
    unreached = f"{'plain TCP':<32}not measured: the sender's second port cannot be reached"
    return "\n".join(
        [
            f"{title:<32}{'MB/s':>9}{'Mbit/s':>10}{'of plain TCP':>14}",
            row("p2psync, encrypted and verified", ours),
            row("plain TCP into warm memory", plain) if plain else unreached,
        ]
    )
