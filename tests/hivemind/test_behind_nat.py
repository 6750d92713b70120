"""`p2psync relay --hivemind` and `install(behind_nat=True)`, behind the kernel's NAT."""

import json
import logging
import subprocess
import sys

import pytest

from tests.hivemind.homes import average_together, path_of_load, start_public_host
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
