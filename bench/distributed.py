"""torch.distributed under `p2psync run`, beside gloo in the same ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.lab import new_lab
from bench.results import MB, Result, Settings
from bench.weights import MODEL
from netlab import Host, Link

LINK = Link(up_mbit=200, down_mbit=200, delay_ms=50)
LOSSY = dataclasses.replace(LINK, loss=0.001)
RENTED = Link(up_mbit=1000, down_mbit=1000, delay_ms=10)
ROUND_TRIP_MS = 2 * LINK.delay_ms
BBR_ALLOWED, BBR_REFUSED = "cubic", "lock cubic"
SIZE, LOOPBACK_SIZE = 128 * MB, 256 * MB
# Under loss gloo moves less than 1 MB/s.
LOSSY_GLOO_SIZE = 8 * MB
RAW = ("--compression", "off")
STEPS = 2


def _job(hosts: Sequence[Host | None], task: str, *arguments: object, options: Sequence[object] = RAW) -> Any:
    """What rank 0 of `bench.distributed_rank` reports."""
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "wan" if hosts[0] else "lo", "HF_HUB_OFFLINE": "1"}
    spawning = {
        "env": os.environ | variables,
        "cwd": Path(__file__).parents[1],
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with contextlib.ExitStack() as stack:
        place: tuple[object, ...] = ("--nnodes", len(hosts))
        launchers = []
        for host in hosts:
            words = [*place, *options, *(() if host else ("--listen", "127.0.0.1:0")), "-m", "bench.distributed_rank"]
            command = [sys.executable, "-m", "p2psync", "run", *map(str, [*words, task, *arguments])]
            launchers.append(
                launcher := host.spawn(*command, **spawning) if host else subprocess.Popen(command, **spawning)
            )
            stack.callback(launcher.kill)
            if len(launchers) == 1:
                place = ("--join", launcher.stdout.readline().strip())
        outputs = [launcher.communicate()[0] for launcher in launchers]
        if any(launcher.returncode for launcher in launchers):
            raise AssertionError(f"the ranks of {task} have failed")
    return json.loads(outputs[0].splitlines()[-1])


@contextlib.contextmanager
def _two_sites(link: Link, congestion: str) -> Iterator[list[Host]]:
    with new_lab() as lab:
        yield [lab.host("near", congestion=congestion), lab.host("far", link=link, congestion=congestion)]


def _over_the_link(
    settings: Settings, link: Link, congestion: str, gloo_size: int, *, of_link: float, of_gloo: float
) -> Iterator[Result]:
    size = min(settings.size, SIZE)
    with _two_sites(link, congestion) as hosts:
        rates = _job(hosts, "all_reduce", size, min(size, gloo_size), settings.runs)
    ours, first, gloo = (8 * rates[name] / MB for name in ("ours", "first", "gloo"))
    yield Result("all-reduce", ours, "the link", link.up_mbit, "Mbit/s", at_least=of_link)
    yield Result("all-reduce", ours, "gloo", gloo, "Mbit/s", at_least=of_gloo)
    yield Result("the job's first", first, "the link", link.up_mbit, "Mbit/s")


def clean_link(settings: Settings) -> Iterator[Result]:
    return _over_the_link(settings, LINK, BBR_ALLOWED, SIZE, of_link=0.85, of_gloo=1)


def lossy_link(settings: Settings) -> Iterator[Result]:
    return _over_the_link(settings, LOSSY, BBR_REFUSED, LOSSY_GLOO_SIZE, of_link=0.75, of_gloo=10)


def loopback(settings: Settings) -> Iterator[Result]:
    size = min(settings.size, LOOPBACK_SIZE)
    rates = _job([None, None], "all_reduce", size, size, settings.runs, options=())
    yield Result("all-reduce", rates["ours"] / MB, "gloo", rates["gloo"] / MB, "MB/s", at_least=0.5)


def two_ranks_each(settings: Settings) -> Iterator[Result]:
    with _two_sites(LINK, BBR_REFUSED) as hosts:
        size = min(settings.size, SIZE // 4)
        one, two = (_job(hosts, "link_bytes", size, options=(*RAW, "--nproc-per-node", ranks)) for ranks in (1, 2))
    yield Result("2 machines of 2 ranks", two / MB, "2 machines of 1", one / MB, "MB", at_most=1.1)


def small_collectives(_: Settings) -> Iterator[Result]:
    """Each pair of the machines is a round trip apart."""
    access = dataclasses.replace(LINK, delay_ms=LINK.delay_ms / 2)
    with new_lab() as lab:
        hosts = [lab.host(f"site{number}", link=access, congestion=BBR_REFUSED) for number in range(4)]
        times = _job(hosts, "latency")
    for what, (ours, gloo) in times.items():
        yield Result(what, 1000 * ours, "a round trip", ROUND_TRIP_MS, "ms", at_most=1.5)
        yield Result(what, 1000 * ours, "gloo", 1000 * gloo, "ms")


def calls_in_flight(_: Settings) -> Iterator[Result]:
    """Keeping their order must not cost them a round trip each."""
    with _two_sites(LINK, BBR_REFUSED) as hosts:
        times = _job(hosts, "overlap")
    for what, seconds in times.items():
        yield Result(what, 1000 * seconds, "a round trip", ROUND_TRIP_MS, "ms", at_most=2.5)


def rented_machines(_: Settings) -> Iterator[Result]:
    """Gradient buckets on a clean and fast link, with the default options."""
    with _two_sites(RENTED, BBR_REFUSED) as hosts:
        times = _job(hosts, "buckets", options=())
    for (what, (ours, gloo)), most in zip(times.items(), (0.75, 0.9), strict=True):
        yield Result(what, 1000 * ours, "gloo", 1000 * gloo, "ms", at_most=most)


def automatic_codec(settings: Settings) -> Iterator[Result]:
    """Loops of all-reduces, each long enough for `"auto"` to have to decide."""
    links = {"loopback": (None, 64 * MB), "1 Gbit/s": (RENTED, 16 * MB), "200 Mbit/s": (LINK, 8 * MB)}
    for what, (link, size) in links.items():
        with _two_sites(link, BBR_REFUSED) if link else contextlib.nullcontext([None, None]) as hosts:
            task = "loop", min(settings.size, size), settings.runs
            auto, on, off = (_job(hosts, *task, options=("--compression", mode)) for mode in ("auto", "on", "off"))
        yield Result(f"auto, {what}", 1000 * auto, "on" if on < off else "off", 1000 * min(on, off), "ms", at_most=1.05)


def _model_folder() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(
        MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    )


def lora_start(_: Settings) -> Iterator[Result]:
    """Both machines have the base, and each draws its own adapters. Packet headers count."""
    model = _model_folder()
    with _two_sites(LINK, BBR_REFUSED) as hosts:
        moved, base = _job(hosts, "lora_start", model, options=())
    yield Result("before the first step", moved / MB, "the base", base / MB, "MB", at_most=0.01)


def fine_tune(_: Settings) -> Iterator[Result]:
    model = _model_folder()
    with _two_sites(LOSSY, BBR_REFUSED) as hosts:
        runs = _job(hosts, "fine_tune", model, STEPS, options=())
    (ours, our_losses), (gloo, gloo_losses) = runs["ours"], runs["gloo"]
    if our_losses != gloo_losses:
        raise AssertionError(f"the losses are {our_losses}, and gloo's are {gloo_losses}")
    yield Result(f"loss after {STEPS} steps", our_losses[-1], "gloo", gloo_losses[-1], "")
    yield Result(f"{STEPS} steps of DDP", ours, "gloo", gloo, "s")
