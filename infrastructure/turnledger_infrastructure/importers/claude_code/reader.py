"""Reads a file as one recording for each agent that wrote it: id, title, labels and contexts.

A path alone is not a context. Each result hangs off the line of its own call, and the conversation
goes on from just one of them, so the rest of each response and its results are gathered too.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec.structs import astuple

from turnledger_domain.blocks import Block, ToolResult
from turnledger_domain.messages import Message, Usage
from turnledger_infrastructure.formats.anthropic import FORMAT, read_block
from turnledger_infrastructure.formats.fields import Fields, Json
from turnledger_infrastructure.importers.agent_content import (
    Entry,
    Moment,
    Recording,
    admitted,
    count_of,
    key_of,
    labels_from,
    object_of,
    or_kept,
    text_of,
    time_of,
)
from turnledger_infrastructure.importers.agent_lines import LineFile, Place
from turnledger_infrastructure.importers.claude_code.nodes import (
    Node,
    Piece,
    blocks_of,
    is_synthetic,
    node_of,
    voiced,
)
from turnledger_infrastructure.importers.claude_code.tree import Paths, Tree, stretches
from turnledger_infrastructure.importers.conversation import BadLine

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)

_MAIN = ""
_IN_THE_TREE = ("user", "assistant", "system", "progress", "attachment")
_TITLES = {"custom-title": "customTitle", "ai-title": "aiTitle"}
_BOOKKEEPING = (
    *("file-history-snapshot", "queue-operation", "last-prompt", "permission-mode", "mode"),
    *("pr-link", "agent-name", "bridge-session", "summary", *_TITLES),
)
_LABELS = {"cwd": "cwd", "git_branch": "gitBranch", "agent_version": "version"}


def entry_of(node: Node, piece: Piece | None) -> Entry:
    if lines := node.response:
        keys = tuple(key_of(line.uuid) for line in lines)
        size = sum(line.place.size for line in lines)
        return Entry(keys, "assistant", size, partial(_response, lines))
    if piece is None:
        return Entry((key_of(node.uuid),), "summary", 0, lambda _: Message("summary"), True)
    key, derived = key_of(node.uuid, piece.start), piece.role == "summary"
    return Entry((key,), piece.role, node.place.size, lambda _: _piece(node, piece), derived)


def _response(lines: list[Node], wanted: Sequence[int]) -> Message:
    records = [line.place.read() for line in lines]
    content = [
        block
        for index in wanted
        for value in blocks_of(records[index])
        for block in _blocks(lines[index], value, "assistant")
    ]
    usage = _usage(records)
    if usage and (counted := _usage([r for at, r in enumerate(records) if at not in wanted])):
        grown = zip(astuple(usage), astuple(counted), strict=True)
        usage = Usage(*(max(now - before, 0) for now, before in grown))
    model = text_of(object_of(records[0].get("message")).get("model")) or None
    sent_at = time_of(records[wanted[0]])
    message = Message("assistant", tuple(content), None, sent_at, model, usage, FORMAT)
    return admitted(lines[wanted[0]].place, message)


def _usage(records: list[Json]) -> Usage | None:
    """Each line of a response repeats its usage so far."""
    for record in reversed(records):
        if counts := object_of(object_of(record.get("message")).get("usage")):
            return Usage(*(count_of(counts.get(name)) for name in _COUNTS))
    return None


def _piece(node: Node, piece: Piece) -> Message:
    record = node.place.read()
    values = [value for _, value in voiced(record)[piece.start : piece.stop]]
    content = tuple(block for value in values for block in _blocks(node, value, "user"))
    if piece.role == "tool" and not (content and isinstance(content[0], ToolResult)):
        content = (ToolResult(piece.answers, content),)  # type: ignore[arg-type]
    message = Message(piece.role, content, sent_at=time_of(record), origin=FORMAT)
    return admitted(node.place, message)


def _blocks(node: Node, value: object, role: str) -> list[Block]:
    if isinstance(value, dict):
        value.pop("cache_control", None)  # A hint for one request, and no part of the history.
    return or_kept(node.place, value, lambda: [read_block(Fields(value, "content"), role)])


Part = tuple[Node, Piece | None]
"""A piece of a line. With no piece, a response's first line or a boundary that lacks a summary."""


class _Context(msgspec.Struct, eq=False):
    """The context `before`, and then `parts`. `reach` is the last stretch that it draws on."""

    before: "_Context | None"
    parts: list[Part]
    size: int
    reach: int


class Contexts:
    def __init__(self, tree: Tree) -> None:
        self._paths = Paths(tree)
        self._trailing = _trailing_attachments(tree)
        self._stretches = stretches(tree, self._trailing)
        self._known: dict[Node, _Context] = {}
        self._contexts = self._find_contexts(tree)

    def moments(self) -> Iterator[Moment]:
        previous: dict[_Context, None] = {}
        for context in self._contexts:
            added, shared = _since(context, previous)
            while previous and next(reversed(previous)) is not shared:
                previous.popitem()
            previous |= dict.fromkeys(added)
            entries = [entry_of(*part) for each in added for part in each.parts]
            yield Moment(shared.size if shared else 0, entries)

    def _find_contexts(self, tree: Tree) -> list[_Context]:
        """That of the last message, then that of the last of whatever none so far has held."""
        found: list[_Context] = []
        seen: set[_Context] = set()
        held: set[str] = set()
        for node in reversed(tree.nodes):
            unheld = node.is_message and node.uuid not in held
            if leaf := (found and tree.compacted.get(node)) or (node if unheld else None):
                found.append(self._context(leaf))
                added, _ = _since(found[-1], seen)
                seen.update(added)
                for line, _ in (part for each in added for part in each.parts):
                    held.update(each.uuid for each in line.response or (line,))
        return found[::-1]

    def _context(self, leaf: Node) -> _Context:
        node, later = leaf, list[Node]()
        while node.parent and self._paths.extends(node.parent, node):
            is_seam = not later or self._stretches[node.order] < self._stretches[later[-1].order]
            if is_seam and node in self._known:
                break
            later.append(node)
            node = node.parent
        context = self._known.get(node) or self._whole(node)
        # A stretch is taken whole, so the lines that finish this context's last one remake it.
        if finishing := [each for each in later if self._stretches[each.order] <= context.reach]:
            context, later = self._whole(finishing[0]), later[: -len(finishing)]
        for stretch, group in groupby(reversed(later), lambda each: self._stretches[each.order]):
            parts = self._parts(lines := list(group))
            context = _Context(context, parts, context.size + len(parts), stretch)
            self._known[lines[-1]] = context
        return context

    def _whole(self, leaf: Node) -> _Context:
        path = self._paths.to(leaf)
        parts, last = self._parts(path), max(node.order for node in (*path, leaf))
        return _Context(None, parts, len(parts), self._stretches[last])

    def _parts(self, path: list[Node]) -> list[Part]:
        on_path = {node.uuid for node in path}
        parts: dict[tuple[str, Piece | None], Part] = {}
        if path[0].kind == "boundary" and all(node.kind != "summary" for node in path):
            parts[path[0].uuid, None] = path[0], None
        for node in path:
            if node.response and (node.response[0].uuid, None) in parts:
                continue
            for part in self._gathered(node, on_path):
                parts.setdefault((part[0].uuid, part[1]), part)
        return list(parts.values())

    def _gathered(self, node: Node, on_path: set[str]) -> Iterator[Part]:
        lines = [node]
        if node.response:
            calls = (found for line in node.response for found in (line.results or {}).values())
            results = [
                next((result for result in found if result[0].uuid in on_path), found[-1])
                for found in calls
                if found
            ]
            results.sort(key=lambda result: (result[0].order, result[1].start))
            yield node.response[0], None
            yield from results
            lines = [*node.response, *(line for line, _ in results if line.uuid not in on_path)]
        for line in lines:
            for each in (line, *self._trailing.get(line.uuid, ())):
                yield from ((each, piece) for piece in each.pieces)


def _since(last: _Context, seen: Container[_Context]) -> tuple[list[_Context], _Context | None]:
    """What leads to a context, oldest first, after the latest that has been seen. And that one."""
    added: list[_Context] = []
    context: _Context | None = last
    while context and context not in seen:
        added.append(context)
        context = context.before
    return added[::-1], context


def _trailing_attachments(tree: Tree) -> dict[str, list[Node]]:
    """Attachments that no message descends from, by the line on a path that they hang off."""
    leading: set[Node] = set()
    for message in filter(lambda node: node.is_message, tree.nodes):
        node: Node | None = message
        while node and node not in leading:
            leading.add(node)
            node = node.parent
    anchors: dict[Node, Node] = {}
    trailing: dict[str, list[Node]] = {}
    for node in tree.nodes:
        if node in leading or node.parent is None:
            continue
        anchor = anchors[node] = anchors.get(node.parent, node.parent)
        if node.pieces:
            trailing.setdefault(anchor.uuid, []).append(node)
    return trailing


def recognises(record: Json) -> bool:
    if record.get("type") in _BOOKKEEPING:
        return bool(record.keys() & {"sessionId", "leafUuid", "snapshot"})
    return record.keys() >= {"uuid", "parentUuid"} and bool(
        "sessionId" in record or "content" in object_of(record.get("message"))
    )


def likely_id(record: Json) -> str | None:
    session = text_of(record.get("sessionId"))
    if not session or "uuid" not in record:
        return None
    return _id(session, _agent_named(record)) if record.get("isSidechain") else session


def subagent_files(path: Path) -> list[Path]:
    return sorted((path.parent / path.stem / "subagents").rglob("agent-*.jsonl"))


@contextmanager
def read(file: LineFile) -> Iterator[list[Recording]]:
    index = _Index(file)
    for place, record in file:
        index.add(place, record)
    yield list(index.recordings())


class _Index:
    def __init__(self, file: LineFile) -> None:
        self._file = file
        self._trees = {_MAIN: Tree()}
        self._labels: dict[str, dict[str, str]] = {}
        self._sidechains: dict[str, str] = {}
        self._last_sidechain = ""
        self._session = ""
        self._titles: dict[str, str] = {}
        self._summaries: list[tuple[str, str]] = []

    def add(self, place: Place, record: Json) -> None:
        kind = record.get("type")
        self._remark_on(place, record)
        if kind == "summary":
            self._summaries.append((text_of(record.get("leafUuid")), text_of(record.get(kind))))
        elif isinstance(kind, str) and kind in _TITLES:
            self._titles[kind] = text_of(record.get(_TITLES[kind]))
        uuid = text_of(record.get("uuid"))
        if not uuid and kind in ("user", "assistant"):
            uuid = f"line-{place.line}-{place.nth}"
        if not uuid:
            return
        agent = self._agent(uuid, record)
        if agent not in self._trees:
            self._trees[agent] = Tree()
        node = node_of(uuid, place, record)
        self._trees[agent].add(node, record)
        if node.is_message:
            found = labels_from(**{name: record.get(field) for name, field in _LABELS.items()})
            self._labels[agent] = found | self._labels.get(agent, {})
            # A resumed session starts with copies of lines that have the earlier session's id.
            is_own = agent == _MAIN or not self._session
            if is_own and self._session != self._file.path.stem:
                self._session = text_of(record.get("sessionId")) or self._session

    def recordings(self) -> Iterator[Recording]:
        trees = {agent: tree for agent, tree in self._trees.items() if tree.last_message}
        for agent, tree in trees.items():
            tree.finish()
            session = (
                self._session or f"claude-code-{key_of(next(iter(trees.values())).nodes[0].uuid)}"
            )
            title, parent = (None, session) if agent else (self._title(tree), None)
            moments = Contexts(tree).moments
            yield Recording(_id(session, agent), moments, self._labels[agent], title, parent)

    def _remark_on(self, place: Place, record: Json) -> None:
        kind, remarks = record.get("type"), self._file.remarks
        message = object_of(record.get("message"))
        if "parts" in message and "content" not in message and not self._labels:
            raise BadLine(place.line, "This is a Qwen Code session, which cannot be imported.")
        if kind not in _IN_THE_TREE and kind not in _BOOKKEEPING:
            remarks.unknown(place.line, kind)
        elif kind == "assistant" and is_synthetic(record):
            remarks.skipped(place.line, "that the client wrote in the model's name")
        elif kind in ("user", "assistant") and not record.get("message"):
            remarks.skipped(place.line, "with no message")
        elif record.get("subtype") == "microcompact_boundary":
            place.remark("Claude Code cleared old tool output here. The import keeps it whole.")

    def _agent(self, uuid: str, record: Json) -> str:
        """Early versions give a sub-agent no id, and it goes by the line that it starts from."""
        if not record.get("isSidechain"):
            return _MAIN
        parent = text_of(record.get("parentUuid") or record.get("logicalParentUuid"))
        agent = text_of(record.get("agentId")) or self._sidechains.get(parent)
        if not agent and parent and parent not in self._trees[_MAIN].by_uuid:
            agent = self._last_sidechain
        self._last_sidechain = self._sidechains[uuid] = agent or _agent_named(record)
        return self._last_sidechain

    def _title(self, tree: Tree) -> str | None:
        """A `summary` line may be about another file's conversation."""
        own = [text for leaf, text in reversed(self._summaries) if leaf in tree.by_uuid]
        return next(filter(None, [*map(self._titles.get, _TITLES), *own]), None)


def _agent_named(record: Json) -> str:
    return text_of(record.get("agentId")) or key_of(record.get("uuid"))[:8]


def _id(session: str, agent: str) -> str:
    # With the parent's id first, no prefix of that id would name the parent alone.
    return f"agent-{agent}-{session}" if agent else session
