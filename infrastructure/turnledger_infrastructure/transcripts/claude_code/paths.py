"""Walks from a line back to where its context began: a root, or the last compaction."""

from collections.abc import Iterator
from itertools import dropwhile

from turnledger_infrastructure.transcripts.claude_code.nodes import Node, Preserved
from turnledger_infrastructure.transcripts.claude_code.tree import Tree

_NOT_ALL_KEPT = "Some of the messages that this compaction kept are not in the file."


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
