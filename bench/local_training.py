"""What `average=True` learns, in the simulator. `--runs` is the number of seeds.

The small model stands in for one of 124 million parameters whose step takes half a second: a link gives it as many bits
for each parameter and step. `python -m bench.local_training FILE` plots the race.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
import sys
from collections.abc import Callable, Iterator

from bench import local_rivals as rivals
from bench.local_simulator import Link, Run, averaged, ddp
from bench.local_tasks import ADAMW, FINE_TUNE, SGD, Task
from bench.results import Result, Settings

PARAMETERS, STEP_S, ROUND_TRIP_S = 124e6, 0.5, 0.1
# With the small model's last message, and the uplink idle for one step in four, this is 0.1 bit.
BITS_TO_EACH = 0.118
# With a constant learning rate, every point of a curve is the end of a shorter run.
STEADY = dataclasses.replace(ADAMW, decays=False)

_ddp = functools.cache(ddp)


def link(mbit: float) -> Link:
    return Link(mbit * 1e6 * STEP_S / PARAMETERS, ROUND_TRIP_S / STEP_S)


def gain_with_adamw(settings: Settings) -> Iterator[Result]:
    return _gain(ADAMW, settings.runs)


def gain_with_sgd(settings: Settings) -> Iterator[Result]:
    return _gain(SGD, settings.runs)


def gain_in_a_fine_tune(_: Settings) -> Iterator[Result]:
    return _gain(FINE_TUNE, 1)


def slow_links(settings: Settings) -> Iterator[Result]:
    alone = _mean(settings.runs, _ddp, ADAMW, 1)
    for mbit in (2, 6, 20):
        for speeds in ((1, 1), (3, 1), (1, 1, 1, 1)):
            loss = _mean(settings.runs, averaged, ADAMW, speeds, link(mbit))
            yield Result(f"{mbit} Mbit/s, {':'.join(map(str, speeds))}", loss, "the best alone", alone, "", at_most=1)


def churn(settings: Settings) -> Iterator[Result]:
    """A newcomer's download takes half of the 30 s."""
    stormy = functools.partial(averaged, churn=int(30 / STEP_S), join=int(15 / STEP_S))
    for mbit in (200, 20):
        calm, loss = (_mean(settings.runs, each, ADAMW, [1] * 8, link(mbit)) for each in (averaged, stormy))
        yield Result(f"8 members, {mbit} Mbit/s", loss, "the calm run", calm, "", at_most=1.02)


def race(_: Settings) -> Iterator[Result]:
    """The time to the loss that one member has at the end of its run, at 20 Mbit/s."""
    for members in (2, 4):
        runs = curves(members)
        goal = runs["alone"].loss
        ours = time_to(goal, runs["average=True"])
        for name, at_least in (("alone", None), ("DDP", 10), ("torchft's DiLoCo", 2), ("hivemind", 2)):
            theirs = time_to(goal, runs[name])
            yield Result(f"{members} members, {name}", theirs, "average=True", ours, "steps", at_least=at_least)


@functools.cache
def curves(members: int) -> dict[str, Run]:
    """Each rival has the best of its settings. A rival's run may take longer than the others', so that it arrives."""
    home, every = link(20), 50
    alone, together = (_ddp(STEADY, count, every=every) for count in (1, members))
    step = 1 + rivals.all_reduce_time(16, members, home)  # as if gradients were bf16, or compressed to half
    fill = 10 * math.ceil(rivals.all_reduce_time(rivals.BITS, members, home) / 10 + 1)  # the least that hides the link
    diloco = functools.partial(rivals.diloco, STEADY, members, home, sync_every=fill, every=every)
    hivemind = functools.partial(rivals.hivemind, STEADY, members, home, every=every)

    def best(*runs: Run) -> Run:
        return min(runs, key=lambda run: (time_to(alone.loss, run), run.loss))

    outer = ((1, 0, 0), (1, 0, 0.5), (1, 0.5, 0), (1, 0.5, 0.5), (0.7, 0.9, 0.5), (1.4, 0, 0.5))
    return {
        "alone": alone,
        "DDP": Run([(steps * step, loss) for steps, loss in together.curve]),
        "average=True": averaged(STEADY, [1] * members, home, every=every),
        "torchft's DiLoCo": best(*(diloco(rate=rate, momentum=beta, alpha=alpha) for rate, beta, alpha in outer)),
        "hivemind": best(*(hivemind(sync_every=h, behind=b) for h, b in ((50, True), (200, False), (350, False)))),
    }


def time_to(loss: float, run: Run) -> float:
    for (before, above), (after, below) in zip(run.curve, run.curve[1:], strict=False):
        if above > loss >= below:
            return before + (after - before) * (above - loss) / (above - below)
    return math.inf


def plot(path: str) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, members in zip(panels, (2, 4), strict=True):
        for name, run in curves(members).items():
            minutes, losses = [time * STEP_S / 60 for time, _ in run.curve], [loss for _, loss in run.curve]
            if name != "DDP":
                panel.plot(minutes, losses, label=name, linewidth=2.5 if name == "average=True" else 1.2)
        hours = time_to(curves(members)["alone"].loss, curves(members)["DDP"]) * STEP_S / 3600
        panel.text(0.02, 0.03, f"DDP needs {hours:.0f} hours to match one alone", transform=panel.transAxes)
        panel.set(title=f"{members} members at 20 Mbit/s, simulated", xlabel="minutes", xlim=(0, 7), ylim=(1.65, 2.3))
    panels[0].set_ylabel("held-out loss")
    panels[1].legend()
    figure.savefig(path, dpi=90)


def _gain(task: Task, seeds: int) -> Iterator[Result]:
    alone = _mean(seeds, _ddp, task, 1)
    for members in (2, 4):
        uplink = Link(BITS_TO_EACH * (members - 1), ROUND_TRIP_S / STEP_S)
        ours, best = _mean(seeds, averaged, task, [1] * members, uplink), _mean(seeds, _ddp, task, members)
        yield Result(f"gain of {members} members", alone - ours, "DDP's", alone - best, "", at_least=0.75)


def _mean(seeds: int, run: Callable[..., Run], *arguments: object) -> float:
    return statistics.mean(run(*arguments, seed).loss for seed in range(seeds))


if __name__ == "__main__":
    plot(sys.argv[1])
