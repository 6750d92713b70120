"""Payloads on a lane, which are sealed and sent by native code where AEGIS is in use."""

import contextlib
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2psync import _native
from p2psync._net import lane as lane_module
from p2psync._net.lane import Lane, scratch, send_buffer_size
from p2psync._wire import aegis, records
from p2psync._wire.messages import Data
from tests.support import MIB, wait_until
from tests.wire.test_wire import converse, initiator, responder

pytestmark = pytest.mark.skipif(not aegis.is_available(), reason="needs AEGIS")

DATA = memoryview(random.Random(0).randbytes(9 * MIB))


@pytest.fixture
def lanes():
    converse(*(ends := (initiator(), responder())))
    pair = [
        Lane(sock, end.session, path="direct", round_trip=0)
        for sock, end in zip(socket.socketpair(), ends, strict=True)
    ]
    yield pair
    for lane in pair:
        lane.close()


@pytest.mark.parametrize("borrowed_ms", [0, 10_000, None], ids=["cut short", "in one call", "without the C function"])
@pytest.mark.parametrize("record", [16 << 10, 112 << 10, 4 * MIB])
def test_payloads_of_every_length_arrive_across_changes_of_key(lanes, monkeypatch, record, borrowed_ms):
    assert aegis.encrypt_address()
    monkeypatch.setattr(records, "REKEY_BYTES", 3 * MIB)
    if borrowed_ms is None:
        monkeypatch.setattr(records, "encrypt_address", lambda: 0)
        monkeypatch.delattr(_native, "send_records")
    else:
        monkeypatch.setattr(lane_module, "_BORROWED_MS", borrowed_ms)
    sender, receiver = lanes
    sizes = [whole + rest for whole in (0, min(record, MIB), 4 * MIB) for rest in (0, 1, 2047, 2048)] + [len(DATA)]
    buffer = scratch(send_buffer_size(record))
    with ThreadPoolExecutor() as pool, contextlib.closing(receiver):
        sending = pool.submit(lambda: [sender.send_with_bytes(Data(size), DATA[:size], buffer) for size in sizes])
        for size in sizes:
            assert receiver.receive() == Data(size)
            assert bytes(receiver.receive_bytes(size)) == bytes(DATA[:size])
        sending.result()
    assert sender.sent == receiver.received


def test_a_receiver_that_stops_reading_does_not_keep_the_bytes_borrowed(lanes):
    sender, receiver = lanes
    given_back = threading.Event()

    @contextlib.contextmanager
    def lend(span):
        given_back.clear()
        yield DATA[span.start : span.stop]
        given_back.set()

    with ThreadPoolExecutor() as pool, contextlib.closing(receiver):
        sending = pool.submit(sender.send_with_payload, Data(0), lend, range(len(DATA)), scratch(send_buffer_size(MIB)))
        wait_until(lambda: sender.sent and given_back.is_set())
        assert not sending.done()
    with pytest.raises(ConnectionError):
        sending.result()


def test_a_lane_that_may_have_lost_count_of_its_nonces_sends_nothing_more(lanes, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(records.RecordCipher, "sealed_natively", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lanes[0].send_with_bytes(Data(5000), DATA[:5000], scratch(send_buffer_size(MIB)))
    with pytest.raises(ConnectionAbortedError):
        lanes[0].send(Data(0))


@pytest.mark.parametrize(
    ("key", "record", "waiting"), [(31, 100, 0), (32, 0, 0), (32, 977, 0), (32, 976, 1), (32, 1, -1)]
)
def test_native_code_refuses_sizes_that_do_not_fit(key, record, waiting):
    with pytest.raises(ValueError, match="do not fit"):
        _native.send_records(-1, (aegis.encrypt_address(), bytes(key), 0), DATA, record, bytearray(1000), waiting, 0)


def test_what_follows_the_last_message_stays_for_whoever_takes_the_socket(lanes):
    sender, receiver = lanes
    sender.send(Data(7))
    with sender.detach() as theirs:
        theirs.send(b"another stream")
    assert receiver.receive_last() == Data(7)
    with receiver.detach() as ours:
        assert ours.recv(100) == b"another stream"
