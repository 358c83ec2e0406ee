"""The contexts that an agent had: before each rewind and compaction, and at the end.

A path alone is not a context. Each result hangs off the line of its own call, and the conversation
goes on from just one of them, so the rest of each response and its results are gathered too.
"""

from collections.abc import Container, Iterator
from itertools import groupby

import msgspec

from turnledger_infrastructure.transcripts.agents.recording import Moment
from turnledger_infrastructure.transcripts.claude_code.messages import entry_of
from turnledger_infrastructure.transcripts.claude_code.nodes import Node, Piece
from turnledger_infrastructure.transcripts.claude_code.paths import Paths
from turnledger_infrastructure.transcripts.claude_code.stretches import stretches
from turnledger_infrastructure.transcripts.claude_code.tree import Tree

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
