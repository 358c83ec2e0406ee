"""Which of a call's parameters are recorded, and how they are stored."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from hashlib import sha256
from inspect import signature
from typing import Any, TypeAlias, get_origin

import msgspec

from turnledger.features.model_calls import requests
from turnledger.features.model_calls.credentials import Credentials
from turnledger_domain.briefing import sources_in
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_domain.events import Source
from turnledger_domain.model_calls.events import ModelCalled, ParameterStored, Stored
from turnledger_domain.values import MAX_DEPTH, clean_json, clean_text
from turnledger_infrastructure.formats.fields import is_model

# These say how to reach a provider, not what to ask it, and several hold credentials.
_TRANSPORT = {
    *("timeout", "max_retries", "num_retries", "client", "http_client"),
    *("extra_headers", "extra_query", "headers", "default_headers"),
    *("api_key", "api_base", "base_url", "api_version", "azure_ad_token", "vertex_credentials"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
}

# After the first two come the names of a conversation that a server keeps.
_SUPPLY_CONTEXT = (
    *("messages", "input", "previous_response_id", "previous_message_id"),
    *("previous_interaction_id", "conversation", "conversation_id", "thread", "thread_id"),
)

_ALWAYS_APART = ("tools", "system", "instructions")
_LARGEST_INLINE = 256

Quotes: TypeAlias = Mapping[str, tuple[Source, ...]]
"""By a parameter's name, the sources of the briefings in it."""


def recordable(given: Mapping[str, Any], credentials: Credentials) -> dict[str, Any]:
    """Every digest and fingerprint is made from this, so none can confirm a guess at a secret."""
    plain = {n: _recorded(n, value) for n, value in given.items() if not is_transport(n, value)}
    return credentials.taken_from(plain)


def quotes_in(params: Mapping[str, Any]) -> Quotes:
    return {name: sources for name, value in params.items() if (sources := sources_in(value))}


def is_transport(name: str, value: object) -> bool:
    """Whether a parameter is no part of the request itself."""
    return name in _TRANSPORT or _is_omitted(value)


def _is_omitted(value: object) -> bool:
    return type(value).__name__ in ("NotGiven", "Omit")


def is_class(value: object) -> bool:
    return isinstance(value, type) or get_origin(value) is not None


def _recorded(name: str, value: object) -> Any:
    try:
        return clean_json(_as_json(value, 0))
    except InvalidMessage as error:
        raise InvalidArgument(
            f"{name}= cannot be recorded. {error} If it is no part of the request, bind it to "
            "`send` with functools.partial."
        ) from None


def _as_json(value: Any, depth: int) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str) or depth > MAX_DEPTH:
        return value
    if is_class(value):
        return _schema(value)
    if is_model(value):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        given = ((key, item) for key, item in value.items() if not _is_omitted(item))
        # As in JSON, a number that is a key becomes text. `logit_bias` is often written so.
        return {str(k) if type(k) is int else k: _as_json(v, depth + 1) for k, v in given}
    if isinstance(value, list | tuple):
        return [_as_json(item, depth + 1) for item in value]
    return value


def _schema(cls: Any) -> Any:
    try:
        if hasattr(cls, "model_json_schema"):
            return cls.model_json_schema()
        if get_origin(cls) is None and issubclass(cls, msgspec.Struct):
            return msgspec.json.schema(cls)
        from pydantic import TypeAdapter

        return TypeAdapter(cls).json_schema()
    except (TypeError, RuntimeError):
        raise InvalidMessage(
            f"The class {getattr(cls, '__name__', cls)} has no JSON schema."
        ) from None


class Parameters:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._transport = {n: v for n, v in given.items() if is_transport(n, v)}
        self.quotes = quotes_in(given)
        self._asked = {n: _copied(v) for n, v in given.items() if n not in self._transport}
        self._transport.pop("system", None)
        for name in _SUPPLY_CONTEXT:
            self._transport.pop(name, None)
        self.credentials = Credentials()
        self.credentials.taken_from(self._transport)  # Never recorded, but an error may quote them.
        self.recorded = recordable(self._asked, self.credentials)
        self._guessed = False
        _refuse_other_context(self.recorded)
        _check_system(self.recorded.get("system"))

    def set(self, name: str, value: int | bool) -> None:
        self._asked[name] = self.recorded[name] = value
        self._transport.pop(name, None)

    def set_system(self, system: object) -> None:
        self.recorded["system"] = system
        if system is None:
            self._drop("system")

    def ask_for_stream(self, send: Callable[..., object]) -> None:
        """An SDK's `create` needs `stream=True`, and its `.stream` refuses it."""
        try:
            accepted = signature(send).parameters
        except (TypeError, ValueError):
            return self._guess_stream()
        if "stream" in accepted:
            return self.set("stream", True)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            return self._guess_stream()
        return self._drop("stream")

    def _guess_stream(self) -> None:
        self._guessed = "stream" not in self._asked
        self.set("stream", True)

    def retract_guess(self, error: Exception) -> bool:
        """True if the error shows that `send` wraps a `.stream`, which is then not asked again."""
        wrong = self._guessed and isinstance(error, TypeError) and "'stream'" in str(error)
        if wrong:
            self._guessed = False
            self._drop("stream")
        return wrong

    def _drop(self, name: str) -> None:
        self._asked.pop(name, None)
        self.recorded.pop(name, None)

    def to_send(self) -> dict[str, Any]:
        """A fresh copy, which `send` may change. `system` is not in it: it joins the context."""
        asked = {name: _copied(value) for name, value in self._asked.items() if name != "system"}
        return asked | self._transport


def _refuse_other_context(params: Mapping[str, Any]) -> None:
    extra = params.get("extra_body")
    for fields in (params, extra if isinstance(extra, dict) else {}):
        for name in _SUPPLY_CONTEXT:
            if fields.get(name) is not None or (name in fields and name in ("messages", "input")):
                raise InvalidArgument(
                    f"The session supplies the conversation, so {name}= cannot be given. "
                    "Append the messages to the session instead."
                )
        if fields.get("background"):
            raise InvalidArgument("A background response has no reply to record. Leave it off.")


def _check_system(system: object) -> None:
    is_blocks = isinstance(system, list) and all(isinstance(block, dict) for block in system)
    if not (system is None or isinstance(system, str) or is_blocks):
        raise InvalidArgument(f"system= is text or a list of blocks, not {type(system).__name__}.")


def _copied(value: Any, depth: int = 0) -> Any:
    """An iterator becomes a list, to outlast a retry. An SDK's own kinds of object stay as is."""
    if isinstance(value, str):
        return clean_text(value)
    if (
        depth > MAX_DEPTH
        or isinstance(value, bytes | bytearray)
        or is_class(value)
        or is_model(value)
    ):
        return value
    if type(value) is dict:
        return {_copied(key): _copied(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return [_copied(item, depth + 1) for item in value]
    return value


def split(
    last: ModelCalled,
    params: Mapping[str, Any],
    version: int,
    quotes: Quotes,
    apart: Collection[str] = (),
) -> tuple[list[ParameterStored], dict[str, Any], dict[str, Stored]]:
    """The events to write after `version`, the small parameters, and where the others are."""
    events: list[ParameterStored] = []
    inline, stored = {}, {}
    for name, value in params.items():
        may_be_inline = name not in _ALWAYS_APART and name not in apart and name not in quotes
        if may_be_inline and len(requests.canonical(value)) <= _LARGEST_INLINE:
            inline[name] = value
        elif is_unchanged(last, name, value):
            stored[name] = last.stored[name]
        else:
            events.append(ParameterStored(name, value, quotes.get(name, ())))
            stored[name] = Stored(version + len(events), _fingerprint(value))
    return events, inline, stored


def is_unchanged(last: ModelCalled, name: str, value: object) -> bool:
    """Whether a parameter that is stored apart is as it was in that attempt."""
    stored = last.stored.get(name)
    return stored is not None and stored.fingerprint == _fingerprint(value)


def _fingerprint(value: object) -> str:
    # Not canonical: a model fills in a schema's properties in the order that they are written.
    return sha256(json.dumps(value).encode()).hexdigest()[:24]
