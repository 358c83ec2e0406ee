"""Keeps a session's own system text from being sent a second time, as the `system` parameter.

An Anthropic request has that text in `system`, so it comes along when a recorded request's
parameters are used again. If the session's prompt has been rewritten since, it is the old one.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from turnledger.core.commit import Stream
from turnledger.core.sessions import load_at
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_infrastructure import formats


def without_own_text(stream: Stream[Session], system: Any) -> Any:
    """The caller's part of `system`, which is None if it has none."""
    for own in _own_texts(stream):
        if isinstance(system, str) and isinstance(own, str):
            if system == own or system.endswith(f"\n\n{own}"):
                return system.removesuffix(own).removesuffix("\n\n") or None
        elif isinstance(system, list):
            texts = [own] if isinstance(own, str) else [block.get("text") for block in own]
            if [block.get("text") for block in system[-len(texts) :]] == texts:
                return system[: -len(texts)] or None
    return system


def _own_texts(stream: Stream[Session]) -> Iterator[Any]:
    """A session with no prompt of its own has moved it to the parameter, so it gives none."""
    state = stream.state
    if not (leading := _leading(state)):
        return
    yield from _rendered(leading)
    newest = max(message.version for message in leading)
    is_in_a_fork = state.parent is not None and newest > state.parent[1]
    if is_in_a_fork or any(v < newest and m.role != "system" for v, m in state.live.items()):
        yield from _rendered(_leading(load_at(stream.scope, stream.id.id, newest - 1).state))


def _leading(state: Session) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", state.live.values()))


def _rendered(messages: list[Message]) -> list[Any]:
    return [text] if (text := formats.render("anthropic", messages).get("system")) else []
