"""Hearing of a folder and asking for its files, on one real lane."""

import functools
import socket

import pytest
import trio

from p2psync import NoStateError, ProtocolError, UnreachableError
from p2psync._net.lane import LANE_FAULTS, Lane
from p2psync._tasks import race
from p2psync.distributed._share.index import FILE, Index, Version
from p2psync.distributed._share.messages import Offered, Refused, Status, Want, encode_versions
from p2psync.distributed._share.talk import Talk, Watcher
from tests.wire.test_wire import converse, initiator, responder

INDEX = Index().changed(bytes(8), [], [Version("log", FILE, digest=bytes(32))])
FILES = list(INDEX.versions.values())
OFFERED = Offered("name", b"key")


@pytest.fixture
def lanes(stack):
    converse(*(ends := (initiator(), responder())))
    pair = zip(socket.socketpair(), ends, strict=True)
    lanes = [Lane(sock, end.session, path="direct", round_trip=0) for sock, end in pair]
    for lane in lanes:
        stack.callback(lane.close)
    return lanes


def test_files_are_offered_and_refused_while_news_of_the_folder_keeps_coming(lanes):
    watcher, donor, heard = Watcher(Talk(lanes[0])), Talk(lanes[1]), []
    steps = iter(range(10**9))

    async def give():
        for answer in (Refused("they have\x1b changed."), OFFERED):
            assert await donor.receive() == Want(encode_versions(FILES))
            await donor.send(answer)
        await trio.sleep_forever()

    async def ask():
        with pytest.raises(NoStateError, match=r"they have[^\x1b]* changed"):
            await watcher.ask(FILES)
        assert await watcher.ask(FILES) == OFFERED
        count = len(heard)
        while len(heard) == count:
            await trio.lowlevel.checkpoint()

    tell = functools.partial(donor.tell, lambda: (Status(step=next(steps)), INDEX), trio.lowlevel.checkpoint)
    trio.run(race, ask, give, tell, functools.partial(watcher.run, lambda _, index: heard.append(index)))
    assert heard[-1].versions == INDEX.versions


def test_a_lane_that_breaks_fails_the_open_request_and_every_later_one(lanes):
    watcher = Watcher(Talk(lanes[0]))

    async def hang_up():
        await Talk(lanes[1]).receive()
        lanes[1].abort()

    async def listen():
        with pytest.raises(LANE_FAULTS):
            await watcher.run(print)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hang_up)
            nursery.start_soon(listen)
            for _ in range(3):
                with pytest.raises(UnreachableError, match="broken"):
                    await watcher.ask(FILES)

    trio.run(main)


@pytest.mark.parametrize(("word", "error"), [(OFFERED, ProtocolError), (Refused("it shares 2 folders"), NoStateError)])
def test_an_answer_that_nobody_asked_for_ends_the_watch(lanes, word, error):
    trio.run(Talk(lanes[1]).send, word)
    with pytest.raises(error):
        trio.run(Watcher(Talk(lanes[0])).run, print)
