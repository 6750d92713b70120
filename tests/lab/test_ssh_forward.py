"""A container whose only open port is SSH, through a real `ssh -L`."""

import subprocess

import pytest

from tests.lab.sites import require
from tests.support import wait_until

pytestmark = pytest.mark.lab

# The server reads authorized keys from root's home only, so it gets a private mount in place of that.
SERVER = 'mount --bind "$0" ~root && exec dropbear -F -E -s -r ~root/host_key -P ~root/pid -p 22'


@pytest.fixture
def forward(internet, tmp_path):
    """The container, and a home whose port 7000 leads to the container's."""
    require("ssh", "ssh-keygen", "dropbear", "dropbearkey")
    container, home = internet.site("symmetric", ports={41022: 22}), internet.site("symmetric")
    (tmp_path / ".ssh").mkdir(mode=0o700)
    home.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(key := tmp_path / "id"))
    key.with_suffix(".pub").rename(tmp_path / ".ssh" / "authorized_keys")
    container.run("dropbearkey", "-t", "ed25519", "-f", str(tmp_path / "host_key"))
    container.spawn("unshare", "--mount", "--propagation", "private", "sh", "-c", SERVER, str(tmp_path))
    wait_until(lambda: container.run("ss", "-Hltn", "sport = 22"))
    options = ["BatchMode=yes", "IdentityAgent=none", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
    login = ["-F", "none", "-i", str(key), *(f"-o{option}" for option in options), "-p", "41022"]
    home.spawn("ssh", *login, "-N", "-L", "7000:127.0.0.1:7000", container.public_ip, stdin=subprocess.DEVNULL)
    wait_until(lambda: home.run("ss", "-Hltn", "sport = 7000"))
    return container, home


def test_one_forward_carries_a_state_either_way(internet, forward):
    container, home = forward
    there = internet.donor(container, 2, listen="127.0.0.1:7000")
    assert internet.path_of(internet.node(home, listen=None).fetch(there.ticket)) == "direct"

    here = internet.donor(home, 3, listen=None)
    here.connect(there.ticket)
    assert internet.path_of(there.fetch(here.ticket)) == "reversed"
