"""`p2psync relay --hivemind` and `install(behind_nat=True)`, behind the kernel's NAT."""

import asyncio
import json
import logging
import subprocess
import sys

import hivemind
import pytest
from hivemind.p2p import P2P, P2PDaemonError

from p2psync.hivemind._libp2p import circuits
from tests.hivemind.homes import PAIR, average_together, path_of_load, start_public_host
from tests.hivemind.peer import Peer
from tests.lab.sites import bytes_sent

pytestmark = pytest.mark.lab

ON_RELAY = "stays on a relay"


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


def test_one_port_forwarded_by_hand_serves_both_homes_and_is_no_detour(internet, make_peer):
    alice, bob = internet.site("cone", ports={41234: 7100}), internet.site("cone")
    initial_peers = start_public_host(alice, "--announce", f"{alice.public_ip}:41234")[1]["initial_peers"]
    pair = [make_peer(initial_peers, host=home, behind_nat=True) for home in (alice, bob)]
    for seed, peer in enumerate(pair):
        peer.build("plain", "run", seed=seed, shapes=[(1000, 1000)], **PAIR)
    for donor, joiner in (pair, pair[::-1]):
        joiner.await_donors(1)
        assert path_of_load(donor, joiner) == "relayed"
    assert paths_of_round(*pair) == {"relayed"}
    assert not any(ON_RELAY in peer.log("WARNING") for peer in pair)

    # More peers than the daemon lets one address reserve circuits for, as after restarts of a trainer.
    assert pair[1].run(reserve_often, initial_peers, 9)
    alice.routers[0].nft("flush chain inet filter prerouting")
    assert "none of the initial_peers answered" in pair[1].run(error_of_a_new_dht, initial_peers)


def reserve_often(peer, initial_peers, count):
    async def reserve_all():
        for _ in range(count):
            p2p = await P2P.create(initial_peers[:1], dht_mode="client", nat_port_map=False)
            await circuits.reserve(p2p, circuits.peer_in(initial_peers[0]))
            await p2p.shutdown()
        return True

    return asyncio.run(reserve_all())


def error_of_a_new_dht(peer, initial_peers):
    with pytest.raises(P2PDaemonError) as caught:
        hivemind.DHT(start=True, initial_peers=initial_peers, startup_timeout=2)
    return str(caught.value)


def test_peers_that_decline_the_relay_still_learn_their_address_and_punch(internet, make_pair):
    initial_peers = start_public_host(internet.site(link=None))[1]["initial_peers"]
    donor, joiner = make_pair(initial_peers, (["cone"], ["cone"]), node_options={"relay": None})
    assert path_of_load(donor, joiner) == "punched"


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
