"""What `p2psync bench` predicts for a checkpoint, beside the real operations on the same link."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench import averaging, weights
from bench.hivemind_peer import start_peer
from bench.lab import new_lab
from bench.results import MB, Result, Settings
from netlab import GLOBAL_LOOKING_NET, Host, Lab, Link, SshServer
from p2psync import Node, TrainingSync
from p2psync._cli.bench.process import Remote

HOME = Link(up_mbit=40, down_mbit=200, delay_ms=20)
LOSSY = Link(up_mbit=200, down_mbit=200, delay_ms=50, loss=0.001)
BBR_ALLOWED, BBR_REFUSED = "cubic", "lock cubic"
_ROOT = Path(__file__).parents[1]
_TOLERANCE = 0.25
_TENSOR_VALUES = 1 << 20
_DDP_STEPS, _UNSETTLED_STEPS = 4, 2
# Changes grow to their full size in a dozen rounds.
_STEP_S, _WARM_UP_S, _MEASURED_S = 0.02, 8.0, 3.0


class Sites:
    """A home, and a rented machine with an SSH server."""

    def __init__(self, lab: Lab, link: Link, congestion: str, *, only_ssh: bool) -> None:
        hidden: dict[str, Any] = {"nat": ["symmetric"]} if only_ssh else {}
        self.home = lab.host("home", link=link, congestion=congestion, **hidden)
        self.rented = lab.host("rented", ports={22: 22} if only_ssh else None, congestion=congestion, **hidden)
        self._folder, self._variables = lab.dir, {"PYTHONPATH": str(_ROOT), "XDG_CACHE_HOME": str(lab.dir / "cache")}
        self._ssh = shlex.join(SshServer(self.rented, environment=self._variables).ssh)

    def command(self, *words: object) -> tuple[Any, float]:
        """What it prints at home, and its seconds."""
        ours = [sys.executable, "-m", "p2psync"]
        command = [*ours, *map(str, words), "-e", self._ssh, "--remote-command", shlex.join(ours), "--json"]
        began = time.perf_counter()
        process = self.home.spawn(*command, env=os.environ | self._variables, stdout=subprocess.PIPE)
        return json.loads(process.communicate()[0]), time.perf_counter() - began

    def copy(self, source: str, destination: str) -> float:
        """No hash is known from an earlier one."""
        subprocess.run(["rm", "-rf", self._folder / "cache", self._folder / "copy"], check=True)
        return self.command("copy", source, f"{destination}{self._folder / 'copy'}")[1]


def _against_the_real(link: Link, congestion: str, size: int, *, only_ssh: bool = False) -> Iterator[Result]:
    model = weights.bf16_folder(size)
    with new_lab(GLOBAL_LOOKING_NET) as lab:
        sites = Sites(lab, link, congestion, only_ssh=only_ssh)
        said, took = sites.command("bench", "rented:", "--checkpoint", model)
        print(json.dumps(said), file=sys.stderr)  # its verdicts are worth a look
        count, hosts = said["total_bytes"] // 2, [sites.rented, sites.home]

        def beside(name: str, real: float) -> Result:
            return Result(name, said["seconds"][name], "the real one", real, "s", 1 - _TOLERANCE, 1 + _TOLERANCE)

        yield Result("the command", took, "its aim", 20, "s", at_most=1.25)
        yield Result("download rate", 8 * said["download_rate"] / MB, "the link", link.down_mbit, "Mbit/s")
        yield Result("upload rate", 8 * said["upload_rate"] / MB, "the link", link.up_mbit, "Mbit/s")
        yield beside("download", sites.copy(f"rented:{model}", ""))
        yield beside("upload", sites.copy(str(model), "rented:"))
        if not only_ssh:
            yield beside("ddp_step", _ddp_step(hosts, count))
            yield beside("hivemind_round", _hivemind_round(hosts, count))
            yield from map(beside, ("averaging_round", "averaging_finish"), _averaging(hosts, count))


def home_line(settings: Settings) -> Iterator[Result]:
    return _against_the_real(HOME, BBR_ALLOWED, min(settings.size, 16 * MB))


def lossy_link(settings: Settings) -> Iterator[Result]:
    return _against_the_real(LOSSY, BBR_REFUSED, min(settings.size, 60 * MB))


def ssh_alone(settings: Settings) -> Iterator[Result]:
    return _against_the_real(LOSSY, BBR_REFUSED, min(settings.size, 130 * MB), only_ssh=True)


class _Model(torch.nn.Module):
    """It computes next to nothing, and its gradients are noise."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.randn(count, dtype=dtype).split(_TENSOR_VALUES))
        self._noise = torch.randn(_TENSOR_VALUES, dtype=dtype)

    def forward(self) -> Any:
        return sum((part * self._noise[: len(part)]).sum() for part in self.parts)


def _ddp_step(hosts: Sequence[Host], count: int) -> float:
    spawning = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "cwd": _ROOT, "stdout": subprocess.PIPE, "text": True}
    run, rank = (sys.executable, "-m", "p2psync", "run"), ("-m", __name__, str(count))
    first = hosts[0].spawn(*run, "--nnodes", "2", *rank, **spawning)
    second = hosts[1].spawn(*run, "--join", first.stdout.readline().strip(), *rank, **spawning)  # type: ignore[union-attr]
    return max(float(launcher.communicate()[0]) for launcher in (first, second))


def _rank(count: int) -> None:
    torch.distributed.init_process_group()
    torch.manual_seed(torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(_Model(count, torch.bfloat16), init_sync=False)
    times = timeit.repeat(lambda: model().backward(), model.zero_grad, number=1, repeat=_DDP_STEPS)
    print(statistics.mean(times[_UNSETTLED_STEPS:]))


def _hivemind_round(hosts: Sequence[Host], count: int) -> float:
    with (
        start_peer(averaging.Member, hosts[0], []) as first,
        start_peer(averaging.Member, hosts[1], first.call("addresses")) as second,
    ):
        group = averaging.Group([first, second], 4 * count, "auto")
        group.speed(averaging.OURS)  # the first also dials, and finds its number of lanes
        return 4 * count / MB / group.speed(averaging.OURS)


class _Member:
    def __init__(self, count: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)  # so that the join moves nothing
        self._node, self._model = Node(), _Model(count, torch.float32)
        self._sync = TrainingSync(self._node, model=self._model, average=True)

    def join(self, ticket: str | None) -> str:
        if ticket:
            self._sync.load(ticket)
        torch.manual_seed(1 + self._sync.member)
        for part in self._model.parts:
            with self._sync.updating(), torch.no_grad():
                part.add_(torch.randn_like(part), alpha=0.01)
        return self._node.ticket

    def train(self) -> float:
        """The median delay of its rounds. Its steps leave the processor free, as a GPU's do."""
        began, delays = time.monotonic(), {}
        while (passed := time.monotonic() - began) < _WARM_UP_S + _MEASURED_S:
            time.sleep(_STEP_S)
            with self._sync.updating(), torch.no_grad():
                self._model.parts[0][:64].add_(torch.randn(64), alpha=0.01)
            if passed > _WARM_UP_S and (last := self._sync.last_round) and last.seconds:
                delays[last.number] = last.seconds
        return statistics.median(delays.values())

    def finish(self) -> float:
        return timeit.timeit(self._sync.finish, number=1)


def _averaging(hosts: Sequence[Host], count: int) -> tuple[float, float]:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(hosts)) as threads:
        members, ticket = [], None
        for host in hosts:
            with host.entered():
                members.append(stack.enter_context(Remote(_Member, count)))
        for member in members:
            ticket = member.call("join", ticket)
        delay = statistics.mean(threads.map(lambda member: member.call("train"), members))
        return delay, max(threads.map(lambda member: member.call("finish"), members))


if __name__ == "__main__":
    _rank(int(sys.argv[1]))
