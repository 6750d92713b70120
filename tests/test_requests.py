import signal
import threading

import pytest
import trio

from p2psync._requests import Requests


def requests(limit=8):
    return Requests(lambda reason: f"failed: {reason}", limit=limit)


def test_each_reply_reaches_its_own_request_once():
    table, sent, got = requests(), [], []
    for name in "ab":
        table.start(sent.append, lambda reply, name=name: got.append((name, reply)))
    for number, reply in [(sent[1], 1), (sent[1], 2), (99, 3), (sent[0], 4)]:
        table.answer(number, reply)
    assert got == [("b", 1), ("a", 4)]


def test_the_first_reason_ends_open_and_later_requests():
    table, sent, got = requests(), [], []
    table.start(sent.append, got.append)
    table.end("gone")
    table.end("later")
    assert (got, table.call(sent.append), len(sent)) == (["failed: gone"], "failed: gone", 1)


def test_a_request_past_the_limit_is_refused_and_not_sent():
    table, sent = requests(limit=1), []
    table.start(sent.append, print)
    assert "too many requests" in table.call(sent.append)
    assert len(sent) == 1


def test_a_request_that_fails_or_is_cancelled_gives_up_its_place():
    table = requests(limit=1)

    async def cancelled():
        with trio.CancelScope() as scope:
            await table.ask(lambda _: scope.cancel())

    trio.run(cancelled)
    with pytest.raises(ZeroDivisionError):
        table.call(lambda _: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        table.call(lambda _: signal.raise_signal(signal.SIGINT))
    assert table.call(lambda number: table.answer(number, "ok")) == "ok"


def test_another_thread_may_bring_the_reply():
    table = requests()

    def send(number):
        threading.Thread(target=table.answer, args=[number, "ok"]).start()

    assert (table.call(send), trio.run(table.ask, send)) == ("ok", "ok")
