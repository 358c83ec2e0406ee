"""The adapters' events in words.

They are read by their stored fields, because whoever audits a store may have no framework
installed, and so none of their classes.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from turnledger.text.escape import counted
from turnledger_domain.captions import Caption, saying, version_link, version_links
from turnledger_domain.events import Recorded, UnknownEvent
from turnledger_domain.runs import to_runs


def adapter_caption(event: Recorded) -> str | None:
    data = event.data
    fields = data.fields if isinstance(data, UnknownEvent) else msgspec.to_builtins(data)
    try:
        return _words(event.type, fields)
    except (LookupError, TypeError, ValueError, AttributeError):  # A newer release's fields.
        return None


def _words(type: str, fields: dict[str, Any]) -> str | None:
    match type.split("."):
        case ["turnledger", "langgraph", name]:
            return (words := _of_langgraph(name, fields)) and Caption("LangGraph ", words)
        case ["turnledger", "pydantic_ai", name]:
            return (words := _of_pydantic_ai(name, fields)) and Caption("Pydantic AI ", words)
        case ["turnledger", "openai_agents", "ahead_of_host"]:
            return Caption("the OpenAI Agents SDK has yet to add ", _versions(fields["versions"]))
    return None


def _of_langgraph(name: str, fields: dict[str, Any]) -> str | None:
    inside = f" in subgraph {fields['namespace']}" if fields.get("namespace") else ""
    match name:
        case "listed":
            return Caption("numbered a list of messages: ", _span(fields["span"]))
        case "spelled":
            return Caption("kept the form that ", version_link(fields["message"]), " came in")
        case "checkpointed":
            changed = ", ".join(fields.get("values", ()))
            saved = f"saved checkpoint {fields['id']}{inside}"
            said = _span(fields.get("conversation", ()))
            return Caption(saved, changed and f", changing {changed}", "; messages: ", said)
        case "wrote":
            channels = ", ".join(dict.fromkeys(write[1] for write in fields["writes"]))
            wrote = f"task {fields['task']}{inside} wrote to {channels or 'no channel'}"
            return Caption(wrote, "; new messages: ", _span(fields.get("said", ())))
        case "paused":
            return "paused at its latest checkpoint"
        case "resumed":
            return "began a run, which ends any pause"
        case "set_aside":
            return Caption("set aside for subgraphs: ", _versions(fields.get("versions", ())))
        case "dropped":
            return f"dropped {counted(len(fields.get('steps', ())), 'checkpoint')}"
        case "deleted":
            return "deleted the thread, which starts afresh"
    return None


def _of_pydantic_ai(name: str, fields: dict[str, Any]) -> str | None:
    match name:
        case "entry_stored":
            return Caption(f"stored a {fields['kind']}, made of ", _versions(fields["versions"]))
        case "saved":
            return f"saved the conversation at revision {fields['revision']}"
        case "calls_deferred":
            return Caption("deferred the tool calls of ", _versions(fields["versions"]))
        case "described":
            return f"set the conversation's title and metadata{saying(fields.get('title'))}"
        case "deletion_begun":
            return "began to delete the conversation"
    return None


def _versions(versions: Iterable[int]) -> Caption:
    return version_links(to_runs(versions))


def _span(span: list[Any]) -> Caption:
    ranges, number = span[0] if span else (), span[1] if span[1:] else 0
    if not number:
        return version_links(ranges)
    return Caption(f"list {number}", Caption(" and ", version_links(ranges)) if ranges else None)
