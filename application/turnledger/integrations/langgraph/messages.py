"""A LangChain message as JSON without its id, and back. `content` makes the ledger's message."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from langchain_core import messages as lc
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnledger import Message
from turnledger.extend import original_of
from turnledger.integrations.langgraph.packing import Packer, Unpacker, equal

_CLASSES: dict[str, type[BaseMessage]] = {
    "human": lc.HumanMessage,
    "ai": lc.AIMessage,
    "system": lc.SystemMessage,
    "tool": lc.ToolMessage,
    "function": lc.FunctionMessage,
    "chat": lc.ChatMessage,
    "human chunk": lc.HumanMessageChunk,
    "ai chunk": lc.AIMessageChunk,
    "system chunk": lc.SystemMessageChunk,
    "tool chunk": lc.ToolMessageChunk,
    "function chunk": lc.FunctionMessageChunk,
    "chat chunk": lc.ChatMessageChunk,
    "base": BaseMessage,
}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}


def is_message(value: object) -> bool:
    return isinstance(value, BaseMessage) and not isinstance(value, lc.RemoveMessage)


def meant_by(item: object) -> BaseMessage | None:
    """The message that a reducer would make of a string, a pair or a dict."""
    if type(item) is str or isinstance(item, tuple | list | dict):
        with suppress(ValueError, TypeError, KeyError, AttributeError, NotImplementedError):
            return next(filter(is_message, lc.convert_to_messages([item])), None)
    return None


def same(one: BaseMessage, other: BaseMessage) -> bool:
    """LangChain's own `==` overlooks some ids, and is many times slower."""
    return type(one) is type(other) and equal(
        (vars(one), one.model_extra), (vars(other), other.model_extra)
    )


def describe(message: BaseMessage, serde: SerializerProtocol) -> list[Any]:
    """Its kind, its fields, and for a subclass a blank one, which the serializer may load."""
    cls, packer = type(message), Packer(serde)
    defaults = _defaults(cls)
    fields = {
        name: value
        for name, value in (vars(message) | (message.model_extra or {})).items()
        if name != "id" and not (name in defaults and equal(value, defaults[name]))
    }
    kind = next(_KINDS[base] for base in cls.__mro__ if base in _KINDS)
    subclass = [] if cls in _KINDS else [packer.serialized(cls.model_construct(content=""))]
    return [kind, packer.pack(fields), *subclass]


def restore(stored: Message, id: str | None, serde: SerializerProtocol) -> BaseMessage:
    if stored.erased:
        return _stand_in(stored, id)
    kind, fields, *subclass = Unpacker(serde).unpack(original_of(stored))
    cls: Any = next((type(blank) for blank in subclass if is_message(blank)), _CLASSES[kind])
    defaults = {
        name: value.copy() if isinstance(value, dict | list) else value
        for name, value in _defaults(cls).items()
    }
    # Validators would bring back calls that a node had removed.
    message: BaseMessage = cls.model_construct(**defaults | fields | {"id": id})
    return message


def dict_for_erased(erased: Message, id: str | None) -> dict[str, Any]:
    stand_in: dict[str, Any] = lc.convert_to_openai_messages([_stand_in(erased, None)])[0]
    return stand_in | ({"id": id} if id else {})


def _stand_in(erased: Message, id: str | None) -> BaseMessage:
    """It keeps its place in a tool exchange, so that a model still accepts the conversation."""
    if result := erased.result:
        return lc.ToolMessage(erased.text, id=id, tool_call_id=result.call_id)
    if erased.role == "assistant":
        calls = [lc.ToolCall(name=call.name, args={}, id=call.id) for call in erased.tool_calls]
        return lc.AIMessage(erased.text, id=id, tool_calls=calls)
    return (lc.SystemMessage if erased.role == "system" else lc.HumanMessage)(erased.text, id=id)


@lru_cache(maxsize=256)
def _defaults(cls: type[BaseMessage]) -> dict[str, Any]:
    """Those that are the same in every process, and so need not be stored."""
    return {
        name: field.default_factory() if field.default_factory else field.default  # type: ignore[call-arg]
        for name, field in cls.model_fields.items()
        if field.default_factory in (dict, list)
        or field.default is None
        or (name in ("type", "status") and not field.is_required())
    }
