"""Imports a coding agent's file and its sub-agents' files, unless they are as they were."""

from hashlib import file_digest
from pathlib import Path

from msgspec.structs import replace

from turnledger.agent_import.events import FileRead
from turnledger.agent_import.naming import Importer
from turnledger.agent_import.sessions import Origin, import_recording
from turnledger.imported import Imported
from turnledger.scope import Scope
from turnledger_domain.errors import InvalidArgument, InvalidTranscript
from turnledger_domain.values import clean_text
from turnledger_infrastructure.transcripts.agents.formats import AgentFormat, recognise
from turnledger_infrastructure.transcripts.agents.lines import LineFile, open_lines
from turnledger_infrastructure.transcripts.conversation import BadLine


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
