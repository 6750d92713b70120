"""The wire protocol: its golden bytes, and its handshake against an independent Noise."""

import contextlib
import itertools
import re
import socket
import sys
import threading
from pathlib import Path

import msgpack
import pytest
import torch
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from noise.connection import Keypair, NoiseConnection

from p2psync import ProtocolError
from p2psync._format import manifest
from p2psync._wire import aegis, handshake, messages, records
from p2psync._wire.keys import selector
from p2psync._wire.noise import Garbled, public_key
from p2psync._wire.records import frame

KEY = bytes(range(32))
ALICE, BOB = (X25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2))
BOBS_KEY = public_key(BOB)
READ = messages.Read("default", b"\xab" * 32, 7, 2)
PIECE = messages.Piece(5, 4, b"head", 1000, 64, 128, 100, 9)


class End:
    """A handshake script, driven by hand."""

    def __init__(self, script):
        self.script, self.inbox, self.session = script, b"", None
        self.step = next(script)

    def feed(self, data=b""):
        """Returns what the script says in answer."""
        self.inbox += data
        said = b""
        while self.session is None and not (isinstance(self.step, int) and self.step > len(self.inbox)):
            if isinstance(self.step, int):
                reply, self.inbox = self.inbox[: self.step], self.inbox[self.step :]
            else:
                reply, said = b"", said + self.step
            try:
                self.step = self.script.send(reply)
            except StopIteration as end:
                self.session = end.value
            except (handshake.Refused, Garbled):
                if not said.removeprefix(handshake.greeting()):
                    raise
                self.step = 1 << 30  # its last words are heard first

        return said


def initiator(key=KEY, expected=BOBS_KEY):
    return End(handshake.initiate(ALICE, key, expected))


def responder():
    return End(handshake.respond(BOB, {selector(KEY): KEY}.get))


def converse(one, other, flip=None):
    """Returns all that was said. `flip` is the position in it of a byte to damage."""
    transcript = b""
    said = b""
    for end in itertools.islice(itertools.cycle([one, other]), 7):
        said = bytearray(end.feed(bytes(said)))
        if flip is not None and 0 <= flip - len(transcript) < len(said):
            said[flip - len(transcript)] ^= 1
        transcript += said
    return transcript


def seal(cipher, plain):
    out = memoryview(bytearray(len(plain) + records.OVERHEAD))
    return bytes(out[: cipher.seal(plain, out)])


def unseal(cipher, framed):
    out = memoryview(bytearray(len(framed)))
    return bytes(out[: cipher.open(memoryview(framed)[8:], out)])


def independent_noise(initiates):
    noise = NoiseConnection.from_name(b"Noise_IKpsk2_25519_AESGCM_SHA256")
    noise.set_as_initiator() if initiates else noise.set_as_responder()
    noise.set_keypair_from_private_bytes(Keypair.STATIC, (ALICE if initiates else BOB).private_bytes_raw())
    if initiates:
        noise.set_keypair_from_public_bytes(Keypair.REMOTE_STATIC, BOBS_KEY)
    noise.set_psks(psk=KEY)
    noise.set_prologue(handshake.greeting())
    noise.start_handshake()
    return noise


def shake_hands(ours, noise):
    """Our initiator and an independent responder, in one round trip."""
    greeting = handshake.greeting()
    assert noise.read_message(ours.feed().removeprefix(greeting)[8:]) == selector(KEY)
    assert ours.session is None
    assert noise.decrypt(ours.feed(greeting + frame(bytes(noise.write_message(greeting))))[8:]) == b""


def exchange_records(noise, session, monkeypatch):
    monkeypatch.setattr(records, "REKEY_BYTES", 10)
    for text in (b"ten bytes!", b"rekeyed"):
        assert noise.decrypt(seal(session.sending, text)[8:]) == text
        assert unseal(session.receiving, frame(noise.encrypt(text))) == text
        noise.rekey_inbound_cipher()
        noise.rekey_outbound_cipher()


def test_our_initiator_talks_to_an_independent_responder(monkeypatch):
    ours, noise = initiator(), independent_noise(initiates=False)
    shake_hands(ours, noise)
    exchange_records(noise, ours.session, monkeypatch)


def test_our_responder_talks_to_an_independent_initiator(monkeypatch):
    ours, noise = responder(), independent_noise(initiates=True)
    greeting = handshake.greeting()
    answer = ours.feed(greeting + frame(bytes(noise.write_message(selector(KEY)))))
    assert noise.read_message(answer.removeprefix(greeting)[8:]) == greeting
    assert ours.session is None  # the initiator has proved nothing yet
    ours.feed(frame(noise.encrypt(b"")))
    assert ours.session.peer_key == public_key(ALICE)
    exchange_records(noise, ours.session, monkeypatch)


def releases_the_gil(work, tries):
    gate, ran, interval = threading.Lock(), [], sys.getswitchinterval()
    gate.acquire()
    thread = threading.Thread(target=lambda: gate.acquire() and ran.append(True))
    sys.setswitchinterval(1000)  # so that the interpreter never takes the GIL away
    try:
        thread.start()
        gate.release()
        while tries and not ran:
            work()
            tries -= 1
        return bool(ran)
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_a_handshake_never_waits_for_a_busy_training_thread():
    converse(initiator(), responder())  # imports what it needs
    assert not releases_the_gil(lambda: converse(initiator(), responder()), tries=200)


def test_a_wrong_key_is_refused():
    alice, bob = initiator(key=bytes(32)), responder()
    with pytest.raises(handshake.Refused):
        converse(alice, bob)
    assert alice.session is bob.session is None


def test_a_refusal_cannot_be_forged():
    (alice := initiator()).feed()
    with pytest.raises(Garbled):
        alice.feed(handshake.greeting() + frame(bytes(16)))


def test_a_replayed_connection_gets_no_session():
    alice, bob = initiator(), responder()
    opening = alice.feed()
    proof = alice.feed(bob.feed(opening))
    (again := responder()).feed(opening)
    with pytest.raises(Garbled):
        again.feed(proof)


def test_a_bare_address_is_asked_for_its_static_key():
    converse(alice := initiator(expected=None), bob := responder())
    assert (alice.session.peer_key, bob.session.peer_key) == (BOBS_KEY, public_key(ALICE))


def test_knowing_the_selector_is_not_enough():
    alice, bob = initiator(), End(handshake.respond(BOB, lambda _: bytes(32)))
    with pytest.raises(Garbled):
        converse(alice, bob)


def test_an_impostor_is_dropped_before_it_learns_who_called():
    with pytest.raises(handshake.WrongPeer):
        converse(initiator(expected=public_key(ALICE)), responder())


def test_the_handshake_shows_no_key_and_no_selector():
    transcript = converse(alice := initiator(expected=public_key(BOB)), bob := responder())
    assert (alice.session.peer_key, bob.session.peer_key) == (public_key(BOB), public_key(ALICE))
    assert not any(secret in transcript for secret in (KEY, selector(KEY), public_key(ALICE), public_key(BOB)))


def test_no_damaged_byte_of_the_handshake_goes_unnoticed():
    for position in range(len(converse(initiator(), responder()))):
        with pytest.raises((Garbled, handshake.Foreign, ProtocolError)):
            converse(initiator(), responder(), flip=position)


def test_records_cannot_be_replayed_or_reflected():
    converse(alice := initiator(), bob := responder())
    record = seal(alice.session.sending, b"once")
    assert unseal(bob.session.receiving, record) == b"once"
    for cipher in (bob.session.receiving, alice.session.receiving):
        with pytest.raises(Garbled):
            unseal(cipher, record)


@pytest.mark.parametrize(("version", "side"), [(1, "that"), (3, "this")])
def test_a_peer_on_another_protocol_gets_one_message_that_says_which_side_to_upgrade(joiner, version, side):
    def greet():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as connection:
                    fields = {"versions": [version], "features": ["pieces"], "requires": []}
                    connection.sendall(handshake.MAGIC + frame(msgpack.packb(fields)))
                    while connection.recv(1000):
                        pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(ProtocolError, match=f"protocol {version} .* Upgrade p2psync on {side} machine") as raised:
            joiner.fetch(f"127.0.0.1:{server.getsockname()[1]}")
        server.shutdown(socket.SHUT_RDWR)
    assert str(raised.value).count("Upgrade") == 1


def test_unknown_fields_and_messages_are_no_fault():
    assert messages.decode(msgpack.packb({"type": "data", "first": 5, "colour": "blue"})) == messages.Data(5)
    assert messages.decode(msgpack.packb({"type": "teleport"})) == messages.Unknown()


@given(
    st.binary()
    | st.dictionaries(st.sampled_from(["type", "first"]), st.sampled_from(["open", [], {}])).map(msgpack.packb)
)
def test_junk_is_a_protocol_error(data):
    with pytest.raises(ProtocolError):
        messages.decode(data)


def documented(name):
    """The specification holds these bytes, so that no change to them goes unnoticed."""
    text = (Path(__file__).parents[2] / "docs" / "internals" / "protocol.md").read_text()
    return bytes.fromhex(re.search(rf"^# {name}\n([0-9a-f \n]+)", text, re.M)[1])


def golden_bytes(monkeypatch):
    ephemerals = iter(X25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (3, 4))
    monkeypatch.setattr(X25519PrivateKey, "generate", lambda: next(ephemerals))
    monkeypatch.setattr(aegis, "is_available", bool)
    transcript = converse(alice := initiator(), responder())
    head, _, _ = manifest.draft({"w": torch.tensor([1.0, 2.0]), "lr": 0.5})
    chunk = bytes.fromhex("0000803f00000040").ljust(64, b"\0")
    return {
        "greeting": handshake.greeting(),
        "selector": selector(KEY),
        "handshake": transcript,
        "first record": seal(alice.session.sending, b"hello"),
        "read": messages.encode(READ, id=3),
        "piece": messages.encode(PIECE),
        "manifest": manifest.finish(head, [blake3(chunk).digest()]),
    }


def test_the_bytes_are_the_documented_ones(monkeypatch):
    for name, data in golden_bytes(monkeypatch).items():
        assert data.hex() == documented(name).hex(), name
    assert messages.decode_head(documented("read")) == (READ, 3)
    assert messages.decode(documented("piece")) == PIECE


def test_a_published_version_is_the_hash_of_the_documented_manifest(donor, joiner):
    donor.publish({"w": torch.tensor([1.0, 2.0]), "lr": 0.5})
    assert joiner.fetch(donor.ticket).version == blake3(documented("manifest")).hexdigest()
