"""`p2psync bench` between two machines. Its figures are bounded by the link here, and `bench/` holds them to more."""

import json
import shlex
import subprocess
import sys

import pytest

from netlab import Link
from tests.lab.ssh import Machines
from tests.lab.test_commands import start
from tests.support import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.heavy]

# The command, with legs of a third of their length.
BRIEF = "import p2psync._cli as c, p2psync._cli.bench.probe as p; p.LEGS.update(dict.fromkeys(p.LEGS, 2)); c.main()"


def bench(site, *args):
    process = site.spawn(sys.executable, "-c", BRIEF, "bench", "--json", *args, stdout=subprocess.PIPE)
    return json.loads(process.communicate()[0])


def test_a_home_learns_its_uplink_and_who_refuses_bbr_through_a_relay(lab):
    relay = start(lab.host("relay"), "relay")[1]
    other = lab.host("other", nat=["symmetric"], congestion="lock cubic")
    ticket = start(other, "bench", "--relay", relay, "--size", "4MB")[1]
    result = bench(lab.host("home", nat=["symmetric"], link=Link(4, 40, delay_ms=10)), ticket)
    assert (result["path"], result["remote_bbr"], result["plain_tcp_rate"]) == ("relayed", False, None)
    assert result["total_bytes"] == 4_000_000 and result["round_trip_ms"] >= 20
    assert 0 < result["upload_rate"] < 1.5 * 4e6 / 8 and result["upload_rate"] < result["download_rate"]
    assert result["seconds"]["upload"] > result["seconds"]["download"]


def test_a_host_with_only_ssh_is_measured_and_left_idle(internet):
    machines = Machines(internet)
    server = machines.rent("symmetric")
    result = bench(machines.home, f"{server.name}:", "-e", shlex.join(server.ssh), "--size", "1MB")
    assert result["path"] == "ssh" and True not in (result["local_bbr"], result["remote_bbr"])
    assert min(result["download_rate"], result["upload_rate"]) > 0 and result["download_loss"] is not None
    wait_until(machines.are_idle)
