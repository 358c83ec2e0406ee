"""Divides a file among the agents that wrote it, and finds each one's id, title and labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import object_of, text_of
from turnledger_infrastructure.transcripts.agents.lines import LineFile, Place
from turnledger_infrastructure.transcripts.agents.recording import Recording, key_of, labels_from
from turnledger_infrastructure.transcripts.claude_code.contexts import Contexts
from turnledger_infrastructure.transcripts.claude_code.nodes import is_synthetic, node_of
from turnledger_infrastructure.transcripts.claude_code.tree import Tree
from turnledger_infrastructure.transcripts.conversation import BadLine

_MAIN = ""
_IN_THE_TREE = ("user", "assistant", "system", "progress", "attachment")
_TITLES = {"custom-title": "customTitle", "ai-title": "aiTitle"}
_BOOKKEEPING = (
    *("file-history-snapshot", "queue-operation", "last-prompt", "permission-mode", "mode"),
    *("pr-link", "agent-name", "bridge-session", "summary", *_TITLES),
)
_LABELS = {"cwd": "cwd", "git_branch": "gitBranch", "agent_version": "version"}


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
