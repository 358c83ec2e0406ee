"""Links the lines of one agent: each to its parent, its response and the call that it answers."""

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import object_of, text_of
from turnledger_infrastructure.transcripts.claude_code.nodes import Node, Piece

_DOUBLED = "The line is doubled: an earlier one has its uuid. It was imported once."
_GUESSED = "Its parent is not in the file. As a guess, it was joined to the message before it."
_BEGINS_LATE = "Its parent is not in the file, which begins in the middle of a conversation."
_NO_BOUNDARY = "Its parent is not in the file. It is a summary, so the context starts from it."
_AFRESH = "It has no parent, so the messages before it are in the history and not in the context."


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
