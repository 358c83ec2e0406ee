"""The primitives, all from `cryptography` or the standard library."""

import hmac
import os

from turnledger_domain.errors import MissingExtra

KEY_BYTES, NONCE_BYTES = 32, 12
_TAG_BYTES = 16


def require_extra() -> None:
    try:
        import cryptography  # noqa: F401
    except ImportError:
        raise MissingExtra("A keyring needs cryptography", extra="encryption") from None


class Key:
    """An AES-256-GCM key. What it encrypts is a random nonce, the ciphertext and the tag."""

    def __init__(self, secret: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.gcm, self.refusals = AESGCM(secret), (InvalidTag, ValueError)

    def encrypt(self, plain: bytes, context: bytes = b"") -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self.gcm.encrypt(nonce, plain, context)

    def decrypt(self, stored: bytes, context: bytes = b"") -> bytes | None:
        """None if it was changed, or is not from this key and context."""
        try:
            return self.gcm.decrypt(stored[:NONCE_BYTES], stored[NONCE_BYTES:], context)
        except self.refusals:
            return None


def proof_of(secret: bytes, log: str, stream: str) -> bytes:
    """It tells whether a key is the one that was made for this stream, and nothing of the key."""
    return hmac.digest(secret, f"proof {log} {stream}".encode(), "sha256")[:_TAG_BYTES]


class ViewKeys:
    """Implements the projections' `Cipher`, with keys that are derived from the store's own."""

    def __init__(self, store_secret: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        def derived(use: bytes, length: int) -> bytes:
            return HKDF(SHA256(), length, None, b"turnledger views " + use).derive(store_secret)

        self._key = Key(derived(b"bytes", KEY_BYTES))
        self.encrypt, self.decrypt = self._key.encrypt, self._key.decrypt
        self._siv: AESSIV = AESSIV(derived(b"text", 2 * KEY_BYTES))
        self._mac = hmac.new(derived(b"digests", KEY_BYTES), digestmod="sha256")

    def encrypt_alike(self, plain: bytes) -> bytes:
        return self._siv.encrypt(b"\1" + plain, None)  # Some releases refuse an empty text.

    def decrypt_alike(self, stored: bytes) -> bytes | None:
        try:
            return self._siv.decrypt(stored, None)[1:]
        except self._key.refusals:
            return None

    def digest(self, plain: bytes) -> bytes:
        mac = self._mac.copy()
        mac.update(plain)
        return mac.digest()[:_TAG_BYTES]
