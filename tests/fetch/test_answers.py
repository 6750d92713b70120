"""What a receiver makes of its donors' answers, in the orders that threads and lanes can give them. No sockets."""

import gc
import weakref

import pytest

from p2psync import ProtocolError
from p2psync._codec import Codec, Element
from p2psync._errors import Gone
from p2psync._format.manifest import digest
from p2psync._store.assembly import Base
from p2psync._wire import messages
from p2psync._wire.messages import Cancel, Data, Failure, Offer, Read
from tests.fetch.ends import CHUNK, CHUNKS, STATE, chunks, receiving, settle, simulated

ALL = list(range(CHUNKS))


@simulated
async def test_answers_may_come_in_any_order_and_interleaved():
    async with receiving() as receiver:
        donor = await receiver.meet()
        ends = [donor.begin_answer(3), donor.begin_answer(1, 2), donor.begin_answer(0)]
        assert receiver.intake.unverified == len(STATE) / 2 and not receiver.held
        for end in ends:
            end()
        await settle()
        assert donor.outcome == "whole" and receiver.memory == STATE and not donor.hear()


async def race(receiver):
    """The first donor has begun to write chunks 2 and 3, wrongly, when the second is asked for all that it owes."""
    slow = await receiver.meet()
    finish = slow.begin_answer(2, 2, b"x" * 2 * CHUNK)
    fast = await receiver.meet()
    assert not fast.hear()
    await slow.fall_silent()
    return slow, finish, fast


@simulated
async def test_a_donor_that_is_overtaken_writes_no_more_and_no_one_is_blamed():
    async with receiving() as receiver:
        slow, finish, fast = await race(receiver)
        fast.answer(3)
        finish()
        assert receiver.held == [3] and receiver.memory.endswith(chunks(3))
        fast.answer(0, 1, 2)
        await settle()
        assert slow.outcome == fast.outcome == "whole" and receiver.memory == STATE
        assert (slow.orders[0], Cancel()) in slow.hear()


@simulated
async def test_wrong_bytes_are_put_down_to_the_donor_that_sent_them_while_two_write():
    async with receiving() as receiver:
        slow, finish, fast = await race(receiver)
        finish_fast = fast.begin_answer(3)
        finish()
        finish_fast()
        fast.answer(0, 1, 2)
        await settle()
        assert "does not match the manifest" in str(slow.outcome)
        assert fast.outcome == "whole" and receiver.memory == STATE


@simulated
async def test_the_loser_of_a_race_cannot_spoil_a_verified_chunk():
    async with receiving() as receiver:
        first, second = await receiver.meet(), await receiver.meet()
        await first.fall_silent()
        finish = first.begin_answer(3)
        finish_wrongly = second.begin_answer(3, 1, b"x" * CHUNK)
        finish()
        finish_wrongly()
        second.begin_answer(2, 1)()
        first.begin_answer(1, 2, chunks(1) + b"x" * CHUNK)()
        assert receiver.held == [1, 2, 3] and receiver.memory[CHUNK:] == STATE[CHUNK:]


@simulated
async def test_what_a_lying_overtaker_displaced_is_asked_for_again():
    async with receiving() as receiver:
        honest, liar = await receiver.meet(), await receiver.meet()
        finish = honest.begin_answer(2, 2)
        await honest.fall_silent()
        liar.begin_answer(3, 1, b"x" * CHUNK)()
        finish()
        honest.channel.quiet = 0
        await settle()
        honest.answer(*(chunk for chunk in ALL if chunk not in receiver.held))
        await settle()
        assert isinstance(liar.outcome, ProtocolError) and honest.outcome == "whole" and receiver.memory == STATE


@simulated
async def test_a_donor_that_has_lost_its_session_is_asked_again_for_just_what_is_missing():
    async with receiving() as receiver:
        donor = await receiver.meet()
        donor.answer(0)
        finish_in_the_old_session = donor.begin_answer(1, 1, b"x" * CHUNK)
        donor.restart()
        await settle()
        assert [(head.first, head.count) for _, head in donor.hear() if isinstance(head, Read)] == [(1, 3)]
        finish = donor.begin_answer(1)
        finish_in_the_old_session()
        finish()
        donor.answer(2, 3)
        await settle()
        assert donor.outcome == "whole" and receiver.memory == STATE


@simulated
async def test_nothing_is_written_once_a_fetch_is_cancelled_and_the_donor_is_told():
    async with receiving() as receiver:
        donor = await receiver.meet()
        finish = donor.begin_answer(0, 2)
        donor.scope.cancel()
        await settle()
        before = bytes(receiver.memory)
        assert donor.hear() == [(donor.orders[0], Cancel())]
        finish()
        donor.answer(2)
        assert receiver.memory == before and not receiver.held


WRONG = {
    "before the order": (Data(-1, 2), 2 * CHUNK),
    "beyond the order": (Data(3, 2), 2 * CHUNK),
    "far beyond": (Data(2**62, 1), CHUNK),
    "no chunks": (Data(1, 0), 0),
    "fewer than none": (Data(3, -2), 0),
    "answered already": (Data(0, 1), CHUNK),
    "short": (Data(1, 1), CHUNK - 1),
    "long": (Data(1, 1), CHUNK + 1),
    "huge": (Data(1, 1), 2**62),
    "other bytes": (Data(2, 1), CHUNK),
    "too few chains": (Data(1, 2, deltas=((9,),)), 9),
    "an empty chain": (Data(1, 2, deltas=((), (9,))), 9),
    "an empty link": (Data(1, 1, deltas=((0, 9),)), 9),
    "a negative link": (Data(1, 1, deltas=((-1, 10),)), 9),
    "an endless chain": (Data(1, 1, deltas=((1,) * 500,)), 500),
    "links that do not add up": (Data(1, 1, deltas=((4, 4),)), 9),
    "a delta as long as the chunk": (Data(1, 1, deltas=((CHUNK,),)), CHUNK),
    "a delta with no base": (Data(1, 1, deltas=((9,),)), 9),
    "out of turn": (Offer(1), 0),
    "a refusal": (Failure(messages.INVALID), 0),
}


@pytest.mark.parametrize("how", WRONG)
@simulated
async def test_an_answer_that_is_wrong_ends_that_donors_part_and_another_can_finish(how):
    async with receiving() as receiver:
        donor, (head, size) = await receiver.meet(), WRONG[how]
        donor.answer(0)
        if size > len(STATE):
            assert donor.channel._accept(messages.encode(head, id=donor.orders[1]), size) is None
        else:
            donor.send(donor.orders[1], head, STATE[CHUNK:][:size])
        await settle()
        assert isinstance(donor.outcome, ProtocolError) and receiver.held == [0]
        (await receiver.meet()).answer(1, 2, 3)
        assert receiver.memory == STATE


@simulated
async def test_a_version_that_goes_in_mid_answer_ends_the_transfer_and_keeps_what_is_whole():
    async with receiving() as receiver:
        donor = await receiver.meet()
        donor.answer(0)
        donor.begin_answer(1)
        donor.send(donor.orders[1], Failure(messages.GONE))
        await settle()
        assert isinstance(donor.outcome, Gone) and receiver.held == [0]


@simulated
async def test_a_chain_of_deltas_is_decoded_in_turn_and_one_that_is_wrong_costs_the_whole_chunk():
    def delta(new, old):
        return Codec().encode(memoryview(new), Element(1, False), memoryview(old))

    old, between = (bytes(count) + chunks(0)[count:] for count in (8, 4))
    async with receiving() as receiver:
        base = Base(digest(old), lambda out: out.__setitem__(slice(None), old))
        receiver.assembly.bases |= {0: base, 1: base}
        donor, links = await receiver.meet(), [delta(between, old), delta(chunks(0), between)]
        [(number, read)] = donor.hear()
        assert read.bases == (base.hash, base.hash, b"", b"")
        donor.send(number, Data(0, 2, deltas=(tuple(map(len, links)),) * 2), b"".join(links) * 2)
        await settle()
        assert receiver.held == [0] and [(head.first, head.bases) for _, head in donor.hear()] == [(1, ())]


@simulated
async def test_errors_that_were_never_raised_do_not_keep_the_store_alive(stack):
    gc.disable()
    stack.callback(gc.enable)
    async with receiving() as receiver:
        donor = await receiver.meet()
        for chunk in (0, 1):
            donor.begin_answer(chunk, 1, b"x" * CHUNK)()
        donor.scope.cancel()
    assembly = weakref.ref(receiver.assembly)
    del receiver, donor
    assert assembly() is None
