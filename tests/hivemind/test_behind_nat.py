"""`p2psync relay --hivemind` and `install(behind_nat=True)`, behind the kernel's NAT."""

import contextlib
import json
import logging
import subprocess
import sys

import hivemind
import pytest
from hivemind.p2p import PeerID

from p2psync import SyncError
from p2psync.hivemind._libp2p.introduction import PROTOCOL
from tests.hivemind.homes import PAIR, average_together, start_public_host
from tests.hivemind.peer import Peer
from tests.lab.sites import bytes_sent
from tests.support import wait_until

pytestmark = pytest.mark.lab

SHAPES = [(1000, 1000)]
ON_RELAY = "stays on a relay"


@pytest.fixture
def make_pair(internet, make_peer):
    """A donor and a joiner, each at a site of its own."""

    def make_pair(initial_peers, nats, *, behind_nat=True, shapes=SHAPES, **options):
        run = f"run{len(internet.lab.hosts)}"
        pair = [make_peer(initial_peers, host=internet.site(*nat), behind_nat=behind_nat) for nat in nats]
        for seed, peer in enumerate(pair):
            peer.build("plain", run, seed=seed, shapes=shapes, **PAIR, **options)
        pair[1].await_donors(1)
        return pair

    return make_pair


def path_of_load(donor, joiner):
    assert joiner.load()[1] == donor.tensors()
    (source,) = joiner.report().sources
    return source.path


def paths_of_round(*pair):
    reports = average_together(*pair)
    assert [report.averaged_share for report in reports] == [1, 1]
    return {member.path for report in reports for member in report.members}


def test_each_pair_of_nats_gets_its_best_path_from_the_first_byte_and_a_relay_is_warned_of_once(internet, make_pair):
    public = internet.site(link=None)
    initial_peers = start_public_host(public)[1]["initial_peers"]
    for nats, load, rounds in [
        ((["cone"], ["cone"]), "punched", {"punched"}),
        ((["symmetric"], []), "reversed", {"direct", "reversed"}),
        ((["symmetric"], ["cone"]), "relayed", {"relayed"}),
    ]:
        before = bytes_sent(public)
        donor, joiner = make_pair(initial_peers, nats)
        assert path_of_load(donor, joiner) == load
        assert paths_of_round(donor, joiner) <= rounds and paths_of_round(donor, joiner) <= rounds
        warnings = [line for line in joiner.log("WARNING").splitlines() if ON_RELAY in line]
        assert [donor.id() in line for line in warnings] == [True] * (load == "relayed")
        assert (bytes_sent(public) - before > 2e6) == (load == "relayed")
        donor.close(), joiner.close()


def test_with_a_stock_bootstrap_peers_learn_their_address_and_punch(internet, make_peer, make_pair):
    public = internet.site(link=None)
    initial_peers = [address for address in make_peer(host=public).addresses() if public.ip in address]
    donor, joiner = make_pair(initial_peers, (["cone"], ["cone"]))
    assert path_of_load(donor, joiner) == "punched" and paths_of_round(donor, joiner) == {"punched"}
    assert "ends a circuit after 131.1 kB" in joiner.run(log_of_the_dhts_process)


async def warnings_logged(*_):
    (peer,) = [handler for handler in logging.getLogger("hivemind").handlers if isinstance(handler, Peer)]
    return peer.log("WARNING")


def log_of_the_dhts_process(peer):
    return peer.dht.run_coroutine(warnings_logged)


SHORT_CIRCUITS = """
from p2psync._cli import main
from p2psync.hivemind._libp2p import bootstrap

bootstrap._CIRCUITS["relayDataLimit"] = 5_000_000
main()
"""


def test_traffic_outlives_the_circuits_that_carry_it(internet, make_pair):
    command = [sys.executable, "-c", SHORT_CIRCUITS, "relay", "--hivemind", "--json"]
    printed = json.loads(internet.site(link=None).spawn(*command, stdout=subprocess.PIPE).stdout.readline())
    options = {"shapes": [(3000, 1000)], "node_options": {"relay": None, "compression": "off"}}
    donor, joiner = make_pair(printed["initial_peers"], (["symmetric"], ["symmetric"]), **options)
    assert path_of_load(donor, joiner) == "tunnel" and paths_of_round(donor, joiner) == {"tunnel"}
    assert joiner.log("WARNING").count(ON_RELAY) == 1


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
    assert [address.partition("/p2p/")[0] for address in printed["initial_peers"]] == [f"/ip4/{public.ip}/tcp/7101"]
    donor, joiner = make_pair(printed["initial_peers"], (["cone"], ["cone"]))
    process.kill()
    wait_until(lambda: not public.run("ss", "-Hltn"))
    process, again = start_public_host(public, *identity)
    assert again == printed
    wait_until(lambda: joiner.run(reaches, donor.id()), 90)
    assert path_of_load(donor, joiner) == "punched"
    process.terminate()
    assert process.wait() == 0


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
