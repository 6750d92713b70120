"""The objects of the Noise specification (revision 34), for Noise_IKpsk2_25519_AESGCM_SHA256."""

from __future__ import annotations

import hashlib
import hmac

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

PROTOCOL_NAME = b"Noise_IKpsk2_25519_AESGCM_SHA256"  # exactly HASHLEN bytes, so it is the first hash as it is
TAG_BYTES = 16
PUBLIC_KEY_BYTES = 32
_REKEY_NONCE = 2**64 - 1


class Garbled(Exception):
    """Bytes were changed on the way, or were sealed with another key."""


def public_key(private: X25519PrivateKey) -> bytes:
    return private.public_key().public_bytes_raw()


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise Garbled("an invalid public key") from None


def _hmac(key: bytes, data: bytes) -> bytes:
    # `hmac.digest` gives up the GIL, which beside a busy training thread adds 5 ms to each of a handshake's 27 calls.
    return hmac.new(key, data, "sha256").digest()


def _nonce(count: int) -> bytes:
    return count.to_bytes(12, "big")


class CipherState:
    def __init__(self, key: bytes) -> None:
        self._aead = AESGCM(key)
        self.count = 0

    def next_count(self) -> int:
        """Use up a message's number."""
        self.count += 1
        return self.count - 1

    def _next_nonce(self) -> bytes:
        return _nonce(self.next_count())

    def encrypt(self, plain: bytes, associated: bytes = b"") -> bytes:
        return self._aead.encrypt(self._next_nonce(), plain, associated)

    def decrypt(self, sealed: bytes, associated: bytes = b"") -> bytes:
        plain = bytearray(max(0, len(sealed) - TAG_BYTES))
        self.decrypt_into(memoryview(sealed), memoryview(plain), associated)
        return bytes(plain)

    def encrypt_into(self, plain: bytes | memoryview, out: memoryview) -> None:
        self._aead.encrypt_into(self._next_nonce(), plain, None, out)

    def decrypt_into(self, sealed: memoryview, out: memoryview, associated: bytes = b"") -> None:
        """On failure the contents of `out` are lost."""
        try:
            self._aead.decrypt_into(self._next_nonce(), sealed, associated, out)
        except InvalidTag:
            raise Garbled("a record failed authentication") from None

    def rekey(self) -> None:
        self._aead = AESGCM(self._aead.encrypt(_nonce(_REKEY_NONCE), bytes(32), None)[:32])


class SymmetricState:
    """Encryption always follows a key here: in a PSK pattern the first token already mixes one in."""

    _cipher: CipherState

    def __init__(self, prologue: bytes) -> None:
        self._chaining_key = self._hash = PROTOCOL_NAME
        self.mix_hash(prologue)

    def _hkdf(self, material: bytes, outputs: int) -> list[bytes]:
        secret = _hmac(self._chaining_key, material)
        keys = [b""]
        for number in range(1, outputs + 1):
            keys.append(_hmac(secret, keys[-1] + bytes([number])))
        return keys[1:]

    def mix_hash(self, data: bytes) -> None:
        self._hash = hashlib.sha256(self._hash + data).digest()

    def mix_key(self, material: bytes) -> None:
        self._chaining_key, key = self._hkdf(material, 2)
        self._cipher = CipherState(key)

    def mix_ephemeral(self, public: bytes) -> None:
        self.mix_hash(public)
        self.mix_key(public)

    def mix_key_and_hash(self, material: bytes) -> None:
        self._chaining_key, hashed, key = self._hkdf(material, 3)
        self.mix_hash(hashed)
        self._cipher = CipherState(key)

    def encrypt_and_hash(self, plain: bytes) -> bytes:
        sealed = self._cipher.encrypt(plain, self._hash)
        self.mix_hash(sealed)
        return sealed

    def decrypt_and_hash(self, sealed: bytes) -> bytes:
        plain = self._cipher.decrypt(sealed, self._hash)
        self.mix_hash(sealed)
        return plain

    def side_keys(self, label: bytes, count: int) -> list[bytes]:
        """Keys beside the handshake, which leave it as it is.

        Noise itself feeds the chaining key 0 or 32 bytes, so a label of another length cannot collide.
        """
        return self._hkdf(label, count)

    def side_cipher(self, label: bytes) -> CipherState:
        return CipherState(*self.side_keys(label, 1))

    def split(self) -> tuple[CipherState, CipherState]:
        """The initiator's sending cipher, then the responder's."""
        first, second = self._hkdf(b"", 2)
        return CipherState(first), CipherState(second)
