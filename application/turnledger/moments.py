"""Finds the version that a number or a time names, in as much of a history as is sound."""

from datetime import datetime
from typing import TypeVar

from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain.errors import InvalidArgument, SessionQuarantined
from turnledger_domain.folds import Aggregate
from turnledger_domain.session.aggregate import Session
from turnledger_domain.streams import StreamId, require_version
from turnledger_domain.values import checked_count, checked_time

A = TypeVar("A", bound=Aggregate)


def load_at(
    scope: Scope, session_id: str, version: int | None, at: datetime | str | None = None
) -> Stream[Session]:
    if version is None and at is None:
        stream, head = scope.find(session_id)
        return Stream(scope, stream, Session, head)
    return load_moment(scope, scope.locate(session_id), Session, version, at)


def load_moment(
    scope: Scope,
    stream: StreamId,
    aggregate: type[A],
    version: int | None,
    at: datetime | str | None,
) -> Stream[A]:
    if version is not None and at is not None:
        raise InvalidArgument("Give a version or a time, not both.")
    moment = (
        checked_time(at, "at") if version is None else checked_count(version, "version", least=1)
    )
    try:
        version = _version(scope, stream, moment, scope.head(stream).version)
    except SessionQuarantined as damage:
        sound = damage.version - 1
        if sound < 1 or (isinstance(moment, int) and moment > sound):
            raise
        version = _version(scope, stream, moment, sound)
        if isinstance(moment, datetime) and version == sound:
            raise  # Only the damaged event could say whether that time falls before it.
    return Stream(scope, stream, aggregate, scope.parts.reader.tip(stream, version))


def _version(scope: Scope, stream: StreamId, moment: int | datetime, last: int) -> int:
    reader = scope.parts.reader
    if isinstance(moment, int):
        require_version(stream, moment, last)
        return moment
    if version := reader.version_at(stream, moment, last):
        return version
    raise InvalidArgument(
        f"{stream} did not exist at {moment.isoformat()}. "
        f"It began at {reader.at(stream, 1).time.isoformat()}."
    )
