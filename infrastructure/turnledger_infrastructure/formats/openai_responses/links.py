"""The links between Responses items that the server checks and the ledger's rules do not see.

Reasoning is tied to the items that it led to, an item's id is used once, and a built-in tool that
the host runs is tied to its output.
"""

from collections.abc import Iterator
from typing import NamedTuple

from turnledger_infrastructure.formats.spelling import Json, is_blank

_RUN_BY_THE_HOST = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_ORDINARY = ("function_call", "custom_tool_call")
_ANSWERS = {f"{kind}_output": (kind,) for kind in (*_ORDINARY, *_RUN_BY_THE_HOST)} | {
    "function_call_output": ("function_call", "local_shell_call")
}


class Item(NamedTuple):
    """`continues` says that this can be what the reasoning just before it led to."""

    value: Json
    continues: bool = False


def linked(items: list[Item]) -> Iterator[Json]:
    """Yield the items whose links hold, without the ids that would point at what is left out."""
    unpaired = _unpaired(items)
    used: set[str] = set()
    waiting: list[Json] = []
    lost_reasoning = False
    for index, (item, continues) in enumerate(items):
        kind, item_id = item.get("type", "message"), item.get("id")
        if not continues or not _is_by_the_model(item):
            waiting, lost_reasoning = [], False
        is_repeat = isinstance(item_id, str) and item_id in used
        if isinstance(item_id, str):
            used.add(item_id)

        if kind == "reasoning":
            lost_reasoning = is_repeat or is_blank(item.get("encrypted_content"))
            if lost_reasoning:
                waiting = []
            else:
                waiting.append(item)
            continue
        if index in unpaired or is_repeat:
            # The server knows what reasoning led to by that item's id.
            lost_reasoning, waiting = lost_reasoning or bool(waiting), []
        if index in unpaired:
            continue
        if is_repeat or (lost_reasoning and item_id):
            if kind == "message" or "call_id" in item:
                del item["id"]
            elif is_repeat or str(kind).endswith("_call"):
                # A server-run tool's item is nothing without its id.
                continue
        yield from waiting
        yield item
        waiting = []


def _is_by_the_model(item: Json) -> bool:
    return not str(item.get("type")).endswith(("_output", "_response"))


def _unpaired(items: list[Item]) -> set[int]:
    """Ordinary calls arrive answered, so a built-in one gives way where they share an id."""
    unpaired = set()
    open_calls: dict[str, tuple[str, int]] = {}
    for index, (item, _) in enumerate(items):
        kind = str(item.get("type"))
        call_id = str(item.get("call_id", item.get("id")))
        open_kind, opened_at = open_calls.get(call_id, ("", index))
        if kind in _ORDINARY or kind in _RUN_BY_THE_HOST:
            unpaired.add(index)
            if open_kind not in _ORDINARY:
                open_calls[call_id] = kind, index
        elif open_kind in _ANSWERS.get(kind, ()):
            del open_calls[call_id]
            unpaired.remove(opened_at)
        elif kind in _ANSWERS:
            unpaired.add(index)
    return unpaired
