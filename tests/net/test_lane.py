"""Payloads on a lane, which are sealed, sent and opened by native code where AEGIS is in use."""

import contextlib
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2psync import _native
from p2psync._errors import Gone
from p2psync._net import lane as lane_module
from p2psync._net.lane import SEND_BUFFER, Lane, scratch, sealed_size
from p2psync._wire import aegis, records
from p2psync._wire.messages import Data
from p2psync._wire.noise import Garbled
from p2psync._wire.records import HEADER_BYTES, OVERHEAD, RECORD
from tests.support import MIB, wait_until
from tests.wire.test_wire import converse, initiator, responder, seal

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


def send(lane, size):
    lane.send_with_payload(Data(size), lambda span: DATA[span.start : span.stop], range(size), scratch(SEND_BUFFER))


def receive(lane, size):
    lane.decrypt(lane.receive_payload(size, scratch(sealed_size(size) + 1)), out := memoryview(bytearray(size)))
    return bytes(out)


@pytest.mark.parametrize("opens_natively", [True, False])
@pytest.mark.parametrize("borrowed_ms", [0, 10_000, None], ids=["cut short", "in one call", "without the C function"])
def test_payloads_of_every_length_arrive_across_changes_of_key(lanes, monkeypatch, borrowed_ms, opens_natively):
    """Each of the native and the Python code opens what the other has sealed. Some are skipped unopened."""
    sender, receiver = lanes
    assert sender._session.sending.is_native and receiver._session.receiving.is_native
    monkeypatch.setattr(records, "REKEY_BYTES", 3 * MIB)
    if borrowed_ms is None:
        sender._session.sending.is_native = False
        monkeypatch.delattr(_native, "send_records")
    else:
        monkeypatch.setattr(lane_module, "_BORROWED_MS", borrowed_ms)
    if not opens_natively:
        receiver._session.receiving.is_native = False
        monkeypatch.delattr(_native, "open_records")
    sizes = [whole + rest for whole in (0, RECORD, 3 * RECORD) for rest in (0, 1, 2047, 2048)] + [len(DATA)]
    turns = [(size, is_wanted) for size in sizes for is_wanted in (False, True)]
    with ThreadPoolExecutor() as pool, contextlib.closing(receiver):
        sending = pool.submit(lambda: [send(sender, size) for size, _ in turns])
        for size, is_wanted in turns:
            assert receiver.receive() == Data(size)
            if is_wanted:
                is_same = receive(receiver, size) == bytes(DATA[:size])
                assert is_same, size
            else:
                receiver.receive_payload(size, scratch(sealed_size(size) + 1))
                receiver.skip(size)
        sending.result()
    assert sender.sent == receiver.received


@pytest.mark.parametrize("opens_natively", [True, False])
@pytest.mark.parametrize("rest", [100, 5000])
def test_no_damaged_part_of_a_payload_goes_unnoticed(opens_natively, rest):
    size, second = RECORD + rest, RECORD + OVERHEAD
    for position in [0, 7, HEADER_BYTES, second - 1, second, second + 7, second + HEADER_BYTES, -1, None]:
        converse(alice := initiator(), bob := responder())
        sealed = bytearray(b"".join(seal(alice.session.sending, part) for part in (DATA[:RECORD], DATA[RECORD:size])))
        bob.session.receiving.is_native = opens_natively
        if position is not None:
            sealed[position] ^= 1
        with contextlib.nullcontext() if position is None else pytest.raises(Garbled):
            bob.session.receiving.open_payload(memoryview(sealed), memoryview(bytearray(size)))


def test_bytes_that_are_gone_from_the_start_leave_the_lane_sound(lanes):
    def lend(_):
        raise Gone

    with pytest.raises(Gone):
        lanes[0].send_with_payload(Data(1), lend, range(5000), scratch(SEND_BUFFER))
    send(lanes[0], 5000)
    assert lanes[1].receive() == Data(5000) and receive(lanes[1], 5000) == DATA[:5000]


def test_a_receiver_that_stops_reading_does_not_keep_the_bytes_borrowed(lanes):
    sender, receiver = lanes
    given_back = threading.Event()

    @contextlib.contextmanager
    def lend(span):
        given_back.clear()
        yield DATA[span.start : span.stop]
        given_back.set()

    with ThreadPoolExecutor() as pool, contextlib.closing(receiver):
        sending = pool.submit(sender.send_with_payload, Data(0), lend, range(len(DATA)), scratch(SEND_BUFFER))
        wait_until(lambda: sender.sent and given_back.is_set())
        assert not sending.done()
    with pytest.raises(ConnectionError):
        sending.result()


def test_a_lane_that_may_have_lost_count_of_its_nonces_sends_nothing_more(lanes, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(records.RecordCipher, "skip", interrupted)
    with pytest.raises(KeyboardInterrupt):
        send(lanes[0], 5000)
    with pytest.raises(ConnectionAbortedError):
        lanes[0].send(Data(0))


@pytest.mark.parametrize(
    ("key", "record", "waiting"), [(31, 100, 0), (32, 0, 0), (32, 977, 0), (32, 976, 1), (32, 1, -1)]
)
def test_native_code_refuses_sizes_that_do_not_fit(key, record, waiting):
    with pytest.raises(ValueError, match="do not fit"):
        _native.send_records(-1, (aegis.addresses()[0], bytes(key), 0), DATA, record, bytearray(1000), waiting, 0)


@pytest.mark.parametrize(("key", "record", "sealed"), [(31, 100, 124), (32, 0, 124), (32, 100, 123), (32, 50, 147)])
def test_native_code_opens_nothing_beyond_its_buffers(key, record, sealed):
    with pytest.raises(ValueError, match="do not fit"):
        _native.open_records((aegis.addresses()[1], bytes(key), 0), bytes(sealed), record, bytearray(100))


def test_what_follows_the_last_message_stays_for_whoever_takes_the_socket(lanes):
    sender, receiver = lanes
    sender.send(Data(7))
    with sender.detach() as theirs:
        theirs.send(b"another stream")
    assert receiver.receive_last() == Data(7)
    with receiver.detach() as ours:
        assert ours.recv(100) == b"another stream"
