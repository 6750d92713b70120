"""Between hosts, behind the kernel's NAT."""

import pytest

pytestmark = pytest.mark.lab

SHAPES = [(2000, 1000)]


@pytest.mark.parametrize(
    ("site", "path"),
    [({}, "direct"), ({"nat": ["symmetric"], "ports": {4001: 4001}}, "tunnel")],
    ids=["public donor", "only libp2p's port is forwarded"],
)
def test_a_client_behind_nat_loads_wherever_hivemind_connects(lab, make_peer, run, site, path):
    cloud, home = lab.host("cloud", **site), lab.host("home", nat=["symmetric"])
    address = f"/ip4/{cloud.public_ip}/tcp/4001"
    donor = make_peer(host=cloud, announce_maddrs=[address])
    joiner = make_peer([f"{address}/p2p/{donor.id()}"], host=home, client_mode=True, no_listen=True, host_maddrs=None)
    donor.build("state", run, shapes=SHAPES)
    donor.step(2)
    joiner.build("state", run, shapes=SHAPES, seed=1)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state()
    assert [source.path for source in joiner.report().sources] == [path]
    assert len(donor.listening()) == 1 and joiner.listening() == []
