"""Averaging rounds between real nodes, without hivemind."""

import concurrent.futures
import dataclasses
import functools
import secrets
import time

import pytest
import torch

from p2psync._collectives.averaging.chunks import Exact, Round, TensorPart, cut
from p2psync._collectives.averaging.member import Member
from p2psync._collectives.averaging.messages import Begun, Values, encode
from p2psync._collectives.averaging.progress import Outcome, verdict
from p2psync._collectives.exchange import CHUNK_BYTES, MAX_EARLY_BYTES
from p2psync._node import api
from tests.support import wait_until

PART = 1 << 17


class Group:
    def __init__(self, nodes):
        self.cores = {b"%d" % number: api.of(node) for number, node in enumerate(nodes)}
        self.members = {}
        for name, core in self.cores.items():
            dial = functools.partial(self._dialer, name)
            parts = core.network, core.server, core.stager, core.settings
            self.members[name] = Member("averaging", *parts, lambda _: True, dial)

    def _dialer(self, name, other):
        return self.cores[name].dialer(self.cores[other].ticket(self.members[other].grant(name)))

    def average(self, tensors, timeout=None, before=lambda number: None, **each):
        """A member whose tensor is None stays away. `each` has every member's value for a field of its round."""
        round_id, names = secrets.token_bytes(16), list(self.cores)[: len(tensors)]

        def take_part(name, tensor):
            spans = [cut(map(TensorPart, span.split(PART))) for span in tensor.chunk(len(names))]
            round_ = Round(round_id, name, dict(zip(names, spans, strict=True)), 1.0, 1, Exact(), timeout, timeout)
            round_ = dataclasses.replace(round_, **{field: values[int(name)] for field, values in each.items()})
            before(int(name))
            self.cores[name].run(functools.partial(self.members[name].average, round_, outcome := Outcome()))
            return outcome

        with concurrent.futures.ThreadPoolExecutor(len(tensors)) as pool:
            pairs = [pair for pair in zip(names, tensors, strict=True) if pair[1] is not None]
            return [call.result() for call in [pool.submit(take_part, *pair) for pair in pairs]]


def gradients(count, size=3 << 19):
    return [torch.randn(size, generator=torch.Generator().manual_seed(seed)) for seed in range(count)]


def test_every_member_ends_with_the_mean_and_its_figures(make_node):
    group = Group([make_node(compression="off") for _ in range(3)])
    for _ in range(2):
        mean = torch.stack(tensors := gradients(3)).mean(0)
        outcomes = group.average(tensors)
        torch.testing.assert_close(tensors[0], mean)
        assert torch.equal(tensors[0], tensors[1]) and torch.equal(tensors[0], tensors[2])
        for outcome in outcomes:
            assert outcome.averaged_share == 1 and len(outcome.members) == 2
            for figures in outcome.members.values():
                assert figures.path == "direct" and not figures.error
                assert figures.received_bytes > 2 / 3 * mean.nbytes and figures.sent_bytes > mean.nbytes / 3


def test_the_codec_saves_bytes_and_changes_no_bit(make_node):
    results, received = [], []
    for mode in ("off", "on"):
        group = Group([make_node(compression=mode) for _ in range(2)])
        for _ in range(2):  # the first round begins before each member has heard that the other allows the codec
            outcomes = group.average(tensors := [tensor.bfloat16().float() for tensor in gradients(2)])
        results.append(tensors)
        received.append(outcomes[0].members[b"1"].received_bytes)
    assert all(map(torch.equal, *results))
    assert received[1] < 0.75 * tensors[0].nbytes < received[0]


def test_a_member_that_stays_away_is_named_and_its_span_is_not_counted(make_node):
    tensors = gradients(2)
    for outcome in Group([make_node() for _ in range(3)]).average([*tensors, None], timeout=2):
        absent = outcome.members.pop(b"2")
        (present,) = outcome.members.values()
        assert outcome.averaged_share == pytest.approx(2 / 3)
        assert "left 100% of its part unaveraged" in absent.error and absent.waited > 1 and not present.error


@pytest.mark.parametrize("alpha", [1, 0.25, 1.5])
def test_strided_tensors_are_read_and_written_in_their_own_places(make_node, alpha):
    matrices = [torch.tensor([[1.0, 100]] * 4), torch.tensor([[5.0, 100]] * 4)]
    Group([make_node(), make_node()]).average([matrix[:, 0] for matrix in matrices], alpha=[alpha, 1])
    assert [matrix.tolist() for matrix in matrices] == [[[1 + 2 * alpha, 100]] * 4, [[3, 100]] * 4]


def test_values_that_all_members_have_alike_keep_their_bits(make_node):
    (tensor,) = gradients(1, 1000)
    Group([make_node() for _ in range(3)]).average(copies := [tensor.clone() for _ in range(3)], weight=[1.0, 0.3, 7.0])
    assert all(torch.equal(copy, tensor) for copy in copies)


def test_a_span_that_is_larger_than_the_window_is_averaged(make_node, monkeypatch):
    monkeypatch.setattr("p2psync._collectives.averaging.progress._WINDOW_BYTES", 1)
    mean = torch.stack(tensors := gradients(3, 3 << 20)).mean(0)
    Group([make_node() for _ in tensors]).average(tensors)
    torch.testing.assert_close(tensors[2], mean)


def test_members_that_cut_differently_say_so_and_keep_their_values(make_node):
    tensors = gradients(2, 1000)[:1] + gradients(1, 2000)
    for outcome in Group([make_node(), make_node()]).average(copies := [tensor.clone() for tensor in tensors]):
        assert all("other parts" in figures.error for figures in outcome.members.values())
    assert all(map(torch.equal, tensors, copies))


class Broken(Exact):
    def reduce(self, *_):
        raise MemoryError("no room for the mean")


def test_a_fault_in_the_arithmetic_ends_the_round_with_that_error(make_node):
    with pytest.raises(MemoryError, match="no room"):
        Group([make_node(), make_node()]).average(gradients(2, 1000), coding=[Broken(), Exact()])


def fill_the_room():
    return [(Values(b"r", b"", 1.0, 0, n), bytes(CHUNK_BYTES)) for n in range(MAX_EARLY_BYTES // CHUNK_BYTES)]


def make_up_rounds():
    return [(Begun(secrets.token_bytes(16)), b"") for _ in range(100)]


@pytest.mark.parametrize("mischief", [fill_the_room, make_up_rounds])
def test_a_stranger_cannot_get_a_member_dropped_that_begins_early(make_node, mischief):
    group = Group([make_node(compression="off") for _ in range(3)])
    mean, early = torch.stack(tensors := gradients(2)).mean(0), group.members[b"1"]._partners

    async def meddle():
        (partner := group.members[b"2"]._partner(b"0")).use()
        partner.dial()
        for head, payload in mischief():
            partner.channel.send(encode(head), payload)
        await partner.channel.flush()

    def let_the_other_go_first(number):
        if number == 0:
            wait_until(lambda: b"0" in early and early[b"0"].channel.outbox.carried >= mean.nbytes / 2)
            group.cores[b"2"].run(meddle)

    group.cores[b"2"].run(meddle)
    outcomes = group.average(tensors, timeout=60, before=let_the_other_go_first)
    assert [figures.error for outcome in outcomes for figures in outcome.members.values()] == [None, None]
    torch.testing.assert_close(tensors, [mean, mean])


def test_a_member_whose_farewell_was_lost_with_its_channel_is_not_waited_for(make_node):
    group = Group([make_node(), make_node()])

    async def begin_and_forget():
        (partner := group.members[b"1"]._partner(b"0")).use()
        partner.dial()
        partner.tell(Begun(b"round"))
        await partner.channel.flush()
        partner.release()
        group.members[b"1"]._part_from(b"0")

    group.cores[b"1"].run(begin_and_forget)
    (outcome,) = group.average([torch.ones(1000), None], id=[b"round"])
    assert "it has left the round" in outcome.members[b"1"].error


def test_shares_that_never_finish_arriving_keep_their_room_after_their_round(make_node):
    group = Group([make_node(), make_node()])
    member = group.members[b"0"]

    async def begin_shares():
        partner, slots = member._partner(b"1"), []
        for number in range(200):
            head = encode(Values(b"%d" % number, b"", 1.0, 0, 0))
            slots.append(member._accept(b"1", partner, head, CHUNK_BYTES))
        return sum(len(slot.buffer) for slot in slots if slot)

    assert group.cores[b"0"].run(begin_shares) == MAX_EARLY_BYTES


def test_parts_are_cut_into_chunks_as_the_protocol_says():
    half = CHUNK_BYTES // 8
    sizes = [half, half, 1, 0, 3 * half, 5]
    parts = [TensorPart(torch.empty(size)) for size in sizes] + [TensorPart(torch.empty(5, dtype=torch.bfloat16))]
    assert [chunk.numel for chunk in cut(parts)] == [2 * half, 1, 3 * half, 5, 5]


@pytest.mark.parametrize(
    ("has_begun", "is_silent", "lanes", "timeout", "stall", "seconds"),
    [
        (False, False, 4, None, 30, None),  # it is not triggered yet
        (False, False, 4, 7, 30, 7),
        (False, True, 0, None, None, None),  # nobody can dial a client
        (False, True, 4, None, 30, 30),
        (True, True, 0, None, 30, 5),
        (True, True, 4, None, 30, 30),
        (True, True, 4, 60, 30, 60),
        (True, False, 1, 2, 30, None),
    ],
)
def test_a_member_is_given_up_when_the_manual_says(has_begun, is_silent, lanes, timeout, stall, seconds):
    def after(n):
        heard_for, quiet = n if has_begun else None, n * is_silent
        return verdict(waited=n, heard_for=heard_for, quiet=quiet, lanes=lanes, timeout=timeout, stall=stall)

    assert next(filter(after, range(200)), None) == seconds


@pytest.mark.heavy
def test_a_crowd_that_closes_its_lanes_after_each_round_loses_no_early_share(make_node, monkeypatch):
    monkeypatch.setattr("p2psync._collectives.averaging.member._CROWD", 2)
    group = Group([make_node() for _ in range(4)])

    def be_late(round_, number):
        time.sleep(0.03 * ((round_ + number) % 4) * (round_ % 3))

    for round_ in range(12):
        mean = torch.stack(tensors := gradients(4, 1 << 19)).mean(0)
        outcomes = group.average(tensors, before=functools.partial(be_late, round_))
        assert [figures.error for outcome in outcomes for figures in outcome.members.values()] == [None] * 12
        torch.testing.assert_close(tensors, [mean] * 4)
