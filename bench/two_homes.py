"""Two hivemind peers behind NAT, which meet at `p2psync relay --hivemind` and are given no other setting."""

from __future__ import annotations

import contextlib
import json
import logging
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from bench.hivemind_peer import DISCOVERY_S, start_peer
from bench.lab import bytes_sent, new_lab
from bench.results import MB, Result, Settings
from bench.states import digest
from netlab import GLOBAL_LOOKING_NET, Host, Link
from p2psync._cli.bench.process import Remote

LINK = Link(up_mbit=50, down_mbit=50, delay_ms=10)
# Parameters, and Adam's two moments.
STATE_BYTES = 40 * MB
ROUNDS = 3


class Peer:
    def __init__(self, _: str, initial_peers: list[str], seed: int) -> None:
        multiprocessing.set_start_method("fork", force=True)  # hivemind works with no other
        import hivemind

        import p2psync.hivemind

        logging.getLogger("hivemind").setLevel(logging.ERROR)
        # Without compression, so that a share of the link means what it says.
        p2psync.hivemind.install(behind_nat=True, node_options={"compression": "off"})
        torch.manual_seed(seed)
        parameter = torch.nn.Parameter(torch.randn(STATE_BYTES // 12))
        parameter.grad = torch.randn_like(parameter)
        (adam := torch.optim.Adam([parameter])).step()
        self.optimizer = hivemind.Optimizer(
            dht=hivemind.DHT(initial_peers, start=True),
            run_id="homes",
            optimizer=adam,
            target_batch_size=1,
            batch_size_per_step=1,
            matchmaking_time=5,
            averager_opts={"target_group_size": 2},
        )

    def digest(self) -> str:
        adam = self.optimizer.state_averager.optimizer
        (parameter,) = adam.param_groups[0]["params"]
        return digest([parameter, *(value for _, value in sorted(adam.state[parameter].items()))])

    def load(self) -> Any:
        deadline = time.monotonic() + DISCOVERY_S
        while self.optimizer.last_report is None and time.monotonic() < deadline:
            began = time.perf_counter()
            self.optimizer.load_state_from_peers()
        return time.perf_counter() - began, self.optimizer.last_report

    def average(self) -> tuple[float, float, str]:
        self.optimizer.state_averager.step(averaging_round=True)
        last = self.optimizer.last_round
        return last.seconds, last.averaged_share, last.members[0].path


@contextlib.contextmanager
def _joined(nat: str, path: str) -> Iterator[tuple[list[Host], list[Remote], float, float]]:
    """The public host and the homes, their peers, and the seconds of the joiner's cold start and of its load."""
    with new_lab(GLOBAL_LOOKING_NET) as lab, contextlib.ExitStack() as stack:
        hosts = [lab.host("public"), *(lab.host(name, nat=[nat], link=LINK) for name in ("alice", "bob"))]
        command = [sys.executable, "-m", "p2psync", "relay", "--hivemind", "--json"]
        printed = hosts[0].spawn(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout.readline()
        initial_peers = json.loads(printed)["initial_peers"]
        donor = stack.enter_context(start_peer(Peer, hosts[1], initial_peers, 0))
        expected, began = donor.call("digest"), time.perf_counter()
        joiner = stack.enter_context(start_peer(Peer, hosts[2], initial_peers, 1))
        seconds, report = joiner.call("load")
        cold = time.perf_counter() - began
        if joiner.call("digest") != expected or report.reused_bytes > MB or report.sources[0].path != path:
            raise AssertionError(f"the state was not loaded whole by a {path} path: {report}")
        yield hosts, [donor, joiner], cold, seconds


def _average(peers: list[Remote], path: str) -> float:
    with ThreadPoolExecutor() as pool:
        rounds = list(pool.map(lambda peer: peer.call("average"), peers))
    if any(figures[1:] != (1, path) for figures in rounds):
        raise AssertionError(f"the round was not averaged whole by a {path} path: {rounds}")
    return max(seconds for seconds, *_ in rounds)


def cone_nats(_: Settings) -> Iterator[Result]:
    with _joined("cone", "punched") as ((public, *homes), peers, cold, _load):
        yield Result("cold start to loaded", cold, "limit", 30, "s", at_most=1)
        for _round in range(ROUNDS):
            _average(peers, "punched")
        everything = sum(map(bytes_sent, homes)) / MB
        yield Result(
            "through the public host", bytes_sent(public) / MB, "both homes sent", everything, "MB", at_most=0.1
        )


def symmetric_nats(_: Settings) -> Iterator[Result]:
    with _joined("symmetric", "relayed") as (_hosts, peers, _cold, seconds):
        yield Result("load, relayed", 8 * STATE_BYTES / seconds / MB, "the link", LINK.up_mbit, "Mbit/s", at_least=0.8)
        seconds = sum(_average(peers, "relayed") for _round in range(ROUNDS))
        rate = 8 * ROUNDS * STATE_BYTES / 3 / seconds / MB
        yield Result("rounds, relayed", rate, "the link", LINK.up_mbit, "Mbit/s", at_least=0.8)
