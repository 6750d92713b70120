"""The store that the first machine of a job keeps."""

from p2psync._collectives.job import key_value
from p2psync._collectives.job.messages import Query


def test_a_store_that_is_full_of_waiters_still_takes_the_key_that_wakes_them(monkeypatch):
    monkeypatch.setattr(key_value, "_MAX_WAITING", 2)
    store, replies = key_value.KeyValueStore(), []
    for number in range(3):
        store.ask(Query("get", ("key",), id=number), replies.append)
    assert [(reply.id, "too many" in reply.error) for reply in replies] == [(2, True)]
    store.ask(Query("set", ("key",), (b"value",), id=3), replies.append)
    assert {reply.id: reply.values for reply in replies[1:]} == {3: (), 0: (b"value",), 1: (b"value",)}
