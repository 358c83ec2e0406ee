"""Ed25519 signatures on anchors and exports. docs/record.md says which bytes are signed.

Both start with a JSON object that says which it is, so a signature fits no other kind of file.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from turnledger_domain.errors import InvalidArgument, MissingExtra
from turnledger_domain.ports import Problem
from turnledger_infrastructure.importers.encoding import decode

Given: TypeAlias = str | PathLike[str] | bytes
"""A file's path, or what the file would hold."""

_PURPOSE = b"turnledger signature 1\n"
_MOST_KEY_BYTES = 2**16
_MAKE = {
    "private": "openssl genpkey -algorithm ed25519 -out key.pem",
    "public": "openssl pkey -in key.pem -pubout -out key.pub",
}


class Signer:
    def __init__(self, private_key: Given) -> None:
        self._key = _load(private_key, "private")

    def signed(self, opening: msgspec.Struct, lines: Iterable[bytes], now: datetime) -> bytes:
        """The opening line, with a signature of it and of the `lines`, which have no newlines."""
        fields = msgspec.to_builtins(opening)
        fields["signed_at"] = now.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        fields["signature"] = b64encode(self._key.sign(_message(fields, lines))).decode()
        return msgspec.json.encode(fields) + b"\n"


class Checker:
    def __init__(self, public_key: Given) -> None:
        self._key = _load(public_key, "public")

    def problem(self, what: str, opening: dict[str, Any], lines: Iterable[bytes]) -> Problem | None:
        from cryptography.exceptions import InvalidSignature

        if "signature" not in opening:
            return Problem(None, None, f"the {what} is not signed", "unproven")
        with suppress(InvalidSignature, ValueError, TypeError, RecursionError):
            signature = b64decode(opening["signature"], validate=True)
            self._key.verify(signature, _message(opening, lines))
            return None
        return Problem(None, None, f"the {what} was altered, or signed by another key", "unproven")


def public_pem(given: Given) -> bytes:
    """For a key that checks several files, since a pipe can be read only once."""
    _load(pem := _pem(given, "public"), "public")
    return pem


def _message(opening: dict[str, Any], lines: Iterable[bytes]) -> bytes:
    """The opening is signed as a value, so that an anchor survives a JSON column or a formatter."""
    fields = {name: value for name, value in opening.items() if name != "signature"}
    digest = sha256(msgspec.json.encode(fields, order="sorted") + b"\n")
    for line in lines:
        digest.update(line + b"\n")
    return _PURPOSE + digest.digest()


def _load(given: Given, half: str) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise MissingExtra("Signatures need cryptography", extra="encryption") from None

    pem = _pem(given, half)
    key: object = None
    if half == "private" and b"PUBLIC KEY-----" in pem and b"PRIVATE KEY-----" not in pem:
        raise InvalidArgument("The key to sign with is a public key. Give its private half.")
    if half == "public" and b"PRIVATE KEY-----" in pem:
        raise InvalidArgument(
            "The key to check with is a private key, which only the signer should have. "
            f"Give its public half:  {_MAKE[half]}"
        )
    try:
        if half == "private":
            key = serialization.load_pem_private_key(pem, password=None)
        else:
            key = serialization.load_pem_public_key(pem)
    except TypeError:
        raise InvalidArgument(
            "The private key is protected by a passphrase. Give it decrypted, as "
            "`openssl pkey -in key.pem` prints it."
        ) from None
    except ValueError:
        raise InvalidArgument(
            f"The {half} key is not in the PEM form that this writes:  {_MAKE[half]}"
        ) from None
    except UnsupportedAlgorithm:
        pass
    if not isinstance(key, ed25519.Ed25519PrivateKey | ed25519.Ed25519PublicKey):
        raise InvalidArgument(f"The {half} key is not an Ed25519 key. Make one:  {_MAKE[half]}")
    return key


def _pem(given: Given, half: str) -> bytes:
    """No error repeats what was given, because what looks like a path may be the key itself."""
    if isinstance(given, str) and "-----BEGIN" in given:
        return given.encode(errors="replace")
    if not isinstance(given, bytes):
        try:
            with Path(given).open("rb") as file:
                given = file.read(_MOST_KEY_BYTES)
        except (OSError, ValueError, TypeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "That is not a path"
            raise InvalidArgument(
                f"The {half} key cannot be read: {cause}. Give a PEM file's path, or its content."
            ) from None
    return decode(given, "replace").encode()
