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

from bench.peers import Donor, Joiner
from bench.results import Result, medians
from p2psync import LimitExceededError, Node, NoStateError, ProtocolError, StalledError
from p2psync._cli.bench import command, end, load, plain_tcp, probe, responder, words
from p2psync._node import api
from tests.cli.conftest import ROOT
from tests.support import without_torch


@pytest.fixture
def donor():
    with contextlib.closing(Donor(1_000_000, "127.0.0.1:0")) as donor:
        yield donor


@pytest.fixture
def ticket():
    """Of an end that waits in this process."""
    with Node(listen="127.0.0.1:0") as node:
        responder.Responder(api.of(node))
        yield node.ticket


def measure(ticket):
    command.call(ticket, [], command.Order(load.of_size(1000), False, time.monotonic()))


def test_bench_explains_one_machine_without_torch(cli, tmp_path):
    text = cli.run("bench", "--size", "8MB", env=without_torch(tmp_path / "modules")).stdout
    for way in ("Download", "Upload"):
        assert re.search(rf"^{way} +[\d,.]+ +[\d,.]+ +[\d.]+% +this machine's CPU$", text, re.MULTILINE)
    assert "direct, on this machine" in text and "For 8.0 MB" in text and "A DDP step" in text
    assert not (tmp_path / "modules" / "attempted").exists()


def test_the_waiting_ends_checkpoint_counts_unless_the_caller_has_a_size(cli, tmp_path):
    torch.save({"model": {"w": torch.randn(1000, 500).T}, "epoch": 3}, tmp_path / "x.pt")
    _, ticket = cli.serve("--checkpoint", "x.pt", command="bench")
    theirs, ours = (json.loads(cli.run("bench", ticket, "--json", *more).stdout) for more in ([], ["--size", "3MB"]))
    assert (theirs["total_bytes"], ours["total_bytes"]) == (2_000_000, 3_000_000)
    assert theirs["p2psync_rate"] == theirs["download_rate"]
    assert min(theirs[key] for key in ("download_rate", "upload_rate", "plain_tcp_rate", "round_trip_ms")) > 0
    assert min(theirs["seconds"].values()) > 0


def test_a_size_does_not_hide_the_ticket_in_the_environment(cli):
    with Node(listen="127.0.0.1:0") as node:
        assert "not running a benchmark" in cli.fails("bench", "--size", "1MB", env={"P2PSYNC_TICKET": node.ticket})


def test_a_missing_checkpoint_is_one_message(cli):
    assert "absent.pt is not a file" in cli.fails("bench", "--checkpoint", "absent.pt")


def test_an_end_that_is_killed_is_one_message(cli):
    waiting, ticket = cli.serve(command="bench")
    calling = cli.start("bench", ticket, "--size", "1MB")
    assert "Measuring the download" in calling.stderr.readline()
    waiting.kill()
    out, err = calling.communicate()
    assert (calling.returncode, out) == (1, "") and "bench has stopped" in err and "Traceback" not in err


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_bench_ends_its_second_process(cli, stop, code):
    process = cli.start("bench")
    assert "Starting the other end" in process.stderr.readline()  # importing trio has a child of its own
    while not psutil.Process(process.pid).children():
        time.sleep(0.01)
    process.send_signal(stop)
    _, err = process.communicate()  # both hold the pipes, so this waits for both
    assert process.returncode == code and "Traceback" not in err


def test_a_timed_fetch_notices_one_wrong_bit(donor):
    donor.state["layers.0.weight"].view(torch.uint8)[-1] ^= 1
    donor.node.publish(donor.state)
    with pytest.raises(ProtocolError, match="differs from what was sent"):
        Joiner(donor.ticket()).fetch()


def test_bench_notices_bytes_that_differ(ticket, monkeypatch):
    monkeypatch.setattr(end, "_message", lambda size: (bytes(32), bytes(size)))
    with pytest.raises(ProtocolError, match="differs from what was sent"):
        measure(ticket)


def test_bench_is_told_of_an_upload_that_differs(cli, monkeypatch):
    monkeypatch.setattr(end, "_message", lambda size: (bytes(32), bytes(size)))
    with pytest.raises(ProtocolError, match="on the other machine, what arrived differs"):
        measure(cli.serve(command="bench")[1])


def test_an_end_that_repeats_one_answer_counts_as_silent(ticket, monkeypatch):
    reading = end.End.reading
    monkeypatch.setattr(end.End, "reading", lambda self, number=0: reading(self))
    monkeypatch.setattr(probe, "_SILENT_S", 1.0)
    with pytest.raises(StalledError, match="has not answered"):
        measure(ticket)


def test_only_the_caller_whose_turn_it_is_gets_memory():
    async def visit():
        waiting = responder.Responder(core)
        first, second = (responder._Visit(core, None, waiting._clear_for) for _ in range(2))
        waiting._visits = {b"first": first, b"second": second}
        for each in (first, second):
            each._hear(words.Ask(0, words.UP))
        assert first.end._accept_bulk(b"", 1) and not second.end._accept_bulk(b"", 1)
        first._hear(words.Ask(1, words.OVER))
        second._hear(words.Ask(1, words.UP))
        assert first.life.cancel_called and second.end._accept_bulk(b"", 1)

    with Node(listen=None) as node:
        (core := api.of(node)).run(visit)


def test_a_second_port_that_fails_costs_only_the_baseline(ticket, monkeypatch, capsys):
    monkeypatch.setattr(plain_tcp.Sender, "_answer", lambda *_: None)
    measure(ticket)
    assert re.search("Plain TCP download +not measured", capsys.readouterr().out)


def test_two_callers_do_not_spoil_each_others_figures(cli, ticket):
    first = cli.start("bench", ticket, "--size", "1TB")
    assert "Measuring the download" in first.stderr.readline()
    with pytest.raises(LimitExceededError, match="somebody else is measuring"):
        measure(ticket)


def test_plain_tcp_sends_nothing_without_the_token(donor):
    with pytest.raises(ConnectionError):
        plain_tcp.steady_rate("127.0.0.1", donor._plain.port, bytes(16), 1, 10)


def test_a_ticket_that_is_not_a_benchmarks_says_so():
    with Node(listen="127.0.0.1:0") as node, pytest.raises(NoStateError, match="bench --listen"):
        measure(node.ticket)


def test_the_warm_up_is_left_out_of_the_median():
    assert medians(3, iter([100, 1, 2, 9]).__next__) == [2]


def test_a_target_can_be_missed():
    def met(**target):
        return Result("ours", 2, "theirs", 4, "ms", **target).met

    assert [met(at_least=0.5), met(at_least=0.6), met(at_most=0.5), met(at_most=0.4)] == [True, False] * 2
    assert met(at_least=0.4, at_most=0.6) and not met(at_least=0.3, at_most=0.4)


def test_the_harness_runs_and_writes_json(tmp_path):
    args = "busy", "publish", "--size", "4MB", "--runs", "1", "--json", tmp_path / "out.json"
    done = subprocess.run([sys.executable, "-m", "bench", *args], cwd=ROOT, check=False)
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["row"] for result in results] == ["busy", "busy", "publish", "publish"]
    assert done.returncode == (not all(result["met"] for result in results))
