"""The machines and the files that `run --host` chooses, and how their output is kept."""

import contextlib
import os
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2psync import SyncError
from p2psync._cli.console import UsageError
from p2psync._cli.hosts import backlog, hostfile, tenancy
from p2psync._cli.hosts.backlog import ERRORS, OUTPUT, SAID, Backlog
from p2psync._cli.hosts.choice import Far, choose
from p2psync._cli.hosts.home import problem_with_paths
from p2psync._cli.hosts.hostfile import Host
from p2psync._cli.hosts.ignored import Ignored
from p2psync._cli.hosts.screen import Screen


def test_a_hostfile_is_read_as_people_write_it(tmp_path):
    lines = [
        "# rented",
        "",
        "  gpu1 slots=4  # the A100s",
        "me@10.0.0.2\tslots = 2 max_slots=8",
        "spare slots=0",
        "[::2]",
    ]
    (path := tmp_path / "hostfile").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert hostfile.read(path) == [Host("gpu1", 4), Host("me@10.0.0.2", 2), Host("::2")]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"gpu1 slots=4\ngpu2 slot=4", "line 2 is 'gpu2 slot=4'. Write one host"),
        (b"gpu1 gpu2", "line 1"),
        (b"gpu1,gpu2", "line 1"),
        (b"-oProxyCommand=x slots=1", "line 1"),
        (b"gpu1:2222 slots=1", "ssh -p PORT"),
        (b"gpu1\ngpu1", "came before"),
        (b"# none yet\n", "names no host"),
        ("gpu1 slots=1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_hostfile_that_would_take_a_guess_is_refused(tmp_path, text, complaint):
    (path := tmp_path / "hostfile").write_bytes(text)
    with pytest.raises(UsageError, match=complaint):
        hostfile.read(path)


def test_a_host_may_name_its_folder_but_no_port():
    texts = ["gpu1", "me@gpu1:", "gpu1:/workspace/a:b", "[::2]", "me@[::2]:run"]
    hosts = [("gpu1", None), ("me@gpu1", None), ("gpu1", "/workspace/a:b"), ("::2", None), ("me@::2", "run")]
    assert [(host.name, host.folder) for host in map(hostfile.parse_option, texts)] == hosts
    for text, complaint in [("gpu1:2222", "ssh -p 2222"), ("a,b", "one host"), ("./a:b", "not the name"), ("", "not")]:
        with pytest.raises(UsageError, match=complaint):
            hostfile.parse_option(text)


@pytest.mark.parametrize("me", ["localhost", "127.0.0.1", socket.gethostname()])
def test_this_machine_takes_its_own_line_of_a_hostfile_and_each_other_launcher_a_folder_of_its_own(tmp_path, me):
    (path := tmp_path / "hostfile").write_text(f"203.0.113.1 slots=2\n{me} slots=3\n203.0.113.2")
    with contextlib.ExitStack() as stack:
        own, others = choose(["203.0.113.2"], path, "gpu", "true", None, stack)
    assert own == "3" and [far.processes for far in others] == ["2", "gpu", "gpu"]
    assert len({far.folder for far in others}) == 3


@pytest.mark.parametrize(
    ("shared", "argument", "is_refused"),
    [
        ("output", "--out=output", False),
        ("output", "HERE/data", False),
        ("HERE/output", "--out=HERE/output/run", False),
        ("/scratch/output", "config.yaml", False),
        ("HERE/output", "output", True),
        ("./output/", "--out=HERE/output", True),
    ],
)
def test_a_shared_folder_that_would_be_two_on_a_host_is_refused(tmp_path, monkeypatch, shared, argument, is_refused):
    monkeypatch.chdir(tmp_path)
    shared, argument = (it.replace("HERE", str(tmp_path)) for it in (shared, argument))
    assert bool(problem_with_paths([Far(None, "1", "job")], [shared], ["train.py", argument])) == is_refused
    assert not problem_with_paths([Far(None, "1", str(tmp_path))], [shared], ["train.py", argument])


def test_a_shared_folder_stays_with_a_launcher_that_does_not_give_way(tmp_path):
    said = []
    with tenancy.take(tmp_path, 0, said.append), pytest.raises(SyncError, match=f"kill {os.getpid()}$"):
        tenancy.take(tmp_path, 0, said.append)
    tenancy.take(tmp_path, 0, said.append).close()
    assert len(said) == 1


@pytest.mark.parametrize("place", ["repository", "no repository", "ignored by its repository"])
def test_git_says_what_is_ignored_in_a_folder_and_in_the_repositories_inside_it(tmp_path, place):
    top = tmp_path / "project"
    files = {".gitignore": "*.log\n!keep.log\ndata/", "inner/.gitignore": "*.bin"}
    for path in [*files, "a.py", "a.log", "keep.log", "data/x", "inner/w.bin", "inner/b.py", "odd\nname.log"]:
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_text(files.get(path, ""))
    (tmp_path / ".gitignore").write_text("*" if place.startswith("ignored") else "")
    for folder in [top / "inner", *[tmp_path] * (place != "no repository")]:
        subprocess.run(["git", "init", "-q", folder], check=True)
    ignored = Ignored(top)
    paths = sorted(os.path.relpath(path, top) for path in top.rglob("*") if ".git" not in path.parts)
    assert [path for path in paths if path in ignored] == ["a.log", "data", "data/x", "inner/w.bin", "odd\nname.log"]


@given(st.lists(st.integers(0, 60), max_size=6))
def test_output_becomes_the_same_lines_however_it_is_cut(cuts):
    data, lines = b"one\r\n\n 10%\r 50%\r100%\n\x1b[31mred\x1b[0m\nno end", Backlog()
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        lines.feed(OUTPUT, data[start:end])
    lines.end()
    assert lines.batch() == tuple(OUTPUT + line for line in (b"one", b"", b"100%", b"red", b"no end"))


def test_output_that_nobody_takes_is_bounded_and_keeps_its_end():
    lines = Backlog()
    for _ in range(2 * backlog.MAX_BYTES >> 16):
        lines.feed(ERRORS, bytes(1 << 16))
    lines.add(SAID, b"the end")
    assert lines.first and len(lines) * backlog.MAX_LINE_BYTES < 1.01 * backlog.MAX_BYTES > 8 * len(
        b"".join(lines.batch())
    )
    lines.forget(lines.first + len(lines) - 1)
    assert lines.batch() == (SAID + b"the end",)


def test_a_hosts_output_stays_text_and_an_error_that_all_report_is_not_repeated(capsys):
    screen = Screen()
    for _ in range(2):
        screen.say("error: rank 1 failed.")
        screen.show("gpu1", [SAID + b"error: rank 1 failed.", SAID + b"Starting rank 1."])
    screen.show("gpu1", [OUTPUT + b"a\tb\x1b]0;x\x07\xff", SAID + b"error: disk\x08"])
    out, err = capsys.readouterr()
    assert out == "[gpu1] a\tb\\x1b]0;x\\x07\\xff\n"
    assert err == "p2psync: error: rank 1 failed.\n" * 2 + "p2psync: gpu1: error: disk\\x08\n"
