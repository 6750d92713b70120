"""`serve --to` exits with 0 only after delivery."""

import json
import signal

import pytest
import torch
from safetensors.torch import save_file

from p2psync import NotAuthorizedError, StalledError, SyncError
from p2psync._cli import handover
from tests.support import noise

LOOPBACK = ("--listen", "127.0.0.1:0")


def wait_to_hear(process, words):
    assert any(words in line for line in process.stderr)


@pytest.mark.heavy
def test_the_donor_learns_of_a_refusal(cli):
    torch.save({"weights": torch.ones(3), "code": json.JSONDecoder}, cli.folder / "run.pt")
    fetch, ticket = cli.serve("-o", "copy.pt", "--identity", "keys.json", command="fetch")
    done = cli.run("serve", "run.pt", "--to", "-", *LOOPBACK, stdin=ticket, code=1)
    assert "has not taken the checkpoint" in done.stderr and "--trust" in done.stderr.partition("It says")[2]
    assert fetch.wait() == 1


@pytest.mark.heavy
def test_a_stopped_receiver_is_waited_for_if_its_ticket_lasts_and_a_stopped_donor_fails(cli):
    save_file({"weights": noise(2)}, cli.folder / "model.safetensors")
    receiver = ("-o", "copy.safetensors", "--identity", "keys.json")
    fetch, ticket = cli.serve(*receiver, "--download-limit", "1kB", command="fetch")
    serve, _ = cli.serve("model.safetensors", "--to", "env:THERE", env={"THERE": ticket})
    serve.send_signal(signal.SIGTERM)
    assert serve.wait() == 143 and "has not confirmed" in serve.stderr.read()

    fetch.kill()
    fetch.wait()
    fetch, _ = cli.serve(*receiver, "--download-limit", "1kB", command="fetch")
    serve, _ = cli.serve("model.safetensors", "--to", ticket)
    wait_to_hear(fetch, " of 2.1 MB")
    fetch.send_signal(signal.SIGTERM)
    wait_to_hear(serve, "Waiting for it to be started again")
    fetch.wait()
    cli.run("fetch", *receiver, *LOOPBACK)
    assert serve.wait() == 0
    assert (cli.folder / "copy.safetensors").read_bytes() == (cli.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("returns", [True, False], ids=["another takes its port", "nobody does"])
def test_a_receiver_that_is_gone_is_not_waited_for_for_ever(make_node, monkeypatch, returns):
    monkeypatch.setattr(handover, "_ABSENCE_TIMEOUTS", 0.01)
    donor, receiver = make_node(), make_node()
    delivery = handover.offer_to(donor, receiver.ticket, patient=returns)
    [address] = receiver.addresses
    receiver.close()
    if returns:
        make_node(listen=address)
    with pytest.raises(NotAuthorizedError if returns else StalledError, match="new ticket" if returns else "gone"):
        handover.wait_until_finished(donor, [delivery])


def test_a_follower_has_been_served_only_while_it_holds_the_newest(donor, make_node):
    receiver = make_node()
    delivery = handover.offer_to(donor, receiver.ticket)
    donor.publish({"step": 1})
    with handover.receipts(receiver, offer := handover.wait_for_offer(receiver), follow=True) as confirm:
        assert not delivery.is_complete
        confirm(bytes.fromhex(receiver.fetch(offer).version))
        assert delivery.is_complete
        donor.publish({"step": 2})
        assert not delivery.is_complete
    with pytest.raises(SyncError, match="It was stopped"):
        handover.wait_until_finished(donor, [delivery])
