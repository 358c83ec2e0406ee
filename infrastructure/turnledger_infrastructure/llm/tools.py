"""The tools that a request declares, and a reply's calls, in any provider's spelling."""

import json
import re
from typing import Any

from turnledger_domain.blocks import ToolCall
from turnledger_domain.errors import InvalidArgument
from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.llm.replies import at, text_at

# The model only asks for these, and the host runs them. A provider runs any other by itself.
_RUN_BY_THE_HOST = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer\w*|(bash|text_editor|memory)_\d+"
)


def is_run_by_the_host(tool: Any) -> bool:
    return isinstance(tool, dict) and bool(_RUN_BY_THE_HOST.fullmatch(tool.get("type") or "custom"))


def functions_in(tools: Any) -> list[Json]:
    """The name, description and parameters of each tool that has a schema."""
    found = []
    for tool in tools if isinstance(tools, list) else ():
        inner = tool.get("function", tool) if isinstance(tool, dict) else {}
        if (schema := inner.get("parameters", inner.get("input_schema"))) is not None:
            described = {"name": inner.get("name"), "description": inner.get("description") or ""}
            found.append(described | {"parameters": schema})
    return found


def write_function(format: str, function: Json) -> Json:
    if format == "openai-chat":
        return {"type": "function", "function": function}
    if format == "openai-responses":
        return {"type": "function", **function, "strict": False}
    others = {name: value for name, value in function.items() if name != "parameters"}
    return others | {"input_schema": function["parameters"]}


def call_in(value: object) -> ToolCall:
    """From one of the ledger's own calls, or from an SDK's object or its JSON."""
    inner = at(value, "function") or at(value, "custom") or value
    if not (name := text_at(inner, "name")):
        raise InvalidArgument(
            "Expected a tool call, such as one of session.open_calls or a "
            f"ToolCall(id, name, arguments), not {type(value).__name__}."
        )
    given = at(inner, "arguments") or at(inner, "input") or {}
    arguments = given if isinstance(given, str) else json.dumps(given, default=str)
    return ToolCall(text_at(value, "call_id") or text_at(value, "id"), name, arguments)
