"""Keeps large parameters apart from the attempts, so that each is stored only when it changes."""

import json
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

from turnledger.model_calls import requests
from turnledger.model_calls.events import ModelCalled, ParameterStored, Stored

_ALWAYS_APART = ("tools", "system", "instructions")
_LARGEST_INLINE = 256


def split(
    last: ModelCalled, params: Mapping[str, Any], version: int, apart: Collection[str] = ()
) -> tuple[list[ParameterStored], dict[str, Any], dict[str, Stored]]:
    """The events to write after `version`, the small parameters, and where the others are."""
    events: list[ParameterStored] = []
    inline, stored = {}, {}
    for name, value in params.items():
        may_be_inline = name not in _ALWAYS_APART and name not in apart
        if may_be_inline and len(requests.canonical(value)) <= _LARGEST_INLINE:
            inline[name] = value
        elif is_unchanged(last, name, value):
            stored[name] = last.stored[name]
        else:
            events.append(ParameterStored(name, value))
            stored[name] = Stored(version + len(events), _fingerprint(value))
    return events, inline, stored


def is_unchanged(last: ModelCalled, name: str, value: object) -> bool:
    """Whether a parameter that is stored apart is as it was in that attempt."""
    stored = last.stored.get(name)
    return stored is not None and stored.fingerprint == _fingerprint(value)


def _fingerprint(value: object) -> str:
    # Not canonical: a model fills in a schema's properties in the order that they are written.
    return sha256(json.dumps(value).encode()).hexdigest()[:24]
