"""The lab does what other tests count on."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from netlab import Link

ROOT = Path(__file__).parents[2]
# Only ever waited out where nothing can arrive.
SILENCE_S = 0.3


@contextlib.contextmanager
def listening(host, port):
    with host.entered():
        listener = socket.create_server(("", port))
    with listener:
        yield listener


def dial(host, address, timeout=None):
    with host.entered():
        return socket.create_connection(address, timeout)


@pytest.mark.lab
def test_nat_translates_outward_and_admits_only_forwarded_ports(lab):
    inside, outside = lab.host("inside", nat=["cone"], ports={41234: 7000}), lab.host("outside")
    with listening(outside, 7000) as listener, dial(inside, (outside.ip, 7000)):
        connection, (seen_as, _) = listener.accept()
        connection.close()
    assert seen_as == inside.public_ip != inside.ip
    with listening(inside, 7000):
        dial(outside, (inside.public_ip, 41234)).close()
        with pytest.raises(TimeoutError):
            dial(outside, (inside.public_ip, 7000), SILENCE_S)


@pytest.mark.lab
def test_loss_and_blackouts_drop_packets_until_they_end(lab):
    near, far = lab.host("near", link=Link(loss=1)), lab.host("far")
    with listening(far, 7000):
        with pytest.raises(TimeoutError):
            dial(near, (far.ip, 7000), SILENCE_S)
        near.shape(Link())
        dial(near, (far.ip, 7000)).close()
        with far.blackhole(), pytest.raises(TimeoutError):
            dial(near, (far.ip, 7000), SILENCE_S)
        dial(near, (far.ip, 7000)).close()


@pytest.mark.lab
def test_a_killed_owner_leaves_no_namespace(lab_is_available):
    script = "import netlab, os\nwith netlab.Lab() as lab: print(lab.prefix, flush=True); os.kill(os.getpid(), 9)"
    # The janitor shares the pipe, so this returns only once that has ended too.
    prefix = subprocess.run([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
    assert prefix.startswith("lab")
    assert list(Path("/run/netns").glob(f"{prefix.strip()}*")) == []


@pytest.mark.parametrize(("required", "outcome"), [("", "1 skipped"), ("1", "1 error")])
def test_a_missing_lab_skips_unless_it_is_required(required, outcome):
    test = f"{__file__}::test_a_killed_owner_leaves_no_namespace"
    env = os.environ | {"PATH": "/nowhere", "P2PSYNC_REQUIRE_LAB": required}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rsE", test]
    out = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True).stdout
    assert outcome in out and "the network lab needs" in out
