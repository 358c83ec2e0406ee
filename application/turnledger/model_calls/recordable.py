"""A call's parameters as they are recorded: as JSON, and with no credentials."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, get_origin

import msgspec

from turnledger.model_calls.credentials import Credentials
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_domain.values import MAX_DEPTH, clean_json
from turnledger_infrastructure.formats.fields import is_model

# These say how to reach a provider, not what to ask it, and several hold credentials.
_TRANSPORT = {
    *("timeout", "max_retries", "num_retries", "client", "http_client"),
    *("extra_headers", "extra_query", "headers", "default_headers"),
    *("api_key", "api_base", "base_url", "api_version", "azure_ad_token", "vertex_credentials"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
}


def recordable(given: Mapping[str, Any], credentials: Credentials) -> dict[str, Any]:
    """Every digest and fingerprint is made from this, so none can confirm a guess at a secret."""
    plain = {n: _recorded(n, value) for n, value in given.items() if not is_transport(n, value)}
    return credentials.taken_from(plain)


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
