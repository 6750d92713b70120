"""`last_round`, and what the log says of a round."""

import time

import pytest

from tests.hivemind.homes import PAIR, average_together
from tests.hivemind.test_averaging import FLOAT32, cancel, form, gather_untriggered, trigger

SIZE = 4 * (700 * 1001 + 5 + 40_000)


def last_round(peer):
    return peer.subject.last_round


def test_a_round_has_its_share_and_each_members_path_and_bytes_and_totals_run_on(peers, run):
    form(peers, run, FLOAT32, node_options={"compression": "off"})
    assert peers[0].run(last_round) is None
    first, second = average_together(*peers)[0], average_together(*peers)[0]
    assert second.averaged_share == 1 and second.prefix == run
    assert {(m.peer, m.path, m.error) for m in second.members} == {(peer.id(), "direct", None) for peer in peers[1:]}
    # A third goes to each member and comes back, and so does that member's share of ours. Answers may count late.
    for member in first.members:
        assert SIZE / 3 < member.sent_bytes < 0.8 * SIZE and 0.6 * SIZE < member.received_bytes < 0.8 * SIZE
    members = [*first.members, *second.members]
    assert (second.totals.rounds, second.totals.incomplete_rounds) == (2, 0)
    assert second.totals.seconds == first.seconds + second.seconds
    assert second.totals.received_bytes == sum(member.received_bytes for member in members)
    assert second.totals.sent_bytes == sum(member.sent_bytes for member in members)


def result(peer):
    return len(peer.control.result(60)), peer.averager.last_round


def test_the_member_that_holds_the_group_up_is_named_in_one_line(peers, run):
    form(peers, run, FLOAT32)
    gather_untriggered(peers)
    for peer in peers[:2]:
        peer.run(trigger, 1)
    time.sleep(5)  # the lateness itself
    peers[2].run(trigger, 1)
    _, report = peers[0].run(result)
    waited = {member.peer: member.waited for member in report.members}
    assert waited[peers[2].id()] > max(3, waited[peers[1].id()])
    (line,) = [line for line in peers[0].log("INFO").splitlines() if "held up" in line]
    assert peers[2].id() in line


@pytest.mark.parametrize("stock", [False, True], ids=["on lanes", "on the slow path"])
def test_a_round_that_averaged_nothing_is_no_success(peers, run, stock):
    pair = peers[:2]
    form(pair, run, FLOAT32, [{}, {"stock": stock}], next_chunk_timeout=2)
    gather_untriggered(pair)
    pair[1].run(cancel)
    pair[0].run(trigger, 1)
    group_size, report = pair[0].run(result)
    assert (group_size, report.averaged_share, report.totals.incomplete_rounds) == (1, 0, 1) and report.members[0].error
    assert "averaged nothing of" in pair[0].log("WARNING") and "Averaged" not in pair[0].log()


def test_the_slow_path_is_accounted_for_as_far_as_it_can_be(peers, run):
    for peer in peers[:2]:
        peer.build("plain", run, stock=peer is peers[1], **PAIR)
    stock_step = peers[1].begin(step)
    (report,) = average_together(peers[0])
    stock_step.result()
    (member,) = report.members
    assert (report.averaged_share, member.peer, member.path, member.sent_bytes) == (1, peers[1].id(), "tunnel", None)


def step(peer):
    peer.averager.step(timeout=60)


def average_both(peer):
    peer.parameters[0].grad, peer.parameters[1].grad = (parameter.detach().clone() for parameter in peer.parameters)
    peer.subject.grad_averager.accumulate_grads_(1)
    peer.subject.grad_averager.step(timeout=60)
    peer.averager.step(averaging_round=True)
    return peer.subject.last_round


def test_an_optimizer_has_the_later_round_of_its_two_averagers_and_the_totals_of_both(peers, run):
    for peer in peers[:2]:
        peer.build("optimizer", run)
    report, _ = (call.result() for call in [peer.begin(average_both) for peer in peers[:2]])
    assert (report.prefix, report.totals.rounds) == (f"{run}_state_averager", 2)
