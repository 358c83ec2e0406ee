"""The contexts that an agent had: before each rewind and compaction, and at the end.

A path alone is not a context. Each result hangs off the line of its own call, and the conversation
goes on from just one of them, so the rest of each response and its results are gathered too.
"""

from collections.abc import Iterator

from turnledger_infrastructure.transcripts.agents.recording import Moment
from turnledger_infrastructure.transcripts.claude_code.messages import entry_of
from turnledger_infrastructure.transcripts.claude_code.nodes import Node, Piece
from turnledger_infrastructure.transcripts.claude_code.paths import Paths
from turnledger_infrastructure.transcripts.claude_code.tree import Tree

Part = tuple[Node, Piece | None]
"""A piece of a line. With no piece, a response's first line or a boundary that lacks a summary."""


class Contexts:
    def __init__(self, tree: Tree) -> None:
        self._paths = Paths(tree)
        self._trailing = _trailing_attachments(tree)
        self._leaves = self._find_leaves(tree)

    def moments(self) -> Iterator[Moment]:
        for leaf in self._leaves:
            yield Moment([entry_of(*part) for part in self._context(leaf)])

    def _find_leaves(self, tree: Tree) -> list[Node]:
        """The last message, then the last of whatever no context so far has held."""
        leaves: list[tuple[int, Node]] = []
        held: set[str] = set()
        for node in reversed(tree.nodes):
            unheld = node.is_message and node.uuid not in held
            leaf = (leaves and tree.compacted.get(node)) or (node if unheld else None)
            if leaf:
                leaves.append((node.order, leaf))
                for line, _ in self._context(leaf):
                    held.update(each.uuid for each in line.response or (line,))
        return [leaf for _, leaf in reversed(leaves)]

    def _context(self, leaf: Node) -> list[Part]:
        path = self._paths.to(leaf)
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
