"""Brings conversations in from files."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from turnledger import exporting, opening
from turnledger.agent_import.files import import_agent_file
from turnledger.idempotency import fingerprint
from turnledger.imported import Imported
from turnledger.integrations.openai_agents import database
from turnledger.scope import Scope
from turnledger_domain.blocks import Block, ToolCall
from turnledger_domain.errors import SessionExists
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_text
from turnledger_infrastructure.record.exports import is_export
from turnledger_infrastructure.transcripts.reader import read_conversations

if TYPE_CHECKING:
    from turnledger.ledger import Ledger


def import_file(ledger: "Ledger", path: Path, user: str | None) -> list[Imported]:
    imported = _import(ledger, path, user)
    ledger._scope.parts.store.confirm()  # What seemed to be there already was not written again.
    return imported


def _import(ledger: "Ledger", path: Path, user: str | None) -> list[Imported]:
    if database.is_database(path):
        return database.import_database(ledger, path, user)
    scope = ledger._scope
    if is_export(path):
        return exporting.restore(scope, path, user)
    sessions = import_agent_file(scope, path, user)
    return _import_conversations(scope, path, user) if sessions is None else sessions


def _import_conversations(scope: Scope, path: Path, user: str | None) -> list[Imported]:
    """Each conversation becomes one session, in one commit."""
    imported, seen = [], Counter[str]()
    owner, _ = scope.user_filter(user)
    for conversation in read_conversations(path):
        messages = conversation.messages
        id = f"import-{fingerprint([owner, list(map(_canonical, messages))]).hex()[:12]}"
        seen[id] += 1
        if seen[id] > 1:  # Two runs in one file can go exactly alike.
            id = f"{id}-{seen[id]}"
        warnings, new = [*conversation.warnings, *_broken_rules(messages)], False
        if scope.stream(id).generation > 1:
            warnings = ["This conversation was erased, so it was not imported again."]
        else:
            with suppress(SessionExists):
                opening.create(scope, id, user, None, {"source": clean_text(path.name)}, messages)
                new = True
        imported.append(Imported(id, conversation.format, len(messages), warnings, new))
    return imported


def _canonical(message: Message) -> Message:
    return msgspec.structs.replace(message, content=tuple(map(_sorted_arguments, message.content)))


def _sorted_arguments(block: Block) -> Block:
    """Saving a file with sorted keys reorders a tool's input, which makes no new conversation."""
    if isinstance(block, ToolCall):
        with suppress(msgspec.DecodeError, RecursionError):
            ordered = msgspec.json.encode(msgspec.json.decode(block.arguments), order="sorted")
            return msgspec.structs.replace(block, arguments=ordered.decode())
    return block


def _broken_rules(messages: list[Message]) -> Iterator[str]:
    pairing = pair(messages)
    for index in pairing.strays:
        result = messages[index].result
        assert result is not None
        yield f"Message {index + 1} answers no open call ({result.call_id}). It is sent as text."
    for index, number in pairing.unanswered:
        call = messages[index].tool_calls[number]
        yield f"Message {index + 1} calls {call.name} ({call.id}), which has no result."
