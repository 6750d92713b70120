"""What the keeper makes of a router's answers. miniupnpd gives none of these, so the lab cannot."""

import pytest

from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.nat import port_mapping
from p2psync._net.nat.mapping import Mapper, MappingError
from p2psync._wire.address import Address


class Router(Mapper):
    name = "a protocol"

    def __init__(self, host, lifetime=600):
        self.answer, self.removed = (Address(host, 7000), lifetime), False

    def request(self, lifetime):
        if self.answer is None:
            raise MappingError("it did not answer")
        return self.answer

    def remove(self):
        self.removed = True


@pytest.fixture
def keep(monkeypatch):
    def keep(router):
        monkeypatch.setattr(port_mapping, "PROTOCOLS", [lambda port, secret: router])
        local = LocalAddresses(None, ())
        return port_mapping.MappingKeeper(local, b""), local

    return keep


@pytest.mark.parametrize(
    ("host", "warnings", "in_ticket"), [("11.99.0.2", 0, True), ("100.64.3.2", 1, False), ("192.168.1.2", 1, True)]
)
def test_an_outside_address_behind_another_nat_is_warned_of_once(keep, caplog, host, warnings, in_ticket):
    keeper, local = keep(Router(host))
    keeper._renew(), keeper._renew()
    assert caplog.text.count("Behind carrier-grade NAT, use a relay") == warnings
    assert local.addresses == ((Address(host, 7000),) if in_ticket else ())


def test_a_mapping_that_has_lapsed_leaves_the_ticket(keep, caplog):
    keeper, local = keep(router := Router("11.99.0.2", lifetime=0))
    keeper._renew()
    assert local.addresses
    router.answer = None
    keeper._renew()
    assert local.addresses == () and router.removed and "cannot map its port" in caplog.text
