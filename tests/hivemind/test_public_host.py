"""`p2psync relay --hivemind` when it is missing, restarted or broken."""

import contextlib
import sys

import hivemind
import psutil
import pytest
from hivemind.p2p import PeerID

from p2psync import SyncError
from p2psync.hivemind._libp2p.introduction import PROTOCOL, RELAY_PROTOCOL
from tests.hivemind.homes import path_of_load, start_public_host
from tests.support import wait_until

pytestmark = pytest.mark.lab


def test_without_the_set_up_the_error_and_the_doctor_name_it(internet, make_pair):
    initial_peers = start_public_host(internet.site(link=None))[1]["initial_peers"]
    _, joiner = make_pair(initial_peers, (["cone"], ["cone"]), behind_nat=False)
    assert joiner.load() is None
    doctor = internet.site("cone").run(sys.executable, "-m", "p2psync", "doctor")
    for text in (joiner.log("ERROR"), doctor):
        assert "p2psync relay --hivemind" in text and "install(behind_nat=True)" in text


def reaches(peer, other):
    endpoint = peer.averager._endpoint
    protocol = peer.averager._get_handle_name(peer.averager.prefix, PROTOCOL)
    with contextlib.suppress(SyncError):
        return bool(endpoint.run(lambda: endpoint.introduce(PeerID.from_base58(other), protocol)))


def test_a_public_host_that_was_killed_comes_back_the_same_and_peers_return_to_it(internet, make_pair, tmp_path):
    public, identity = internet.site(link=None), ("--identity", str(tmp_path / "relay.json"))
    process, printed = start_public_host(public, *identity)
    assert [address.partition("/p2p/")[0] for address in printed["initial_peers"]] == [f"/ip4/{public.ip}/tcp/7100"]
    donor, joiner = make_pair(printed["initial_peers"], (["cone"], ["cone"]))
    assert joiner.is_left_to_close(printed["initial_peers"][0].rpartition("/")[2], RELAY_PROTOCOL, of_relay=True)
    process.kill()
    wait_until(lambda: not public.run("ss", "-Hltn"))
    process, again = start_public_host(public, *identity)
    assert again == printed
    wait_until(lambda: joiner.run(reaches, donor.id()), 90)
    assert path_of_load(donor, joiner) == "punched"
    process.terminate()
    assert process.wait() == 0


def test_a_relay_whose_daemon_dies_says_so_and_fails(lab):
    process, _ = start_public_host(lab.namespace("alone"))
    (daemon,) = psutil.Process(process.pid).children()
    daemon.kill()
    assert process.wait(60) == 1


def visible_addresses(peer, **options):
    dht = hivemind.DHT(start=True, initial_peers=peer.dht.initial_peers, **options)
    with contextlib.ExitStack() as stack:
        stack.callback(dht.shutdown)
        return [str(address) for address in dht.get_visible_maddrs()]


def test_explicit_arguments_win(lab, make_peer):
    host = lab.namespace("alone")
    peer = make_peer(make_peer(host=host).addresses(), host=host, behind_nat=True, host_maddrs=None)
    assert all("/p2p-circuit/" in address for address in peer.run(visible_addresses, announce_maddrs=None))
    (announced,) = peer.run(visible_addresses, announce_maddrs=["/ip4/127.0.0.1/tcp/4321"])
    assert announced.startswith("/ip4/127.0.0.1/tcp/4321/p2p/")
