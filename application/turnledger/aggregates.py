"""Names a team's aggregates, lists them, and says whose they are."""

from typing import TypeVar

from turnledger.scope import Scope
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.folds import Aggregate
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.registry import NAMESPACED

Absent = TypeVar("Absent")


def kind_of(aggregate: type[Aggregate]) -> str:
    kind = getattr(aggregate, "kind", "")
    is_aggregate = isinstance(aggregate, type) and issubclass(aggregate, Aggregate)
    if not is_aggregate or not NAMESPACED.fullmatch(kind):
        raise InvalidArgument(
            f"{aggregate!r} must be a subclass of turnledger.extend.Aggregate with a "
            'namespaced kind, such as kind = "acme.budget".'
        )
    return kind


def user_for(scope: Scope, aggregate: type[Aggregate], user: str | None) -> str | None:
    """The user whose aggregates are meant. None reaches all of the tenant's."""
    if not aggregate.ownable:
        if user is not None:
            raise InvalidArgument(
                f"A {aggregate.__name__} belongs to the tenant. Leave out user, or set "
                "ownable = True on the class."
            )
        return None
    owner, allowed = scope.user_filter(user)
    if not allowed:
        raise InvalidArgument("This ledger is for one user, and cannot reach another's.")
    return owner


def require_owner(scope: Scope, stream: StreamId, user: str | None) -> None:
    if owner_of(scope.parts.store, stream)[0] != user:
        raise scope.not_found(stream)


def ids(scope: Scope, aggregate: type[Aggregate], user: str | None) -> list[str]:
    store, wanted = scope.parts.store, (scope.tenant, kind_of(aggregate))
    owner = user_for(scope, aggregate, user)
    return sorted(
        stream.id
        for stream in map(StreamId.parse, store.streams())
        if stream
        and (stream.tenant, stream.kind) == wanted
        and not has_ended(store, stream)
        and (owner is None or owner_of(store, stream)[0] == owner)
    )


def chosen(
    absent: Absent, session_id: str | Absent, *pairs: tuple[type[Aggregate], str | Absent] | Absent
) -> tuple[str, str | Absent]:
    """The kind and id of the one stream that some selectors name, if they name any."""
    named = [(SESSION, session_id)] if session_id is not absent else []
    for pair in pairs:
        if isinstance(pair, tuple) and len(pair) == 2:
            named += [(kind_of(pair[0]), pair[1])] if pair[1] is not absent else []
        elif pair is not absent:
            raise InvalidArgument('Name an aggregate by its class and id: (Budget, "support").')
    if len(named) > 1:
        raise InvalidArgument("Give only one of session_id, work and aggregate.")
    return named[0] if named else (SESSION, absent)
