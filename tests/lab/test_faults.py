"""Faults that no packet announces, and that a fetch has to get over by itself."""

import time

import pytest

from tests.net.support import Transfer
from tests.support import MIB

pytestmark = pytest.mark.lab

SIZE = 16
# Keepalives scale with it, so these tests need not wait for the default's.
STALL = 12


class Pair:
    """A donor and a joiner, at sites that lead to this path."""

    def __init__(self, internet, path, size=SIZE):
        donor_nat, joiner_nat = {
            "direct": ([], ["cone"]),
            "reversed": (["symmetric"], []),
            "punched": (["cone"], ["cone"]),
            "relayed": (["symmetric"], ["symmetric"]),
        }[path]
        relay = internet.relay().ticket if path in ("punched", "relayed") else None
        self.home, self.away = internet.site(*donor_nat), internet.site(*joiner_nat)
        self.donor = internet.donor(self.home, size, relay=relay, stall_timeout=STALL)
        self.joiner = internet.node(self.away, stall_timeout=STALL)
        if path == "reversed":
            self.donor.connect(self.joiner.ticket)

    def under_way(self):
        transfer = Transfer(self.joiner, self.donor.ticket)
        transfer.reach(SIZE * MIB / 2)
        return transfer


@pytest.mark.parametrize("path", ["direct", "punched", "relayed"])
def test_routers_may_forget_their_mappings(internet, path):
    pair = Pair(internet, path)
    transfer = pair.under_way()
    pair.home.forget_mappings()
    pair.away.forget_mappings()
    internet.path_of(transfer.result())


@pytest.mark.parametrize("path", ["reversed", "relayed"])
def test_a_donor_is_reached_just_after_its_idle_connection_expired(internet, path):
    pair = Pair(internet, path, size=1)
    pair.home.expire_idle_after(1)
    time.sleep(3.3)  # past a keepalive, which starts the short timer, and past that timer
    assert internet.path_of(pair.joiner.fetch(pair.donor.ticket)) == path


def test_a_blackout_may_outlast_the_donors_registration(internet):
    pair = Pair(internet, "relayed")
    transfer = pair.under_way()
    with pair.home.blackhole():
        time.sleep(5)
    assert internet.path_of(transfer.result()) == "relayed"


@pytest.mark.parametrize("path", ["reversed", "punched"])
def test_the_donors_public_address_may_change(internet, path):
    pair = Pair(internet, path)
    transfer = pair.under_way()
    old, new = pair.home.public_ip, pair.home.public_ip.rpartition(".")[0] + ".200"
    pair.home.routers[-1].iproute(f"addr add {new}/32 dev wan", f"addr del {old}/32 dev wan")
    internet.lab.internet.iproute(f"route add {new} dev {pair.home.port}", f"route del {old}")
    internet.path_of(transfer.result())


@pytest.mark.parametrize("path", ["direct", "reversed", "relayed"])
def test_a_path_mtu_black_hole_is_dialled_around(internet, path):
    pair = Pair(internet, path, size=2)
    with pair.home.blackhole(above_bytes=1300):
        assert internet.path_of(pair.joiner.fetch(pair.donor.ticket)) == path
