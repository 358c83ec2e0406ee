"""Explains a quarantine, and salvages what came before the damage. It never edits the evidence."""

import msgspec

from turnledger.moments import load_at
from turnledger.opening import branch
from turnledger.scope import Scope
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.diagnosis import diagnose
from turnledger_infrastructure.urls import path_in


class Recovery(msgspec.Struct, frozen=True):
    """`problem` is None for a sound session.

    Versions up to `sound_until` can be salvaged, and the `lost` events after it cannot: any tool
    calls among them may have run. `open_calls` will hold the `salvaged` session until resolved.
    """

    session_id: str
    problem: Problem | None
    sound_until: int
    lost: int
    open_calls: list[OpenCall] = []
    salvaged: str | None = None


def recover(scope: Scope, session_id: str, salvage: bool, new_id: str | None) -> Recovery:
    if new_id is not None and not salvage:
        raise InvalidArgument("A new id is used only when salvaging.")
    stream, store = scope.locate(session_id), scope.parts.store
    last = scope.last_version(stream)
    problem = diagnose(store, stream)
    if problem is None:
        if salvage:
            raise InvalidArgument(f"{stream} is not damaged. Resume it, or fork it.")
        return Recovery(stream.id, None, last, 0)
    scope.parts.runner.mark_damaged([problem])
    sound = _last_whole_step(scope, stream, (problem.version or 1) - 1)
    if not sound:
        if salvage:
            raise InvalidArgument(
                f"{problem} Nothing before that can be salvaged. Restore a backup."
            )
        return Recovery(stream.id, problem, 0, last)
    base = load_at(scope, stream.id, sound)
    salvaged = None
    if salvage:
        salvaged = branch(base, new_id, None, {"salvaged_at": str(sound)}, salvage=True).id.id
    return Recovery(stream.id, problem, sound, last - sound, base.state.open_calls, salvaged)


def _last_whole_step(scope: Scope, stream: StreamId, version: int) -> int:
    """Step back out of a rewrite, or from between a context and its user message."""
    while version > 0 and load_at(scope, stream.id, version).state.is_mid_step:
        version -= 1
    return max(version, 0)


def rebuild_order(url: str) -> int:
    """Make a JSONL store's order file afresh from its streams, and return the last position.

    This takes a URL because such a store refuses to open without that file.
    """
    if not (isinstance(url, str) and url.startswith("jsonl://")):
        raise InvalidArgument("Only a jsonl:/// store has an order file to rebuild.")
    from turnledger_infrastructure.stores import jsonl  # It loads only on POSIX.

    return jsonl.rebuild_order(path_in(url))
