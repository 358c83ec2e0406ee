"""The stored form of an event: a permanent JSON header, a newline, and an erasable JSON body.

docs/record.md describes it for readers in other languages.
"""

from collections.abc import Iterable
from datetime import datetime
from hashlib import sha256
from typing import Any, Generic, TypeVar

import msgspec

from turnledger_domain.charges import Verdict
from turnledger_domain.events import Source
from turnledger_domain.runs import Runs

T = TypeVar("T")

NO_FACTS = msgspec.Raw()

# Invalid UTF-8 inside a JSON string is the one fault that msgspec reports as something else.
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Carry(msgspec.Struct, frozen=True):
    """The earlier events that a load starting here must read, and a digest of their hashes."""

    versions: Runs
    digest: bytes


class Header(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    stream: str
    version: int
    type: str
    time: datetime
    prev: bytes
    digest: bytes
    schema: int = 1
    more: bool = False
    parent: str | None = None
    sources: tuple[Source, ...] = ()
    carry: Carry | None = None
    facts: msgspec.Raw = NO_FACTS
    charge: Verdict | None = None


class Body(msgspec.Struct, Generic[T], omit_defaults=True, gc=False):
    """The salt keeps anyone from testing a guess at an erased body against its digest."""

    salt: bytes
    data: T
    actor: str | None = None
    key: str | None = None
    fingerprint: bytes | None = None
    traceparent: str | None = None


decode_header = msgspec.json.Decoder(Header).decode


def header_or_none(stored: bytes) -> Header | None:
    try:
        return decode_header(stored)
    except UNREADABLE:
        return None


def hash_of(stored: bytes) -> bytes:
    return sha256(stored).digest()


def carry_digest(hashes: Iterable[bytes]) -> bytes:
    return hash_of(b"".join(hashes))


def join(header: bytes, body: bytes | None) -> bytes:
    """The `state` of a stored event."""
    return header if body is None else b"%b\n%b" % (header, body)


def split(state: bytes) -> tuple[bytes, bytes | None]:
    """The header and the body, which is None once erased."""
    header, newline, body = state.partition(b"\n")
    return header, body if newline else None


def facts_of(header: Header) -> dict[str, Any]:
    try:
        return msgspec.json.decode(header.facts, type=dict[str, Any]) if header.facts else {}
    except UNREADABLE:
        return {}


class Marks(msgspec.Struct):
    """What a body holds beside its event."""

    actor: str | None = None
    key: str | None = None


def marks_in(body: bytes) -> Marks:
    try:
        return msgspec.json.decode(body, type=Marks)
    except UNREADABLE:
        return Marks()


def seal_fingerprint(content: bytes, salts: Iterable[bytes]) -> bytes:
    """Bound to every salt of its commit, so that erasing any one body makes it useless."""
    return hash_of(content + b"".join(salts))[:18]
