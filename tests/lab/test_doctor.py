"""What the doctor finds at each kind of site."""

import socket
import threading

import pytest

from p2psync._cli.doctor import check_network
from p2psync._options import Settings
from p2psync._wire.ticket import parse_ticket

pytestmark = pytest.mark.lab


def examine(site, peer=None, **options):
    with site.entered():
        findings = check_network(Settings(stall_timeout=2, **options), peer and parse_ticket(peer))
    assert all(finding.remedy for finding in findings if finding.status != "yes")
    return {finding.check: finding for finding in findings}


@pytest.mark.parametrize(
    ("nat", "relays", "kind", "reachable"),
    [([], 1, "none", "yes"), (["cone"], 1, "cone", "no"), (["symmetric"], 1, "port-changing", "no"),
     (["cone", "symmetric"], 2, "symmetric", "no")],
)  # fmt: skip
def test_it_names_the_kind_of_nat(internet, nat, relays, kind, reachable):
    site = internet.site(*nat, rst=True, link=None)
    found = examine(site, relay=[internet.relay().ticket for _ in range(relays)])
    assert found["nat"].facts == {"kind": kind, "outside_host": site.public_ip}
    assert found["reachable"].status == reachable


def test_without_a_relay_it_claims_nothing_about_the_outside(internet):
    found = examine(internet.site("symmetric", link=None))
    assert {found[check].status for check in ("nat", "reachable", "port mapping", "paths")} == {"not checked"}


def test_it_says_what_answers_at_an_announced_port(internet):
    relay, container = internet.relay(), internet.site("cone", ports={41234: 7000, 41022: 22}, link=None)

    def announcing(address):
        return examine(container, relay=relay.ticket, listen=":7000", announce=address)["reachable"]

    with container.entered():
        sshd = socket.create_server(("", 22))

    def greet():
        for _ in range(3):
            with sshd.accept()[0] as connection:
                connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
                connection.recv(1000)

    with sshd:
        threading.Thread(target=greet, daemon=True).start()
        wrong = announcing(f"{container.public_ip}:41022")
    assert wrong.status == "no" and "is an SSH server" in wrong.detail
    assert announcing(f"{container.public_ip}:41234").status == "yes"
    assert announcing(f"{relay.site.ip}:7100").status == "not checked"

    running = internet.node(container, listen=":7000", announce=f"{container.public_ip}:41234")
    found = examine(container, running.ticket, relay=relay.ticket)["reachable"]
    assert (found.status, found.facts["address"]) == ("yes", f"{container.public_ip}:41234")


def test_it_tries_each_path_and_times_those_that_work(internet):
    donor = internet.node(internet.site("cone"), relay=internet.relay().ticket)
    found = examine(internet.site("cone"), donor.ticket)
    statuses = {path: found[path].status for path in ("direct", "reversed", "punched", "relayed")}
    assert statuses == {"direct": "no", "reversed": "no", "punched": "yes", "relayed": "yes"}
    assert min(found[path].facts["round_trip_ms"] for path in ("punched", "relayed")) >= 40
    assert found["nat"].facts["kind"] == "cone"


@pytest.mark.usefixtures("miniupnpd")
def test_it_checks_a_mapping_from_outside(internet):
    found = examine(internet.site("cone", upnp=True), relay=internet.relay().ticket, port_mapping=True)
    assert found["port mapping"].facts["address"] == found["reachable"].facts["address"]
    assert found["port mapping"].status == found["reachable"].status == "yes"
