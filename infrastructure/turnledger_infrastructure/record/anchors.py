"""A copy of every stream's head, kept where those who can write the store cannot change it."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from turnledger_domain.errors import InvalidArgument, NewerFormat
from turnledger_domain.ports import Problem
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.encoding import decode
from turnledger_infrastructure.private_files import replacing
from turnledger_infrastructure.record.layout import hash_of
from turnledger_infrastructure.record.signatures import Given
from turnledger_infrastructure.stores.base import LAST, Head, Store, tenant_in


class Anchor(msgspec.Struct, frozen=True):
    """With no `tenant` it is of the whole store, and in format 2, which 0.1.0 knows to refuse."""

    turnledger_anchor: Literal[1, 2]
    tenant: str | None
    heads: dict[str, Head]

    def reaches_beyond(self, tenant: str) -> bool:
        return any(tenant_in(name) != tenant for name in self.heads)


class Loaded(NamedTuple):
    """`fields` are all that the file says, as a signature covers them."""

    anchor: Anchor
    fields: dict[str, Any]
    name: str


class _Format(msgspec.Struct):
    """It is read first, because a later release may lay out the rest differently."""

    turnledger_anchor: int


def take(store: Store, tenant: str | None) -> Anchor:
    names = store.streams() if tenant is None else store.streams_of(tenant)
    streams = filter(None, map(StreamId.parse, sorted(names)))
    # The journal is left out because no copy has it.
    heads = {s.name: head for s in streams if s != ERASURES and (head := store.head(s.name))}
    return Anchor(2 if tenant is None else 1, tenant, heads)


def check(store: Store, anchor: Anchor, wanted: Callable[[StreamId], bool]) -> Iterator[Problem]:
    return _compare(store, anchor.heads, wanted, "the anchor has it")


def check_again(
    store: Store, heads: Mapping[str, Head], wanted: Callable[[StreamId], bool]
) -> Iterator[Problem]:
    return _compare(store, heads, wanted, "an anchor that was checked earlier has it")


def check_removals(
    store: Store, tenant: str | None, wanted: Callable[[StreamId], bool]
) -> Iterator[Problem]:
    """The store anchors a stream itself when someone deletes from it."""
    heads = store.removed_heads(tenant)
    return _compare(store, heads, wanted, "before rows were deleted, the store had it")


def _compare(
    store: Store, heads: Mapping[str, Head], wanted: Callable[[StreamId], bool], witness: str
) -> Iterator[Problem]:
    """A stream may have grown, but must still hold the very event that was anchored."""
    is_gone = cache(lambda tenant: bool(tenant) and not store.streams_of(tenant))
    for name, (version, hash) in heads.items():
        stream = StreamId.parse(name)
        if stream is None or not wanted(stream):
            continue
        rows = store._headers().read(name, 1, max(min(version, LAST), 0), 1, desc=True)
        had = f"{witness} up to version {version}"
        if not rows:
            rest = f", as is all of tenant {stream.tenant}" if is_gone(stream.tenant) else ""
            yield Problem(stream, 1, f"{had}, and it is missing{rest}", "missing")
        elif rows[0][1] < version:
            yield Problem(stream, rows[0][1] + 1, f"{had}, and the tail is missing", "missing")
        elif hash_of(rows[0][3]) != hash:
            reason = f"{had} with another history, so it was rewritten"
            yield Problem(stream, version, reason, "diverged")


def load(given: Given) -> Loaded:
    # A key that is given by mistake must not be repeated as if it were a path.
    if isinstance(given, str) and ('"turnledger_anchor"' in given or "-----BEGIN" in given):
        given = given.encode(errors="replace")
    name = "The value given" if isinstance(given, bytes) else str(given)
    try:
        text = decode(given if isinstance(given, bytes) else Path(given).read_bytes())
        if msgspec.json.decode(text, type=_Format).turnledger_anchor > 2:
            raise NewerFormat(f"{name} was saved by a later release. Upgrade Turnledger.")
        return Loaded(msgspec.json.decode(text, type=Anchor), msgspec.json.decode(text), name)
    except (OSError, ValueError, RecursionError, BadLine) as error:
        raise InvalidArgument(f"{name} cannot be read as an anchor: {error}") from None


def require_of(tenant: str, loaded: Loaded) -> None:
    """An anchor of the whole store is every tenant's."""
    anchor, _, name = loaded
    if anchor.tenant not in (tenant, None):
        raise InvalidArgument(f"{name} anchors tenant {anchor.tenant}. Verify as that tenant.")
    if not all(map(StreamId.parse, anchor.heads)) or (
        anchor.tenant is not None and anchor.reaches_beyond(tenant)
    ):
        raise InvalidArgument(f"{name} is damaged: it names a stream that it cannot cover.")


def require_replaceable(path: Path, tenant: str, all_tenants: bool) -> None:
    """Only an anchor is replaced, and only by one that covers as much."""
    if path.exists() and (path.is_dir() or path.stat().st_size):
        require_of(tenant, old := load(path))
        if not all_tenants and old.anchor.reaches_beyond(tenant):
            raise InvalidArgument(
                f"{path} anchors every tenant, and the new anchor would cover only {tenant}. "
                "Name another file, or verify all tenants."
            )


def save(anchor: bytes, path: Path) -> None:
    try:
        with replacing(path) as file:
            file.write(anchor)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InvalidArgument(
            f"The anchor cannot be written to {path}: {error.strerror}."
        ) from None
