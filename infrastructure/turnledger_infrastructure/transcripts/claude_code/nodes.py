"""What the index keeps of a line: its links and its place, and none of its text."""

from typing import Literal, NamedTuple, TypeAlias

import msgspec

from turnledger_domain.messages import Role
from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import (
    list_of,
    object_of,
    runs_of,
    text_of,
)
from turnledger_infrastructure.transcripts.agents.lines import Place
from turnledger_infrastructure.transcripts.claude_code.voices import blocks_of, voiced

Kind: TypeAlias = Literal["user", "assistant", "summary", "boundary", "attachment", "link"]


class Piece(NamedTuple):
    """The blocks of a line that make one message. A result `answers` a call's id."""

    role: Role
    start: int
    stop: int
    answers: str = ""


class Preserved(NamedTuple):
    """The lines that a compaction kept: those listed, or else those from `head` to `tail`."""

    anchor: str
    uuids: list[str]
    head: str
    tail: str


class Node(msgspec.Struct, eq=False):
    """`response` holds every line of the node's response, and `results` the answers to each call.

    A `link` says nothing, and is there because paths run through it.
    """

    uuid: str
    kind: Kind
    place: Place
    order: int = 0
    parent: "Node | None" = None
    pieces: tuple[Piece, ...] = ()
    response: "list[Node] | None" = None
    results: "dict[str, list[tuple[Node, Piece]]] | None" = None
    preserved: Preserved | None = None

    @property
    def is_message(self) -> bool:
        return self.kind in ("user", "assistant", "summary")


def node_of(uuid: str, place: Place, record: Json) -> Node:
    kind = record.get("type")
    if kind == "assistant" and not is_synthetic(record):
        blocks = map(object_of, blocks_of(record))
        calls = [text_of(block.get("id")) for block in blocks if block.get("type") == "tool_use"]
        return Node(uuid, "assistant", place, results={id: [] for id in calls} or None)
    if kind in ("user", "attachment") and (pieces := _pieces(record)):
        spoken: Kind = "summary" if pieces[0].role == "summary" else "user"
        return Node(uuid, spoken if kind == "user" else "attachment", place, pieces=pieces)
    if kind == "system" and record.get("subtype") == "compact_boundary":
        return Node(uuid, "boundary", place, preserved=_preserved(record))
    return Node(uuid, "link", place)


def is_synthetic(record: Json) -> bool:
    """Whether the client wrote this line in the model's name."""
    model = object_of(record.get("message")).get("model")
    return model == "<synthetic>" or record.get("isApiErrorMessage") is True


def _pieces(record: Json) -> tuple[Piece, ...]:
    blocks = voiced(record)
    return tuple(
        Piece(role, start, stop, text_of(object_of(blocks[start][1]).get("tool_use_id")))
        for role, start, stop in runs_of(role for role, _ in blocks)
    )


def _preserved(record: Json) -> Preserved | None:
    details = object_of(record.get("compactMetadata"))
    kept = object_of(details.get("preservedSegment")) | object_of(details.get("preservedMessages"))
    if not kept:
        return None
    uuids = list(map(text_of, list_of(kept.get("uuids") or kept.get("allUuids"))))
    anchor, head, tail = (text_of(kept.get(f"{name}Uuid")) for name in ("anchor", "head", "tail"))
    return Preserved(anchor, uuids, head, tail)
