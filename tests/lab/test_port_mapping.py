"""Port mapping, against miniupnpd on the site's router."""

import subprocess
import sys

import miniupnpc
import pytest

from netlab.router import start_miniupnpd
from p2psync._net.nat import port_mapping as keeper
from p2psync._net.nat.pcp import NatPmp, Pcp
from p2psync._net.nat.upnp import Upnp
from tests.support import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("miniupnpd")]


def forwards(site):
    return site.routers[0].run("nft", "list", "chain", "inet", "filter", "prerouting_miniupnpd").count("dnat")


def restart_router(site):
    (router,) = site.routers
    (daemon,) = [process for process in router.processes if "miniupnpd" in process.args and router.ns in process.args]
    daemon.kill()
    daemon.wait()
    router.nft("flush chain inet filter prerouting_miniupnpd")
    start_miniupnpd(router, site.lab.dir)


@pytest.mark.parametrize("protocol", [Pcp, NatPmp, Upnp])
def test_a_mapping_admits_a_joiner_is_renewed_and_goes_with_the_node(internet, monkeypatch, protocol):
    monkeypatch.setattr(keeper, "PROTOCOLS", [protocol])
    monkeypatch.setattr(keeper, "RENEW_S", 0.5)
    home = internet.site("cone", upnp=True)
    donor = internet.donor(home, 1, port_mapping=True)
    assert internet.path_of(internet.node(internet.site("symmetric")).fetch(donor.ticket)) == "direct"
    wait_until(lambda: forwards(home) == 1, 10)  # miniupnpd renews a rule by deleting and adding it

    restart_router(home)
    wait_until(lambda: forwards(home) == 1, 10)
    donor.close()
    assert forwards(home) == 0


@pytest.mark.parametrize("protocol", [Pcp, NatPmp, Upnp])
def test_another_outside_port_is_taken_if_ours_is_mapped_already(internet, monkeypatch, protocol):
    monkeypatch.setattr(keeper, "PROTOCOLS", [protocol])
    home = internet.site("cone", upnp=True)
    with home.entered():
        neighbour = NatPmp(7001, b"")
        neighbour._outside_port = 7000
        assert neighbour.request(600)[0].port == 7000
    donor = internet.donor(home, 1, listen=":7000", port_mapping=True)
    assert internet.path_of(internet.node(internet.site()).fetch(donor.ticket)) == "direct"


def test_a_passing_upnp_error_neither_moves_the_port_nor_leaves_a_mapping(internet, monkeypatch):
    real, faults, granted = miniupnpc.UPnP, [], []

    class Flaky:
        def __init__(self):
            self._real = real(discoverdelay=500)

        def __getattr__(self, name):
            return getattr(self._real, name)

        def addportmapping(self, port, *rest):
            if faults:
                raise Exception(faults.pop())
            self._real.addportmapping(port, *rest)
            granted.append(port)

    monkeypatch.setattr(miniupnpc, "UPnP", Flaky)
    monkeypatch.setattr(keeper, "PROTOCOLS", [Upnp, NatPmp])
    monkeypatch.setattr(keeper, "RENEW_S", 0.5)
    home = internet.site("cone", upnp=True)
    faults += ["Action Failed"]
    node = internet.node(home, listen=":7000", port_mapping=True)
    wait_until(lambda: granted)
    faults += ["Action Failed"] * 7  # more than one renewal tries
    wait_until(lambda: not faults)
    renewals = len(granted)
    wait_until(lambda: len(granted) > renewals)
    assert set(granted) == {7000} and f"{home.public_ip}:7000" in node.addresses and forwards(home) == 1
    node.close()
    assert forwards(home) == 0


def test_a_router_without_upnp_is_not_called_a_success(internet, caplog):
    internet.node(internet.site("cone"), port_mapping=True)
    wait_until(lambda: "cannot map" in caplog.text)
    assert "UPnP: no router answered" in caplog.text and "Success" not in caplog.text


MAP_BY_PCP = """
import trio
from p2psync._net.nat import pcp, port_mapping
from p2psync._net.network import Network
from p2psync._options import Settings

async def main():
    keeper = Network(Settings(listen=":7000", port_mapping=True)).mapping
    async with trio.open_nursery() as nursery:
        nursery.start_soon(keeper.run)
        await keeper.tried.wait()
        print(keeper.address, keeper.problem, flush=True)

port_mapping.PROTOCOLS = [pcp.Pcp]
trio.run(main)
"""


def test_a_restart_after_sigkill_takes_over_its_pcp_mapping(internet):
    home = internet.site("cone", upnp=True)
    for _ in range(2):
        with home.spawn(sys.executable, "-c", MAP_BY_PCP, stdout=subprocess.PIPE, text=True) as process:
            line = process.stdout.readline()
            process.kill()
        assert line.split() == [f"{home.public_ip}:7000", "None"] and forwards(home) == 1


def test_the_router_is_left_alone_by_default(internet):
    home = internet.site("cone", upnp=True)
    assert not any(home.public_ip in address for address in internet.node(home).addresses)
    assert forwards(home) == 0


def test_behind_carrier_grade_nat_the_node_starts_and_says_why_it_has_no_mapping(internet, caplog):
    home = internet.site("cone", "symmetric", upnp=True)
    node = internet.node(home, port_mapping=True)
    wait_until(lambda: "cannot map" in caplog.text)
    assert all(word in caplog.text for word in ("PCP", "NAT-PMP", "UPnP", "carrier-grade"))
    assert [address.rpartition(":")[0] for address in node.addresses] == ["127.0.0.1", home.ip]


def test_a_program_that_never_closes_its_node_leaves_no_mapping(internet):
    home = internet.site("cone", upnp=True)
    program = "import p2psync; print(p2psync.Node(listen=':7000', port_mapping=True).addresses)"
    assert f"{home.public_ip}:7000" in home.run(sys.executable, "-c", program)
    assert forwards(home) == 0


@pytest.mark.parametrize(
    ("nat", "upnp", "cause"), [(["cone"], False, "PCP: "), (["cone", "cone"], True, "")], ids=["no UPnP", "carrier"]
)
def test_a_relay_that_can_open_no_port_prints_no_ticket_and_names_the_remedy(internet, nat, upnp, cause):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    relay = internet.site(*nat, upnp=upnp).spawn(sys.executable, "-m", "p2psync", "relay", "--port-mapping", **pipes)
    printed, said = relay.communicate(timeout=60)
    assert (relay.returncode, printed) == (1, "") and "keeps trying" not in said
    assert f"no port could be opened to the internet: {cause}" in said and "If neither can" in said


def test_a_relay_without_a_public_address_says_so(internet):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    relay = internet.site("cone").spawn(sys.executable, "-m", "p2psync", "relay", "--listen", "7100", **pipes)
    assert "Relaying at" in relay.stderr.readline() and "knows no public address" in relay.stderr.readline()
