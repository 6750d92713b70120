"""What the release stored opens whole."""

import json

import pytest

from tests.support import MIB, assert_same, noise

pytestmark = pytest.mark.heavy


def test_an_identity_file_keeps_its_old_ticket_valid(process, tmp_path):
    old, new = process("old"), process("new")
    ticket = old.open_node(identity=tmp_path / "identity")
    old.call("close")
    stored = (tmp_path / "identity").read_bytes()
    assert new.open_node(identity=tmp_path / "identity") == ticket
    assert (tmp_path / "identity").read_bytes() == stored
    new.call("publish", {"step": 1})
    for joiner in (old, new):
        joiner.open_node("joiner")
        assert joiner.fetch(ticket, "joiner")["state"] == {"step": 1}


def test_a_relays_identity_file_keeps_its_old_ticket_valid(process, cli, builds):
    old, ticket = cli.serve("--identity", "relay.json", command="relay", env=builds["old"].environment())
    old.terminate()
    old.wait()
    _, line = cli.serve("--identity", "relay.json", "--json", command="relay")
    assert json.loads(line)["ticket"] == ticket


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "broken off"])
def test_a_cache_is_reused(process, tmp_path, finished):
    old, new = process("old"), process("new")
    ticket = new.open_node("donor", upload_limit=16 * MIB)
    new.call("publish", state := noise(32), label="donor")
    old.open_node(cache_dir=tmp_path)
    old.fetch(ticket) if finished else old.fetch_part(ticket, 8 * MIB)
    old.call("close")
    new.open_node(cache_dir=tmp_path)
    got = new.fetch(ticket)
    assert_same(got["state"], state)
    assert got["reused_bytes"] >= (32 if finished else 8) * MIB
