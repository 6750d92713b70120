"""`p2psync copy` on one machine. tests/lab/test_copy.py has SSH, and tests/mirror what a faithful copy is."""

import json
import subprocess
import sys

import pytest


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "data" / "logs").mkdir(parents=True)
    (tmp_path / "data" / "train.jsonl").write_text('{"text": "a"}\n' * 1000)
    (tmp_path / "data" / "logs" / "a.log").write_text("log")

    def run(*arguments):
        command = [sys.executable, "-m", "p2psync", "copy", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


def test_a_local_copy_takes_patterns_and_deletes_only_when_told(copy, tmp_path):
    (tmp_path / "out" / "data").mkdir(parents=True)
    (tmp_path / "out" / "data" / "old").write_text("old")

    def files():
        return sorted(path.name for path in (tmp_path / "out" / "data").rglob("*") if path.is_file())

    assert copy("data", "out/", "--exclude", "*.log", "--upload-limit", "10MB").stdout.startswith("Wrote ")
    assert files() == ["old", "train.jsonl"]
    summary = json.loads(copy("data", "out/data", "--delete", "--json").stdout)
    assert files() == ["a.log", "train.jsonl"] and summary["deleted"] == 1


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["data/logs", "data", "--delete"], 1, "overlaps the source"),
        (["data/*.jsonl", "out"], 1, "the pattern with --include"),
        (["data/logs", "data/train.jsonl", "out/"], 2, "takes one source"),
        (["-avz", "data", "out"], 2, "the destination names the copy"),
        (["-P", "10700", "data", "gpu1:"], 2, "-e 'ssh -p"),
        (["absent", "out"], 1, "absent is not a file or a folder"),
        (["--", "-oProxyCommand=true:x", "out"], 2, "not the name of a host"),
        (["data", "gpu1:x", "-e", "./absent"], 1, "cannot run ./absent"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(copy, tmp_path, arguments, status, words):
    before, done = sorted(tmp_path.rglob("*")), copy(*arguments)
    assert done.returncode == status and words in done.stderr
    assert sorted(tmp_path.rglob("*")) == before
