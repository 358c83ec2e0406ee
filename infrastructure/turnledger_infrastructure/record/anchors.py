"""A copy of every stream's head, kept where those who can write the store cannot reach it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from turnledger_domain.errors import InvalidArgument, NewerFormat
from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.encoding import decode
from turnledger_infrastructure.private_files import replacing
from turnledger_infrastructure.record.layout import hash_of
from turnledger_infrastructure.stores.base import LAST, Head, Store


class Anchor(msgspec.Struct, frozen=True):
    turnledger_anchor: Literal[1]
    tenant: str
    heads: dict[str, Head]


class _Format(msgspec.Struct):
    """It is read first, because a later release may lay out the rest differently."""

    turnledger_anchor: int


def take(store: Store, tenant: str, wanted: Callable[[StreamId], bool]) -> Anchor:
    streams = filter(None, map(StreamId.parse, sorted(store.streams_of(tenant))))
    heads = {s.name: head for s in streams if wanted(s) and (head := store.head(s.name))}
    return Anchor(1, tenant, heads)


def check(store: Store, anchor: Anchor, wanted: Callable[[StreamId], bool]) -> Iterator[Problem]:
    """A stream may have grown, but must still hold the very event that was anchored."""
    for name, (version, hash) in anchor.heads.items():
        stream = StreamId.parse(name)
        if stream is None or not wanted(stream):
            continue
        rows = store.read(name, 1, min(version, LAST), 1, desc=True)
        if not rows:
            reason = f"the anchor has it up to version {version}, and it is missing"
            yield Problem(stream, 1, reason, "missing")
        elif rows[0][1] < version:
            reason = f"the tail is missing, up to the anchor's version {version}"
            yield Problem(stream, rows[0][1] + 1, reason, "missing")
        elif hash_of(rows[0][3]) != hash:
            reason = "the history up to here is not the one that was anchored, so it was rewritten"
            yield Problem(stream, version, reason, "diverged")


def load(path: Path, tenant: str) -> Anchor:
    try:
        text = decode(path.read_bytes())
        if msgspec.json.decode(text, type=_Format).turnledger_anchor > 1:
            raise NewerFormat(f"{path} was saved by a later release. Upgrade Turnledger.")
        anchor = msgspec.json.decode(text, type=Anchor)
    except (OSError, ValueError, RecursionError, BadLine) as error:
        raise InvalidArgument(f"{path} cannot be read as an anchor: {error}") from None
    streams = [StreamId.parse(name) for name in anchor.heads]
    if anchor.tenant != tenant:
        raise InvalidArgument(f"{path} anchors tenant {anchor.tenant}. Verify as that tenant.")
    if not all(stream and stream.tenant == tenant for stream in streams):
        raise InvalidArgument(f"{path} is damaged: it names a stream that is not this tenant's.")
    return anchor


def save(anchor: Anchor, path: Path) -> None:
    """An older anchor is replaced whole, and nothing else is replaced at all."""
    if path.exists() and (path.is_dir() or path.stat().st_size):
        load(path, anchor.tenant)
    try:
        with replacing(path) as file:
            file.write(msgspec.json.encode(anchor) + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InvalidArgument(
            f"The anchor cannot be written to {path}: {error.strerror}."
        ) from None
