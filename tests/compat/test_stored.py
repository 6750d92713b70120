"""What each release stored opens whole."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from p2psync._store.files.hash_cache import KEY_BYTES, HashCache
from p2psync._wire.ticket import format_ticket, parse_ticket
from tests.compat.stored import MIB, RELEASES, save_checkpoint, unpack, weights
from tests.support import assert_same

since_watching = pytest.mark.parametrize("stored", ["5186d99"], indirect=True)


@pytest.fixture(params=["567e920", "5186d99"])
def stored(request, tmp_path):
    unpack(RELEASES / f"{request.param}.tar.xz", tmp_path)
    return tmp_path


def moved(old, new):
    """The stored ticket, for another machine on which its port may be taken."""
    now = parse_ticket(new)
    return format_ticket(replace(parse_ticket(old.read_text()), addresses=now.addresses, host=now.host))


def test_an_identity_file_keeps_its_ticket_valid(stored, make_node, joiner):
    before = (stored / "node.json").read_bytes()
    donor = make_node(identity=stored / "node.json")
    donor.publish({"step": 1})
    assert joiner.fetch(moved(stored / "node.ticket", donor.ticket)).state == {"step": 1}
    assert (stored / "node.json").read_bytes() == before
    assert parse_ticket((stored / "node.ticket").read_text()).addresses[0].port == json.loads(before)["port"]


def test_a_relays_identity_file_keeps_its_ticket_valid(stored, cli, make_node, joiner):
    _, ticket = cli.serve("--identity", "relay.json", command="relay")
    donor = make_node(listen=None, relay=moved(stored / "relay.ticket", ticket))
    donor.publish({"step": 1})
    assert joiner.fetch(donor.ticket).state == {"step": 1}


@pytest.mark.parametrize(("cache", "least"), [("finished", 8 * MIB), ("unfinished", MIB)])
def test_a_cache_is_reused(stored, donor, make_node, cache, least):
    donor.publish(weights())
    got = make_node(listen=None, cache_dir=stored / cache).fetch(donor.ticket)
    assert_same(got.state, weights())
    assert got.report.reused_bytes >= least


@since_watching
def test_a_hash_cache_gives_its_hashes(stored, monkeypatch):
    """Its keys hold inodes, so it cannot be used with a copy of the files."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored / "xdg"))
    [file] = (stored / "xdg/p2psync/hashes-v1").iterdir()
    first = file.read_bytes()[len(b"p2psync hashes 1") :]
    HashCache(stored).add({bytes(KEY_BYTES): bytes(32)})
    file.replace(*set(file.parent.iterdir()) - {file})
    assert HashCache(stored).get(first[:KEY_BYTES]) == first[KEY_BYTES : KEY_BYTES + 32]


@pytest.mark.heavy
def test_an_unfinished_fetch_resumes(stored, cli):
    save_checkpoint(stored / "model", 5)
    _, ticket = cli.serve("model")
    assert json.loads(cli.run("fetch", ticket, "-o", "half", "--json").stdout)["reused_bytes"] >= MIB
    assert_same(load_file(stored / "half/model.safetensors"), weights(5))


@pytest.mark.heavy
@since_watching
def test_a_backup_goes_on_without_force(stored, cli):
    save_checkpoint(stored / "run/checkpoint-6", 6)
    _, ticket = cli.serve("run", "--watch")
    fetch = cli.start("fetch", ticket, "--follow", "--json", "-o", "backup")
    assert fetch.stdout.readline(), fetch.stderr.read()
    assert_same(load_file(stored / "backup/model.safetensors"), weights(6))
