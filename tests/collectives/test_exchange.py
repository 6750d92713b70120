"""Real exchanges whose chunks arrive in any order, without sockets."""

import functools
import threading
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2psync._collectives.exchange import CHUNK_BYTES, MAX_EARLY_BYTES, Address, Exchange, Link, Reduction
from p2psync._collectives.job import exchange as collective
from p2psync._collectives.job.messages import Call
from p2psync._collectives.job.operation import Submission
from p2psync._collectives.job.operations import Operations
from p2psync._errors import ProtocolError

CHUNKS = 4


@dataclass
class Wire:
    """Stands for a channel, and keeps what is sent until the test delivers it."""

    messages: list
    ends: tuple = ()

    def send(self, head, payload=b"", *, on_delivered=None, **_):
        self.messages.append((self.ends, head, payload, on_delivered))

    def cancel(self, tag):
        """What is under way may still arrive."""


class Who(Reduction):
    """Each share is a bit, so a result tells whose shares it has."""

    element = result = None

    def __init__(self, me, members, reducers):
        self.me, self.senders, self.reducers, self.receivers = me, members, reducers, members

    def share(self):
        return bytes([1 << self.me])

    def buffer_for(self, sender, size):
        return memoryview(bytearray(size))

    def reduce(self, shares):
        self.take(bytes([sum(share[0] for share in shares.values())]))
        return lambda _: bytes([self.result])

    def take(self, result):
        assert self.result is None
        self.result = result[0]


@given(st.integers(2, 4), st.booleans(), st.booleans(), st.integers(0, 2), st.randoms(use_true_random=False))
def test_shares_count_once_whoever_begins_first_and_whoever_fails(count, is_divided, one_fails, allowance, rng):
    members, flying = list(range(count)), []
    links = [{to: Link(Wire(flying, (me, to)), allowance) for to in members if to != me} for me in members]
    exchanges = [Exchange(b"id", me, links[me], threading.RLock()) for me in members]
    reducers = [[index % count] if is_divided else members for index in range(CHUNKS)]
    chunks = [{Address(0, index): Who(me, members, each) for index, each in enumerate(reducers)} for me in members]
    lacking, has_no_room = {me: [] for me in members}, rng.random() < 0.5

    def begin(me):
        early = exchanges[me].begin(chunks[me], lambda address: bytes(address), lambda: None)
        steps.extend((exchanges[me].deliver, *chunk) for chunk in early)
        steps.extend((exchanges[me].contribute, address) for address in chunks[me])
        steps.extend((functools.partial(exchanges[other].open, again=has_no_room), me) for other in links[me])
        if one_fails and me:
            steps.append((drop, me))

    def drop(me):
        lacking[me] = exchanges[me].drop(0)
        steps.append((exchanges[me].go_on,))

    def arrive(ends, head, payload, on_delivered):
        is_kept = exchanges[ends[1]].has_begun or not has_no_room
        if is_kept and (slot := exchanges[ends[1]].accept(ends[0], Address(*head), len(payload))):
            slot.buffer[:] = payload
            steps.append((slot.on_filled,))
        if on_delivered:
            steps.extend([(on_delivered,), (arrive, ends, head, payload, None)])  # and a faulty peer sends it again

    steps = [(begin, me) for me in members]
    while steps:
        step, *arguments = steps.pop(rng.randrange(len(steps)))
        step(*arguments)
        assert all(link.early_sent <= allowance for each in links for link in each.values())
        steps.extend((arrive, *flying.pop()) for _ in range(len(flying)))
    for me in members[one_fails:]:
        assert exchanges[me].is_filled and exchanges[me].is_delivered()
        assert not any(link.early_sent or link.early_received for link in links[me].values())
        for address, chunk in chunks[me].items():
            if me in chunk.reducers:
                assert chunk.result == 2**count - 1 - (address in lacking[me])
            else:
                assert chunk.result == (None if address in lacking[me] else chunks[chunk.reducers[0]][address].result)


def test_a_member_gets_only_so_much_room_before_an_exchange_begins():
    links, lock = {1: Link(None)}, threading.RLock()
    first, second = (Exchange(name, 0, links, lock) for name in (b"a", b"b"))
    assert first.accept(1, Address(0, 0), MAX_EARLY_BYTES)
    with pytest.raises(ProtocolError, match="too much"):
        second.accept(1, Address(0, 0), 1)
    first.close()
    assert second.accept(1, Address(0, 0), 1)


def submit(operations, call, verdicts):
    memory = memoryview(bytearray(b"\1" * collective.lay_out(call)[-1]))
    operations.submit(Submission(0, call, collective.segments(call, memory), None, verdicts.append))
    return memory


def all_reduce(size, rank):
    return Call("all_reduce", b"g", (0, 1), ("t",), ("t",), (size,), (size,), op="SUM", rank=rank)


def test_a_bucket_is_done_without_waiting_for_a_confirmation_and_its_memory_is_then_free():
    sent, verdicts, size = [], [], 4_000_000
    operations = Operations(0, [0, 1], {1: Wire(sent)}, lambda *_: None)
    memory = submit(operations, all_reduce(size, 0), verdicts)
    operations.receive_call(1, all_reduce(size, 1))
    for _, head, payload, _ in sent:
        operations.accept_chunk(1, head, len(payload)).on_filled()
    assert [verdict.error for verdict in verdicts] == [""]
    memory[:] = bytes(len(memory))
    assert b"".join(payload for _, _, payload, _ in sent) == b"\1" * size


def test_several_threads_fold_the_values_of_a_machines_ranks(monkeypatch):
    threads, has_company, fold = set(), threading.Event(), collective.fold

    def fold_in_company(*arguments, **options):
        threads.add(threading.get_ident())
        if len(threads) > 1:
            has_company.set()
        assert has_company.wait(10)
        fold(*arguments, **options)

    monkeypatch.setattr(collective, "fold", fold_in_company)
    operations, verdicts, size = Operations(0, [0, 0], {}, None), [], 8 * CHUNK_BYTES
    memories = [submit(operations, all_reduce(size, rank), verdicts) for rank in (0, 1)]
    assert len(verdicts) == 2 and all(memory[size:] == b"\2" * size for memory in memories)
