"""Builds a request from a session's state and recorded parameters, to send it and to replay it.

Recorded calls depend on every detail here, as they do on the renderers: see `formats.REVISION`.
"""

import json
from base64 import b64encode
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from turnledger_domain.messages import Message, unproven
from turnledger_domain.runs import Runs, versions_in
from turnledger_domain.session.live_context import stale_now
from turnledger_domain.session.state import SessionState
from turnledger_domain.values import clean_json
from turnledger_infrastructure import formats
from turnledger_infrastructure.formats.anthropic import (
    count_cache_marks,
    keep_last_cache_marks,
)
from turnledger_infrastructure.formats.roles import with_system


class Request(NamedTuple):
    """`context` is the part that holds the conversation, and `arguments` the whole."""

    context: dict[str, Any]
    arguments: dict[str, Any]
    digest: str


def build(
    session: SessionState,
    format: str,
    params: Mapping[str, Any],
    reasoning_from: int,
    *,
    strict: Collection[str] = (),
    revision: int = formats.REVISION,
    instead: Iterable[Message] | None = None,
) -> Request:
    """It renders the live context, unless it is given other messages `instead`."""
    model = params.get("model")
    if strict and params.get("instructions"):
        # The server makes `instructions` the one system message that it allows.
        strict = {*strict, "no_system"} if "one_system" in strict else strict
    dialect = formats.Dialect(revision, model if isinstance(model, str) else None, strict)
    chosen = session.live.values() if instead is None else instead
    messages = [unproven(m) if m.version < reasoning_from else m for m in chosen]
    others = {name: value for name, value in params.items() if name != "system"}
    system = clean_json(params.get("system"))
    if system and "no_system" in strict:
        messages[:0] = [Message.system(str(block.get("text", ""))) for block in _blocks(system)]
        system = None
    context = formats.render(
        format, messages, stale=stale_now(session), pinned=session.pinned, dialect=dialect
    )
    if format == "anthropic":
        _lead_anthropic(context, system, others)
    elif system:
        _lead_openai(format, context, system, dialect)
    arguments = context | others
    return Request(context, arguments, digest(session, arguments))


def digest(session: SessionState, arguments: Mapping[str, Any], unsalted: Runs = ()) -> str:
    # With the salts in it, the digest cannot be used to test guesses at an erased message.
    fresh = set(versions_in(unsalted))
    hash = sha256(b"".join(session.salts[v] for v in session.live if v not in fresh))
    hash.update(canonical(arguments))
    return b64encode(hash.digest()).decode()


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode()


def _lead_anthropic(context: dict[str, Any], system: Any, params: Mapping[str, Any]) -> None:
    rendered = context.get("system", [])
    # The caller's own cache marks are deliberate, so those stored in the history give way.
    taken = count_cache_marks(system) + count_cache_marks(params.get("tools"))
    if taken := taken + bool(params.get("cache_control")):
        blocks = rendered if isinstance(rendered, list) else []
        keep_last_cache_marks(blocks, context["messages"], taken=taken)
    if not system:
        return
    if not rendered:
        context["system"] = system
    elif isinstance(system, str) and isinstance(rendered, str):
        context["system"] = f"{system}\n\n{rendered}"
    else:
        context["system"] = _blocks(system) + _blocks(rendered)


def _blocks(system: Any) -> list[Any]:
    return [{"type": "text", "text": system}] if isinstance(system, str) else system


def _lead_openai(
    format: str, context: dict[str, Any], system: Any, dialect: formats.Dialect
) -> None:
    ((key, messages),) = context.items()
    if isinstance(system, list):
        kind = "input_text" if key == "input" else "text"
        system = [{"type": kind, "text": block.get("text", "")} for block in system]
    lead = {"role": "system", "content": system}
    context[key] = [lead, *messages] if dialect.is_first else with_system(format, lead, messages)
