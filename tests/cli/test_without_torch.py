"""The commands on a machine that has no torch."""

import filecmp
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support import without_torch

NAMES = ["model.safetensors", "optimizer.pt", "train.jsonl"]


@pytest.fixture
def box(tmp_path):
    """The variables of that machine, which has a checkpoint."""
    (model := tmp_path / "model").mkdir()
    save_file({"weight": torch.randn(600, 600).bfloat16()}, model / NAMES[0])
    torch.save({"state": torch.randn(300_000), "size": torch.Size([2])}, model / NAMES[1])
    (model / NAMES[2]).write_text('{"text": "a"}\n')
    return without_torch(tmp_path / "modules")


def test_copy_serve_and_fetch_move_a_checkpoint_without_trying_to_import_torch(cli, box, tmp_path):
    (ssh := tmp_path / "here").write_text('#!/bin/sh\n[ "$1" != -G ] && shift && exec sh -c "$*"')
    ssh.chmod(0o755)
    far = "-e", ssh, "--remote-command", f"{sys.executable} -m p2psync"
    cli.run("copy", *far, "model", "localhost:copied", env=box)
    _, ticket = cli.serve("copied", env=box)
    cli.run("fetch", ticket, "--trust", "-o", "fetched", env=box)
    assert filecmp.cmpfiles(tmp_path / "model", tmp_path / "fetched", NAMES, shallow=False)[0] == NAMES
    assert not (tmp_path / "modules" / "attempted").exists()


def test_what_needs_torch_names_the_line_to_run_and_writes_nothing(cli, box, tmp_path):
    _, ticket = cli.serve(f"model/{NAMES[0]}")
    for command in (["fetch", ticket, "-o", "weights.pt"], ["run", "-m", "train"], ["bench", "--device", "cuda"]):
        assert "Install it with: pip install torch" in cli.fails(*command, env=box)
    assert not (tmp_path / "weights.pt").exists()
