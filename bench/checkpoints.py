"""The commands on a folder of checkpoint files: what serving it from disk costs, and how fast that is."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from blake3 import blake3
from safetensors.torch import save_file

from bench.memory import status_mb
from bench.results import MB, Result, Settings, Unavailable, medians
from p2psync import Node

COMMAND = (sys.executable, "-m", "p2psync")
ALLOWANCE_MB = 200
SHARDS = 10
TENSORS_PER_SHARD = 20


def make_folder(folder: Path, size: int) -> Path:
    """Shards of random bytes, of which no chunk repeats."""
    folder.mkdir()
    block = torch.empty(TENSORS_PER_SHARD, max(1, size // SHARDS // TENSORS_PER_SHARD // 8), dtype=torch.int64)
    block.random_(-(2**63), 2**63 - 1)
    for shard in range(1, SHARDS + 1):
        tensors = {f"layer.{shard}.{number}": row for number, row in enumerate(block.add_(1))}
        save_file(tensors, folder / f"model-{shard:05}-of-{SHARDS:05}.safetensors")
    return folder


@contextlib.contextmanager
def running(scratch: Path, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch / "cache")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(folder: Path, *flags: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    with running(folder.parent, "serve", folder, "--listen", "127.0.0.1:0", *flags) as process:
        if not (ticket := process.stdout.readline().strip()):
            raise AssertionError(f"serve ended with status {process.wait()}")
        yield process, ticket


def disk_mb(folder: Path) -> float:
    used = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            used += path.stat().st_blocks * 512
    return used / MB


def hashes(folder: Path) -> dict[str, bytes]:
    return {path.name: blake3(max_threads=blake3.AUTO).update_mmap(path).digest() for path in folder.iterdir()}


def peaks(folder: Path) -> tuple[float, float, float, float]:
    """The donor's memory and disk, and the receiver's, in MB."""
    (place := folder.with_name(f"{folder.name}-copy")).mkdir()
    # With --follow the receiver stays, so that its peak can be read.
    with (
        serving(folder, "--from-disk") as (donor, ticket),
        running(folder.parent, "fetch", ticket, "-o", place / "out", "--follow", "--json") as receiver,
    ):
        disk = 0.0
        while not (place / "out").exists() and receiver.poll() is None:
            disk = max(disk, disk_mb(place))
            time.sleep(0.1)
        if not receiver.stdout.readline() or hashes(place / "out") != hashes(folder):
            raise AssertionError("the copy differs")
        donor_disk = disk_mb(folder) + disk_mb(folder.parent / "cache")
        return status_mb("VmHWM", donor.pid), donor_disk, status_mb("VmHWM", receiver.pid), max(disk, disk_mb(place))


def from_disk(settings: Settings) -> Iterator[Result]:
    size = 10 * settings.size
    with tempfile.TemporaryDirectory() as name:
        if shutil.disk_usage(name).free < 2.2 * size:
            raise Unavailable(f"it needs {2.2 * size / 1e9:.0f} GB free in {tempfile.gettempdir()}")
        idle_donor, _, idle_receiver, _ = peaks(make_folder(Path(name, "tiny"), 0))
        donor, donor_disk, receiver, receiver_disk = peaks(make_folder(Path(name, "large"), size))
    yield Result("donor's extra memory", donor - idle_donor, "allowed", ALLOWANCE_MB, "MB", at_most=1)
    yield Result("receiver's extra memory", receiver - idle_receiver, "allowed", ALLOWANCE_MB, "MB", at_most=1)
    yield Result("donor's disk", donor_disk, "the folder", size / MB, "MB", at_most=1.01)
    yield Result("receiver's disk", receiver_disk, "the folder", size / MB, "MB", at_most=1.01)


def disk_against_memory(settings: Settings) -> Iterator[Result]:
    """A program fetches into memory, so that the receiver's disk does not hide what the donor does."""
    with tempfile.TemporaryDirectory() as name, Node(listen=None) as node:
        folder = make_folder(Path(name, "model"), settings.size)
        index = {
            f"layer.{s}.{n}": f"model-{s:05}-of-{SHARDS:05}.safetensors"
            for s in range(1, SHARDS + 1)
            for n in range(TENSORS_PER_SHARD)
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))

        def speed(ticket: str) -> float:
            report = node.fetch(ticket).report
            if report.reused_bytes or report.total_bytes < 0.99 * settings.size:
                raise AssertionError(f"the fetch did not move the whole state: {report}")
            return report.total_bytes / report.seconds / MB

        with serving(folder, "--from-disk") as (_, on_disk), serving(folder) as (_, copied):
            disk, memory = medians(settings.runs, lambda: speed(on_disk), lambda: speed(copied))
    yield Result("served from disk", disk, "from memory", memory, "MB/s", at_least=0.7)
