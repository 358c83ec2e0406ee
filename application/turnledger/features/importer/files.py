"""Brings conversations in from files."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path

from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger.core.sessions import create
from turnledger.features.importer.agent_session import ERASED, Importer, Origin, import_recording
from turnledger.features.importer.recognition import Recognition
from turnledger.features.importer.sqlite_session import import_database
from turnledger.operations import export
from turnledger.operations.export import Imported
from turnledger_domain.errors import InvalidArgument, InvalidTranscript, SessionExists
from turnledger_domain.exchange import pair
from turnledger_domain.importer.events import FileRead
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_text
from turnledger_infrastructure.importers.agent_formats import AgentFormat, recognise
from turnledger_infrastructure.importers.agent_lines import LineFile, open_lines
from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.reader import read_conversations
from turnledger_infrastructure.importers.sqlite_session import is_database
from turnledger_infrastructure.record.exports import is_export
from turnledger_infrastructure.record.signatures import Given


def import_file(
    scope: Scope, path: Path, user: str | None, public_key: Given | None = None
) -> list[Imported]:
    if public_key is None:
        imported = _import(scope, path, user)
    else:
        imported = export.restore(scope, path, user, public_key)
    scope.log.store.confirm()  # What seemed to be there already was not written again.
    return imported


def _import(scope: Scope, path: Path, user: str | None) -> list[Imported]:
    if is_database(path):
        return import_database(scope, path, user)
    if is_export(path):
        return export.restore(scope, path, user)
    sessions = import_agent_file(scope, path, user)
    return _import_conversations(scope, path, user) if sessions is None else sessions


def import_agent_file(scope: Scope, path: Path, user: str | None) -> list[Imported] | None:
    """None if no coding agent wrote this file."""
    found = _import_one(scope, path, user)
    if found is None:
        return None
    format, imported = found
    for companion in format.companions(path):
        try:
            child = _import_one(scope, companion, user)
            imported += child[1] if child else []
        except InvalidTranscript as error:
            if not imported:
                raise
            imported[0] = replace(imported[0], warnings=[*imported[0].warnings, str(error)])
    return imported


def _import_one(
    scope: Scope, path: Path, user: str | None
) -> tuple[AgentFormat, list[Imported]] | None:
    owner, allowed = scope.user_filter(user)
    if not allowed:
        raise InvalidArgument("This ledger is for one user, and cannot create another's session.")
    try:
        if not path.is_file():  # Looking into a pipe would use it up.
            return None
        with open_lines(path) as file:
            if not (recognised := recognise(file)):
                return None
            format, likely_ids = recognised
            importer = Importer(scope, owner, format.name)
            # Taken before the lines are read, so that it never vouches for lines that were not.
            with path.open("rb") as raw:
                digest = file_digest(raw, "sha256").hexdigest()
            unchanged = _as_before(importer, likely_ids, digest)
            return format, unchanged or _read(importer, format, file, digest)
    except OSError as error:
        cause = error.strerror or error
        raise InvalidTranscript(clean_text(f"{path} cannot be read: {cause}.")) from None
    except BadLine as fault:
        raise InvalidTranscript(clean_text(f"{path}, {fault}")) from None


def _read(importer: Importer, format: AgentFormat, file: LineFile, digest: str) -> list[Imported]:
    with format.read(file) as recordings:
        if not recordings:
            return []
        main, *others = recordings
        origin = Origin(clean_text(file.path.name), file.records)
        # The main session's last commit vouches for the whole file, so it is written last.
        children = [import_recording(importer, other, origin) for other in others]
        ids = tuple(child.id for child in children)
        origin = origin._replace(digest=digest, children=ids, remarks=file.remarks.listed)
        return [import_recording(importer, main, origin), *children]


def _as_before(importer: Importer, likely_ids: list[str], digest: str) -> list[Imported] | None:
    """The last import's report, if that was of these very bytes."""
    for stream in (stream for id in likely_ids for stream in importer.streams(id)):
        read = importer.last_read(stream)
        if read and read.digest == digest and importer.owns(stream):
            reports = [_report(stream.id, read)]
            for id in read.children:
                child = importer.last_read(its_stream := importer.scope.stream(id))
                if not (child and child.messages and importer.owns(its_stream)):
                    return None
                reports.append(_report(id, child))
            return reports
    return None


def _report(id: str, read: FileRead) -> Imported:
    return Imported(id, read.format, read.messages, list(read.warnings), False)


def _import_conversations(scope: Scope, path: Path, user: str | None) -> list[Imported]:
    """Each conversation becomes one session, in one commit."""
    imported, name = [], clean_text(path.name)
    known = Recognition(scope, scope.user_filter(user)[0], name)
    for place, conversation in enumerate(read_conversations(path)):
        messages, new = conversation.messages, False
        warnings = [*conversation.warnings, *_broken_rules(messages)]
        id = None
        while id is None:
            # Chosen first, so that if another process is importing the same, one of us is refused.
            free = known.free_id(messages, place)
            if id := known.stored_as(messages, place):
                break
            if id := known.erased_as(messages, place):
                warnings = [ERASED]
                break
            with suppress(SessionExists):
                create(scope, free, user, None, {"source": name}, messages)
                id, new = known.match(free), True
        imported.append(Imported(id, conversation.format, len(messages), warnings, new))
    return imported


def _broken_rules(messages: list[Message]) -> Iterator[str]:
    pairing = pair(messages)
    for index in pairing.strays:
        result = messages[index].result
        assert result is not None
        yield f"Message {index + 1} answers no open call ({result.call_id}). It is sent as text."
    for index, number in pairing.unanswered:
        call = messages[index].tool_calls[number]
        yield f"Message {index + 1} calls {call.name} ({call.id}), which has no result."
