"""That the benchmarks run and check what arrived. What they measure is not judged here."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from bench.results import Result, medians
from p2psync import Node, NoStateError, ProtocolError
from p2psync._cli.bench import command, plain_tcp
from p2psync._cli.bench.peers import Donor, Joiner
from tests.cli.conftest import ROOT


@pytest.fixture
def donor():
    with contextlib.closing(Donor(1_000_000, "127.0.0.1:0")) as donor:
        yield donor


def test_bench_prints_a_table_beside_plain_tcp(cli):
    title, ours, plain = cli.run("bench", "--size", "8MB").stdout.splitlines()
    assert title.startswith("8.0 MB, median of 3")
    assert re.fullmatch(r"p2psync, encrypted and verified +[\d,.]+ +[\d,]+ +[\d.]+x", ours)
    assert re.fullmatch(r"plain TCP into warm memory +[\d,.]+ +[\d,]+ +1.00x", plain)


def test_bench_moves_a_checkpoint_between_two_commands(cli, tmp_path):
    torch.save({"model": {"w": torch.randn(1000, 500).T}, "epoch": 3}, tmp_path / "x.pt")
    _, ticket = cli.serve("--checkpoint", "x.pt", command="bench")
    result = json.loads(cli.run("bench", ticket, "--json").stdout)
    assert list(result) == ["total_bytes", "runs", "p2psync_rate", "plain_tcp_rate"]
    assert result["total_bytes"] == 2_000_000
    assert result["p2psync_rate"] > 0 and result["plain_tcp_rate"] > 0


def test_a_failure_in_the_second_process_is_one_message(cli):
    assert "absent.pt is not a file" in cli.fails("bench", "--checkpoint", "absent.pt")


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_bench_ends_its_second_process(cli, stop, code):
    process = cli.start("bench")
    assert "Starting a sender" in process.stderr.readline()  # importing trio has a child of its own
    while not psutil.Process(process.pid).children():
        time.sleep(0.01)
    process.send_signal(stop)
    _, err = process.communicate()  # both hold the pipes, so this waits for both
    assert process.returncode == code and "Traceback" not in err


def test_bench_notices_one_wrong_bit(donor):
    donor.state["layers.0.weight"].view(torch.uint8)[-1] ^= 1
    donor.node.publish(donor.state)
    with pytest.raises(ProtocolError, match="differs from what was sent"):
        Joiner(donor.ticket()).fetch()


def test_a_closed_second_port_costs_only_the_baseline(donor, capsys):
    donor._plain._listener.shutdown(2)  # it stays bound, so that no other test can take the port
    command.receive(donor.ticket(), as_json=False)
    assert "not measured" in capsys.readouterr().out.splitlines()[2]


def test_plain_tcp_sends_nothing_without_the_token(donor):
    with pytest.raises(ConnectionError):
        plain_tcp.measure("127.0.0.1", donor._plain.port, bytes(16), 1)


def test_a_ticket_that_is_not_a_benchmarks_says_so():
    with Node(listen="127.0.0.1:0") as node, pytest.raises(NoStateError, match="bench --listen"):
        Joiner(node.ticket).fetch()


def test_the_warm_up_is_left_out_of_the_median():
    assert medians(3, iter([100, 1, 2, 9]).__next__) == [2]


def test_a_target_can_be_missed():
    def met(**target):
        return Result("ours", 2, "theirs", 4, "ms", **target).met

    assert [met(at_least=0.5), met(at_least=0.6), met(at_most=0.5), met(at_most=0.4)] == [True, False] * 2


def test_the_harness_runs_and_writes_json(tmp_path):
    args = "busy", "publish", "--size", "4MB", "--runs", "1", "--json", tmp_path / "out.json"
    done = subprocess.run([sys.executable, "-m", "bench", *args], cwd=ROOT, check=False)
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["row"] for result in results] == ["busy", "busy", "publish", "publish"]
    assert done.returncode == (not all(result["met"] for result in results))
