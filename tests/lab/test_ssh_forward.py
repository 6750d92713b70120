"""A container whose only open port is SSH, through a real `ssh -L`."""

import subprocess

import pytest

from netlab import SshServer
from tests.lab.sites import require
from tests.support import wait_until

pytestmark = pytest.mark.lab


@pytest.fixture
def forward(internet):
    """The container, and a home whose port 7000 leads to the container's."""
    require("ssh", "sshd")
    container, home = internet.site("symmetric", ports={41022: 22}), internet.site("symmetric")
    server = SshServer(container, port=41022)
    home.spawn(*server.ssh, "-N", "-L", "7000:127.0.0.1:7000", server.name, stdin=subprocess.DEVNULL)
    wait_until(lambda: home.run("ss", "-Hltn", "sport = 7000"))
    return container, home


def test_one_forward_carries_a_state_either_way(internet, forward):
    container, home = forward
    there = internet.donor(container, 2, listen="127.0.0.1:7000")
    assert internet.path_of(internet.node(home, listen=None).fetch(there.ticket)) == "direct"

    here = internet.donor(home, 3, listen=None)
    here.connect(there.ticket)
    assert internet.path_of(there.fetch(here.ticket)) == "reversed"
