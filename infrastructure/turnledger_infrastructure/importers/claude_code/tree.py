"""Links the lines of one agent: each to its parent, its response and the call that it answers.

What one stretch adds to a context does not depend on the others. So contexts can share what they
begin with, and a rewind costs only what it changes.
"""

from collections.abc import Iterator
from itertools import dropwhile

from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.importers.agent_content import object_of, text_of
from turnledger_infrastructure.importers.claude_code.nodes import Node, Piece, Preserved

_DOUBLED = "The line is doubled: an earlier one has its uuid. It was imported once."
_GUESSED = "Its parent is not in the file. As a guess, it was joined to the message before it."
_BEGINS_LATE = "Its parent is not in the file, which begins in the middle of a conversation."
_NO_BOUNDARY = "Its parent is not in the file. It is a summary, so the context starts from it."
_AFRESH = "It has no parent, so the messages before it are in the history and not in the context."

_NOT_ALL_KEPT = "Some of the messages that this compaction kept are not in the file."


class Tree:
    """Give it each line in file order, then `finish` it.

    `compacted` has, for each compaction's first line, the last line of the context that it ended.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.by_uuid: dict[str, Node] = {}
        self.compacted: dict[Node, Node] = {}
        self.last_message: Node | None = None
        self._responses: dict[str, list[Node]] = {}
        self._calls: dict[str, list[tuple[Node, Piece]]] = {}
        self._early_results: list[tuple[Node, Piece]] = []
        self._orphans: dict[Node, tuple[str, Node | None]] = {}
        self._roots: list[Node] = []

    def add(self, node: Node, record: Json) -> None:
        named = "" if node.kind == "boundary" else text_of(record.get("parentUuid"))
        node.parent, node.order = self.by_uuid.get(named), len(self.nodes)
        if first := self.by_uuid.get(node.uuid):
            node.place.remark(_DOUBLED)
            # Only a line written again under a new parent, as after a compaction, moves the path.
            still_orphan = first in self._orphans and self._orphans[first][0] == named
            if node.parent in (first.parent, first, None) or still_orphan:
                return
            node.kind, node.place, node.pieces = first.kind, first.place, first.pieces
            node.response, node.results = first.response, first.results
        else:
            self._pair(node, record)
        if named and not node.parent:
            self._orphans[node] = named, self.last_message
        elif "parentUuid" not in record and node.kind != "boundary":
            node.parent = self.last_message
        elif not named and self.last_message:
            self._roots.append(node)
        if node.kind == "boundary" and self.last_message:
            logical = self.by_uuid.get(text_of(record.get("logicalParentUuid")))
            self.compacted[node] = logical or self.last_message
        self.nodes.append(node)
        self.by_uuid[node.uuid] = node
        if node.is_message:
            self.last_message = node

    def finish(self) -> None:
        """A parent may be written after its child, and a call after its result."""
        for node, piece in self._early_results:
            self._calls.get(piece.answers, []).append((node, piece))
        for node, (named, before) in self._orphans.items():
            node.parent = self.by_uuid.get(named)
            if node.parent is None and node.kind == "summary":
                node.place.remark(_NO_BOUNDARY)
            elif node.parent is None:
                node.parent = before
                node.place.remark(_GUESSED if before else _BEGINS_LATE)
        leading = {node.parent for node in self.nodes if node.kind != "summary"}
        for root in self._roots:
            if root.kind not in ("boundary", "summary") and (root.is_message or root in leading):
                root.place.remark(_AFRESH)

    def _pair(self, node: Node, record: Json) -> None:
        if node.kind == "assistant":
            id = text_of(object_of(record.get("message")).get("id"))
            node.response = self._responses.setdefault(id, []) if id else []
            node.response.append(node)
            self._calls.update(node.results or ())
        for piece in node.pieces:
            if piece.role == "tool":
                self._calls.get(piece.answers, self._early_results).append((node, piece))


class Paths:
    def __init__(self, tree: Tree) -> None:
        self._summaries = {node.parent: node for node in tree.nodes if node.kind == "summary"}
        self._anchors = {node.preserved.anchor for node in tree.nodes if node.preserved}
        self._looped = _looped(tree)
        self._kept: dict[Node, list[Node]] = {}
        self._keepers: dict[Node, list[Node]] = {}
        # In file order, because a compaction may keep what an earlier one kept.
        for boundary in tree.nodes:
            if boundary.preserved:
                self._kept[boundary] = self._kept_by(boundary, boundary.preserved, tree)
                for node in self._kept[boundary]:
                    self._keepers.setdefault(node, []).append(boundary)

    def to(self, leaf: Node) -> list[Node]:
        """The lines that lead to `leaf`, oldest first."""
        path: list[Node] = []
        summary_at = None
        for node in ancestry(leaf):
            if path and (boundary := self._crossed(node, path[-1])):
                opening = filter(None, (boundary, self._summaries.get(boundary)))
                return self._with_kept([*opening, *reversed(path)], until=node)
            if node.kind == "summary" and summary_at is not None:
                break
            path.append(node)
            if node.kind == "boundary":
                return self._with_kept(path[::-1])
            if node.kind == "summary":
                summary_at = len(path)
        # The earliest versions wrote a summary with no boundary.
        return path[:summary_at][::-1]

    def extends(self, parent: Node, node: Node) -> bool:
        """Whether the path to `node` is just the path to its `parent`, and then itself."""
        if node.kind in ("summary", "boundary") or node.uuid in self._anchors:
            return False
        return (
            node not in self._looped
            and parent.order < node.order
            and not self._crossed(parent, node)
        )

    def _crossed(self, node: Node, child: Node) -> Node | None:
        """The compaction that stands between a line which it kept and that line's child."""
        keepers = reversed(self._keepers.get(node, ()))
        return next((each for each in keepers if node.order < each.order < child.order), None)

    def _with_kept(self, path: list[Node], until: Node | None = None) -> list[Node]:
        preserved = path[0].preserved
        if preserved is None:
            return path
        kept = self._kept.get(path[0], [])
        kept = kept[: kept.index(until) + 1] if until else kept
        anchors = [at for at, node in enumerate(path) if node.uuid == preserved.anchor]
        anchors += [at for at, node in enumerate(path) if node.kind == "summary"]
        at = (anchors[0] if anchors else 0) + 1
        return [*path[:at], *kept, *path[at:]]

    def _kept_by(self, boundary: Node, preserved: Preserved, tree: Tree) -> list[Node]:
        _, uuids, head, tail = preserved
        kept = [tree.by_uuid[uuid] for uuid in uuids if uuid in tree.by_uuid]
        whole = len(kept) == len(uuids) and bool(kept or not tail)
        if not uuids and tail in tree.by_uuid:
            path = self.to(tree.by_uuid[tail])
            kept = list(dropwhile(lambda node: node.uuid != head, path))
            whole = bool(kept)
        if not whole:
            boundary.place.remark(_NOT_ALL_KEPT)
        return [node for node in kept if node.kind not in ("summary", "boundary")]


def _looped(tree: Tree) -> set[Node]:
    """The lines that are their own ancestors."""
    looped: set[Node] = set()
    reached_from: dict[Node, Node] = {}
    for start in tree.nodes:
        node: Node | None = start
        while node and node not in reached_from:
            reached_from[node], node = start, node.parent
        while node and reached_from[node] is start and node not in looped:
            looped.add(node)
            node = node.parent
    return looped


def ancestry(start: Node) -> Iterator[Node]:
    seen: set[Node] = set()
    node: Node | None = start
    while node is not None:
        yield node
        seen.add(node)
        if node.parent in seen:
            node.place.remark("Its parents form a loop, so the context was taken to begin here.")
            return
        node = node.parent


def stretches(tree: Tree, trailing: dict[str, list[Node]]) -> list[int]:
    """The number of each line's stretch, by the line's order."""
    tied_until = list(range(len(tree.nodes)))
    for group in _ties(tree, trailing):
        orders = [node.order for node in group]
        tied_until[min(orders)] = max(tied_until[min(orders)], *orders)
    numbers, number, end = [], 0, 0
    for order, until in enumerate(tied_until):
        number, end = number + (order > end), max(end, until)
        numbers.append(number)
    return numbers


def _ties(tree: Tree, trailing: dict[str, list[Node]]) -> Iterator[list[Node]]:
    for node in tree.nodes:
        results = (line for found in (node.results or {}).values() for line, _ in found)
        first = node.response[:1] if node.response else ()
        yield [node, tree.by_uuid[node.uuid], *first, *results, *trailing.get(node.uuid, ())]
