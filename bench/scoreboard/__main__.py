"""`python -m bench.scoreboard [LINK...]`: measure, print a table, and write JSON and a chart."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from bench.lab import new_lab
from bench.results import MB, Unavailable
from bench.scoreboard import report
from bench.scoreboard.attempt import Attempt, Course
from bench.scoreboard.contenders import CONTENDERS, Contender, P2psync, P2psyncWarm
from bench.torchft_env import torchft_path
from bench.weights import State, sample_of_trained_state
from netlab import Link

FORMAT = 1
# Whoever is on course to finish in this multiple of the time that the link needs for the raw bytes, and a little to
# get going, is timed to the end. So no close call rests on a projection.
_TIME_ALLOWED, _START_S = 1.25, 2.0
_TRIAL_S = 3.0
# An attempt that ran for longer than this is not repeated.
_ONCE_S = 30.0
BBR_REFUSED = "lock cubic"


@dataclasses.dataclass(frozen=True)
class Scenario:
    title: str
    size: int
    link: Link | None = None
    congestion: str | None = None
    to_the_end: bool = False
    """Every contender is timed to the end, however slow it is."""
    cut: bool = False


def _shaped(mbit: int, loss: float, congestion: str, size_mb: int, **options: bool) -> Scenario:
    title = f"{mbit:,} Mbit/s, {100 * loss:g}% loss, {'BBR refused' if congestion == BBR_REFUSED else 'BBR for all'}"
    title += ", cut at 90%" * options.get("cut", False)
    return Scenario(title, size_mb * MB, Link(mbit, mbit, 50, loss), congestion, **options)


SCENARIOS = {
    "lossy": _shaped(200, 0.001, BBR_REFUSED, 100, to_the_end=True),
    "lossy-bbr": _shaped(200, 0.001, "bbr", 100, to_the_end=True),
    "clean": _shaped(200, 0, BBR_REFUSED, 100, to_the_end=True),
    "very-lossy": _shaped(200, 0.01, BBR_REFUSED, 160),
    "gigabit": _shaped(1000, 0.001, BBR_REFUSED, 1000),
    "cut": _shaped(200, 0, BBR_REFUSED, 100, cut=True),
    "loopback": Scenario("Loopback", 1000 * MB),
}


def run(scenario: Scenario, state: State, runs: int, patience: float) -> dict[str, Any]:
    with new_lab() as lab:
        donor = lab.host("donor", link=scenario.link, congestion=scenario.congestion)
        joiner = lab.host("joiner", congestion=scenario.congestion) if scenario.link else donor
        course = Course(donor, joiner, state, scenario.link.up_mbit * 1e6 / 8 if scenario.link else 0)
        on_course = _START_S + _TIME_ALLOWED * course.size / course.rate if course.rate else math.inf
        limit = math.inf if scenario.to_the_end or scenario.cut else on_course
        kinds: list[type[Contender]] = [*CONTENDERS]
        if scenario.link is None:
            kinds.insert(1, P2psyncWarm)
        entries = [(kind, setting) for kind in kinds for setting in _finalists(course, kind, on_course)]
        uncut = {e: course.attempt(*e, limit, limit).received_bytes if scenario.cut else None for e in entries}
        attempts: dict[tuple[type[Contender], Any], list[Attempt]] = {entry: [] for entry in entries}
        for _ in range(runs):  # they take turns, so a noisy minute hits all of them alike
            for entry, made in attempts.items():
                if not any(earlier.finished and earlier.seconds > _ONCE_S for earlier in made):
                    allowed = math.inf if issubclass(entry[0], P2psync) else patience  # our own time is never projected
                    made.append(course.attempt(*entry, allowed, limit, uncut[entry]))
    seconds = {entry: statistics.median(one.seconds for one in made) for entry, made in attempts.items()}
    fastest = [min((entry for entry in entries if entry[0] is kind), key=seconds.__getitem__) for kind in kinds]
    contenders = [
        {
            "name": kind.name,
            "encrypts": kind.encrypts,
            "verifies": kind.verifies,
            "setting": setting,
            "unit": kind.unit,
            "attempts": [dataclasses.asdict(attempt) for attempt in attempts[kind, setting]],
        }
        for kind, setting in fastest
    ]
    return {"title": scenario.title, "bytes": course.size, "link_rate": course.rate, "contenders": contenders}


def _finalists(course: Course, kind: type[Contender], limit: float) -> list[Any]:
    """The winner of short trials, and the most connections: a few can look fast until their first lost packets.

    A trial that is not on course to finish within `limit` is cut short.
    """
    if len(kind.settings) == 1:
        return list(kind.settings)
    winner = min(kind.settings, key=lambda setting: course.attempt(kind, setting, _TRIAL_S, limit).seconds)
    return sorted({winner, max(kind.settings)})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scoreboard", description=__doc__)
    parser.add_argument("links", nargs="*", metavar="LINK", help=f"any of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--runs", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--patience", type=float, default=8, help="seconds before a slow rival is projected")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the sizes of the states")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder to write to; default: %(default)s")
    args = parser.parse_args()
    if unknown := [link for link in args.links if link not in SCENARIOS]:
        parser.error(f"no such link: {', '.join(unknown)}. There are: {', '.join(SCENARIOS)}.")
    if args.runs < 1 or not args.scale >= 0.01:
        parser.error("--runs must be at least 1, and --scale at least 0.01")
    if torchft_path() is None:
        parser.error("torchft is not installed. Run: make setup")
    torch.set_num_threads(1)  # a fork must find no team of threads
    args.out.mkdir(parents=True, exist_ok=True)
    results: list[dict[str, Any]] = []
    print(report.HEADER, flush=True)
    try:
        for scenario in (SCENARIOS[link] for link in args.links or SCENARIOS):
            results.append(
                run(scenario, sample_of_trained_state(int(scenario.size * args.scale)), args.runs, args.patience)
            )
            print(report.rows(results[-1]), flush=True)
            (args.out / "scoreboard.json").write_text(json.dumps({"format": FORMAT, "links": results}, indent=1) + "\n")
    except Unavailable as reason:
        parser.error(str(reason))
    report.draw(results, args.out / "scoreboard.svg")
    print(f"\nWrote scoreboard.json and scoreboard.svg to {args.out}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
