"""From a path to its conversations: decode, split into records, unwrap, then read each."""

from pathlib import Path

import msgspec

from turnledger_domain.errors import InvalidTranscript
from turnledger_domain.values import clean_text
from turnledger_infrastructure.transcripts.containers import unwrap
from turnledger_infrastructure.transcripts.conversation import BadLine, Conversation, at_line
from turnledger_infrastructure.transcripts.detection import refuse_agent_session
from turnledger_infrastructure.transcripts.encoding import decode
from turnledger_infrastructure.transcripts.event_lines import is_event_log
from turnledger_infrastructure.transcripts.events import read_events
from turnledger_infrastructure.transcripts.message_lists import read_message_list
from turnledger_infrastructure.transcripts.records import read_records


def read_conversations(path: Path) -> list[Conversation]:
    """The file's conversations in file order: at least one, and none of them empty.

    The whole file is checked first. Any fault is an `InvalidTranscript`.
    """
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidTranscript(clean_text(f"{path} cannot be read: {cause}.")) from None
    try:
        return _read(decode(data))
    except BadLine as fault:
        raise InvalidTranscript(clean_text(f"{path}, {fault}")) from None


def _read(text: str) -> list[Conversation]:
    records = []
    for record in read_records(text):
        # Torn lines are common in those files, and the format is the more useful thing to say.
        refuse_agent_session(record)
        records.append(record)
    if not records:
        raise BadLine(1, "The file is empty.")

    conversations, skipped = [], []
    for body in unwrap(records):
        for entry in body.entries:
            refuse_agent_session(entry)
        if not body.entries:
            skipped.append(at_line(body.line, "Skipped a conversation with no messages."))
        elif is_event_log(body.entries):
            conversations.append(read_events(body))
        else:
            conversations.append(read_message_list(body))
    if not conversations:
        raise BadLine(records[0].line, "The file holds no messages.")
    first, *rest = conversations
    return [msgspec.structs.replace(first, warnings=first.warnings + skipped), *rest]
