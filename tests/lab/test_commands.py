"""The recipes of docs/networking.md, as real commands."""

import filecmp
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

pytestmark = pytest.mark.lab

FILES = ["config.json", "model.safetensors"]


def start(site, *args):
    """The process, and the first line that it printed."""
    process = site.spawn(sys.executable, "-m", "p2psync", *map(str, args), stdout=subprocess.PIPE, text=True)
    return process, process.stdout.readline().strip()


def test_one_donor_serves_a_container_that_waits_and_a_joiner_through_a_relay(internet, tmp_path):
    (model := tmp_path / "model").mkdir()
    save_file({"weight": torch.randn(500_000)}, model / "model.safetensors")
    (model / "config.json").write_text("{}")
    container, home = internet.site("symmetric", ports={41234: 7000}), internet.site("cone", "symmetric")

    reachable = "--listen", ":7000", "--announce", f"{container.public_ip}:41234"
    receiver, line = start(container, "fetch", *reachable, "-o", tmp_path / "out", "--json", "--no-reseed")
    (tmp_path / "relay.ticket").write_text(start(internet.site(), "relay")[1])
    follower = internet.node(internet.site("symmetric"))
    options = "--relay", tmp_path / "relay.ticket", "--compression", "off", "--upload-limit", "1MB"
    donor, ticket = start(home, "serve", model, "--to", line, *options)
    versions = follower.follow(ticket)
    assert [source.path for source in next(versions).report.sources] == ["relayed"]
    assert json.loads(receiver.stdout.readline())["path"] == "reversed"
    assert receiver.wait() == 0
    assert filecmp.cmpfiles(model, tmp_path / "out", FILES, shallow=False)[0] == FILES

    with pytest.raises(subprocess.TimeoutExpired):  # the joiner is still connected
        donor.wait(1.5)
    versions.close()
    assert donor.wait(30) == 0
