"""`relay` and `doctor`, as real commands on loopback."""

import json
import resource
import signal
import socket
import threading
from pathlib import Path

import pytest
import torch

from p2psync._cli import doctor
from p2psync._options import Settings
from p2psync._wire.ticket import parse_ticket
from tests.net.support import path_of

LOOPBACK = ("--listen", "127.0.0.1:0")


def test_a_relay_works_without_torch_and_keeps_its_ticket_across_a_restart(cli, make_node, joiner):
    first, ticket = cli.serve("--identity", "relay.json", command="relay")
    donor = make_node(listen=None, relay=ticket)
    donor.publish({"step": 1})
    assert path_of(joiner.fetch(donor.ticket)) == "relayed"
    assert "libtorch" not in Path(f"/proc/{first.pid}/maps").read_text()

    first.send_signal(signal.SIGTERM)
    out, err = first.communicate()
    assert (first.returncode, out) == (0, "") and ticket not in err
    _, line = cli.serve("--identity", "relay.json", "--json", command="relay")
    assert json.loads(line)["ticket"] == ticket
    assert joiner.fetch(donor.ticket).state == {"step": 1}


def test_a_relay_says_when_it_may_not_open_enough_files(cli):
    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    assert "--max-peers" in cli.fails("relay", *LOOPBACK, code=2, preexec_fn=restrict)


def test_the_doctor_reports_each_path_as_json_and_keeps_secrets(cli, make_node):
    _, relay = cli.serve(command="relay")
    donor = make_node(listen=None, relay=relay)
    done = cli.run("doctor", donor.ticket, "--relay", relay, *LOOPBACK, "--json")
    report = json.loads(done.stdout)
    checks = {check["check"]: check for check in report["checks"]}
    assert report["ok"] and checks["relayed"]["round_trip_ms"] > 0
    expected = {"relay": "yes", "direct": "no", "reversed": "yes", "nat": "not checked", "reachable": "not checked"}
    assert {name: checks[name]["status"] for name in expected} == expected
    assert checks["cuda"]["status"] == ("yes" if torch.cuda.is_available() else "not checked")
    assert all(check["remedy"] for check in checks.values() if check["status"] != "yes")
    assert not any(secret in done.stdout + done.stderr for secret in (donor.ticket, donor.key, relay))


def test_the_doctor_names_the_service_at_an_address_and_fails(cli):
    def greet():
        for _ in range(3):
            with server.accept()[0] as connection:
                connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
                connection.recv(1000)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=greet, daemon=True).start()
        done = cli.run("doctor", f"127.0.0.1:{server.getsockname()[1]}", *LOOPBACK, code=1)
    assert "is an SSH server" in done.stdout and "Remedy: " in done.stdout


@pytest.mark.parametrize(("key", "status"), [(None, "yes"), ("ab" * 32, "no")])
def test_a_node_that_wants_a_key_counts_as_reached_unless_one_was_given(donor, key, status):
    findings = doctor.check_network(Settings(listen=None, key=key), parse_ticket(donor.addresses[0]))
    assert [found.status for found in findings if found.check == "direct"] == [status]


@pytest.mark.parametrize(
    ("allowed", "mode", "status", "advises_sysctl"),
    [(True, 0o644, "yes", False), (False, 0o644, "no", True), (False, 0o444, "no", False)],
    ids=["allowed", "a host", "a container"],
)
def test_the_doctor_says_how_to_allow_bbr_where_that_can_be_done(
    monkeypatch, tmp_path, allowed, mode, status, advises_sysctl
):
    (setting := tmp_path / "setting").touch()
    setting.chmod(mode)
    monkeypatch.setattr("p2psync._net.doctor._ALLOWED", str(setting))
    monkeypatch.setattr("p2psync._net.doctor.tune", lambda sock: allowed)
    (bbr,) = [found for found in doctor.check_network(Settings(listen=None), None) if found.check == "bbr"]
    assert (bbr.status, "sysctl" in (bbr.remedy or "")) == (status, advises_sysctl)
