"""A guarded call's parameters: what `send` is given, kept in step with what is recorded."""

from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from typing import Any

from turnledger.model_calls.credentials import Credentials
from turnledger.model_calls.recordable import is_class, is_transport, recordable
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.values import MAX_DEPTH, clean_text
from turnledger_infrastructure.formats.fields import is_model

_SUPPLY_CONTEXT = ("messages", "input", "previous_response_id", "conversation")


class Parameters:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._transport = {n: v for n, v in given.items() if is_transport(n, v)}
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
