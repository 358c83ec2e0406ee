"""Reads a refusal of a request's shape, and says which stricter rules might satisfy the server.

A wrong guess costs one more request and edits nothing, so these match the subject of a complaint
and not its exact words.
"""

import re
from typing import cast

from turnledger_infrastructure.formats.dialect import Rule
from turnledger_infrastructure.llm.faults import Evidence, Replayed

Remedy = tuple[Rule, ...]

_ORDER: Remedy = ("one_system", "alternate")
_NO_TOOL_ROLE: Remedy = (*_ORDER, "no_tool_role")
_NO_SYSTEM: Remedy = (*_ORDER, "no_system")

_SYSTEM = r"\b(?:system|developer)\b"
_REFUSED = r"(?:not (?:\w+ )?(?:support|allow|enabled|permit|accept)|unsupported|unknown|invalid)"
_CALL_ID = r"(?:tool[ _]?(?:call|use)s?(?:\W{1,2}\d+\W?)?|\bcall)[ _.]?ids?\b"
_FORM = r"(?:length|too long|characters|pattern|a-z|alphanumeric|format)"

_COMPLAINTS: tuple[tuple[str, tuple[Remedy, ...]], ...] = (
    (rf"{_CALL_ID}.{{0,2000}}?{_FORM}|{_FORM}.{{0,60}}?{_CALL_ID}", (("short_ids",),)),
    (rf"(?:invalid|duplicate) {_CALL_ID}|{_CALL_ID}.{{0,30}}? unique", (("short_ids",),)),
    (
        rf"{_SYSTEM}.{{0,60}}?\b(?:beginning|first|start|once|position)\b"
        rf"|\b(?:one|single|multiple|first|unexpected|got)\b.{{0,40}}?{_SYSTEM}"
        rf"|{_SYSTEM}.{{0,30}}?(?:after|must (?:follow|precede))",
        (("one_system",),),
    ),
    (
        rf"{_SYSTEM}\W{{1,2}}(?:role|message|prompt|instruction).{{0,30}}?{_REFUSED}"
        rf"|{_REFUSED}.{{0,30}}?{_SYSTEM}|only user and assistant roles",
        (("one_system",), _NO_SYSTEM),
    ),
    # A template that lacks a system or a tool role complains of those in these words too.
    (
        r"\balternat(?:e|es|ing|ion)\b|(?:consecutive|successive).{0,30}?(?:user|assistant|role)"
        r"|(?:user|assistant|role).{0,30}?in a row|only user and assistant roles",
        (_ORDER, _NO_TOOL_ROLE, _NO_SYSTEM),
    ),
    (
        r"role\W{1,2}\w+\W{1,2}(?:after|cannot follow)|message order|order of (?:messages|roles)"
        r"|(?:start|begin) with an? \W?user|first (?:\S+ )?message.{0,50}?\buser\b",
        (_ORDER,),
    ),
)


def remedies(error: object) -> list[Remedy]:
    """The sets of rules to try, mildest first. Empty if the error is about something else."""
    if isinstance(error, Replayed):
        return [cast(Remedy, error.rules)] if error.rules else []
    evidence = Evidence(error)
    if evidence.status in (401, 403, 404):
        return []
    said = f"{evidence.param} {evidence.text}"
    return [
        remedy
        for complaint, answers in _COMPLAINTS
        if re.search(complaint, said, re.IGNORECASE)
        for remedy in answers
    ]
