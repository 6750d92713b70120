"""The negotiated record cipher."""

import hmac
import struct
import sys

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._wire import aegis, handshake, records
from p2psync._wire.noise import Garbled
from p2psync._wire.records import MIN_AEGIS_RECORD, frame
from tests.wire.test_wire import (
    converse,
    documented,
    independent_noise,
    initiator,
    releases_the_gil,
    responder,
    seal,
    shake_hands,
    unseal,
)

binding = pytest.importorskip("aeg.aegis256x2")

LONG = bytes(MIN_AEGIS_RECORD)


@pytest.fixture
def first_use():
    aegis._binding.cache_clear()
    aegis.addresses.cache_clear()
    yield
    aegis._binding.cache_clear()
    aegis.addresses.cache_clear()


def connected():
    converse(alice := initiator(), bob := responder())
    return alice.session, bob.session


def test_long_records_follow_the_specification_and_short_ones_stay_noise(monkeypatch):
    monkeypatch.setattr(records, "REKEY_BYTES", len(LONG) + 1)
    ours, noise = initiator(), independent_noise(initiates=False)
    state = noise.noise_protocol.symmetric_state
    shake_hands(ours, noise)
    secret = hmac.digest(state.ck, b"p2psync 1 aegis-256x2", "sha256")
    our_key = hmac.digest(secret, b"\1", "sha256")
    their_key = hmac.digest(secret, our_key + b"\2", "sha256")

    def nonce(count):
        return struct.pack(">24xQ", count)

    assert unseal(ours.session.receiving, frame(binding.encrypt(their_key, nonce(0), LONG))) == LONG
    assert binding.decrypt(our_key, nonce(1), seal(ours.session.sending, LONG)[8:]) == LONG
    noise.noise_protocol.cipher_state_decrypt.n += 1
    assert noise.decrypt(seal(ours.session.sending, LONG[1:])[8:]) == LONG[1:]
    assert binding.decrypt(our_key, nonce(3), seal(ours.session.sending, LONG)[8:]) == LONG  # a rekey spares it


def test_the_bytes_are_the_documented_ones(monkeypatch):
    ephemerals = iter(X25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (3, 4))
    monkeypatch.setattr(X25519PrivateKey, "generate", lambda: next(ephemerals))
    record = seal(connected()[0].sending, LONG)
    assert (record[:24] + record[-16:]).hex() == documented("aegis record").hex()


@pytest.mark.parametrize("texts", [(LONG, LONG), (LONG, b"short"), (b"short", LONG)], ids=["both", "first", "second"])
def test_records_cannot_be_dropped_replayed_or_reflected_whichever_cipher_sealed_them(texts):
    alice, bob = connected()
    _, second = (seal(alice.sending, text) for text in texts)
    with pytest.raises(Garbled):
        unseal(bob.receiving, second)

    alice, bob = connected()
    first = seal(alice.sending, texts[0])
    assert unseal(bob.receiving, first) == texts[0]
    with pytest.raises(Garbled):
        unseal(bob.receiving, first)

    alice, bob = connected()
    unseal(alice.receiving, seal(bob.sending, b""))  # the proof has put the other direction one record ahead
    with pytest.raises(Garbled):
        unseal(alice.receiving, seal(alice.sending, texts[1]))


@pytest.mark.parametrize("position", [8, 2000, -1])
def test_a_damaged_record_leaves_none_of_its_plaintext(position):
    alice, bob = connected()
    record, out = bytearray(seal(alice.sending, b"s" * len(LONG))), bytearray(len(LONG))
    record[position] ^= 1
    with pytest.raises(Garbled):
        bob.receiving.open(memoryview(record)[8:], memoryview(out))
    assert b"ssss" not in out


@pytest.mark.parametrize("whose", ["initiator", "responder"])
def test_striking_aegis_from_a_greeting_breaks_the_handshake(monkeypatch, whose):
    with monkeypatch.context() as patch:
        patch.setattr(aegis, "is_available", bool)
        stripped = handshake.greeting()

    def passed_on(said, by):
        return said.replace(handshake.greeting(), stripped) if by == whose else said

    alice, bob = initiator(), responder()
    with pytest.raises(Garbled):
        alice.feed(passed_on(bob.feed(passed_on(alice.feed(), "initiator")), "responder"))


def test_sealing_releases_the_gil_for_long_records_only():
    alice, bob = connected()
    assert releases_the_gil(lambda: unseal(bob.receiving, seal(alice.sending, bytes(1 << 20))), tries=100_000)
    assert not releases_the_gil(lambda: unseal(bob.receiving, seal(alice.sending, b"a request")), tries=2000)


def wrong_ciphertext(encrypt):
    return lambda key, nonce, plain, associated, into: encrypt(key, nonce, plain, None, into=into)


def ignores_the_tag(decrypt):
    def lax(*arguments, into):
        try:
            return decrypt(*arguments, into=into)
        except ValueError:
            return into

    return lax


@pytest.mark.parametrize(
    ("name", "spoil"),
    [("encrypt", wrong_ciphertext), ("decrypt", ignores_the_tag), ("encrypt", lambda _: lambda: None)],
)
def test_a_binding_that_fails_the_test_vectors_is_not_offered(first_use, monkeypatch, caplog, name, spoil):
    monkeypatch.setattr(binding, name, spoil(getattr(binding, name)))
    assert not aegis.is_available()
    assert "fails AEGIS's test vectors" in caplog.text


@pytest.mark.parametrize("flag", [b"aes", b"avx"])
def test_the_package_is_not_even_imported_on_a_cpu_that_it_does_not_suit(first_use, monkeypatch, flag):
    flags = aegis._cpu_flags() - {flag}
    monkeypatch.setattr(aegis, "_cpu_flags", lambda: flags)
    monkeypatch.delitem(sys.modules, "aeg.aegis256x2")
    assert not aegis.is_available() and "aeg.aegis256x2" not in sys.modules


def test_native_code_is_not_given_a_function_that_disagrees_with_the_binding(first_use, monkeypatch):
    assert all(aegis.addresses())
    aegis.addresses.cache_clear()
    encrypt = binding.encrypt
    monkeypatch.setattr(binding, "encrypt", lambda key, nonce, *rest, into: encrypt(nonce, key, *rest, into=into))
    assert not any(aegis.addresses())


@pytest.mark.parametrize("installed", [True, False])
def test_a_fetch_uses_aegis_if_it_is_installed(first_use, monkeypatch, request, installed):
    opened = []
    decrypt_into = aegis.Aegis.decrypt_into
    monkeypatch.setattr(
        aegis.Aegis, "decrypt_into", lambda *given: opened.append(len(given[3])) or decrypt_into(*given)
    )
    monkeypatch.setattr(records, "addresses", lambda: (0, 0))  # the extension would open them unseen
    if not installed:
        monkeypatch.setitem(sys.modules, "aeg.aegis256x2", None)
    donor, joiner = map(request.getfixturevalue, ("donor", "joiner"))
    state = torch.randint(256, (1 << 20,), dtype=torch.uint8)
    donor.publish(state)
    assert torch.equal(joiner.fetch(donor.ticket).state, state)
    assert sum(opened) > state.nbytes - MIN_AEGIS_RECORD if installed else not opened
