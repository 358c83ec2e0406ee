"""Reads a rollout, after as much of its parent's as it builds on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import count_of, object_of, text_of
from turnledger_infrastructure.transcripts.agents.lines import LineFile, open_lines
from turnledger_infrastructure.transcripts.agents.recording import Recording, key_of, labels_from
from turnledger_infrastructure.transcripts.codex.parents import as_header, find_rollout, header_of
from turnledger_infrastructure.transcripts.codex.rollout import Rollout

ENVELOPES = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")


def recognises(record: Json) -> bool:
    return bool(as_header(record)) or ("payload" in record and record.get("type") in ENVELOPES)


def likely_id(record: Json) -> str | None:
    return text_of(as_header(record).get("id")) or None


@contextmanager
def read(file: LineFile) -> Iterator[list[Recording]]:
    header, rollout = header_of(file), Rollout()
    with ExitStack() as stack:
        inherited, whole = _ancestors(file, header, stack)
        for parent, base in reversed(inherited):
            ordinal, offset = base.get("end_ordinal_exclusive"), base.get("end_byte_offset")
            for place, record in parent:
                at, end = count_of(record.get("ordinal", place.line - 1)), count_of(ordinal)
                if (at >= end) if ordinal is not None else (place.offset >= count_of(offset)):
                    break
                rollout.add(place, record, base["thread_id"])
        for place, record in file:
            rollout.add(place, record, text_of(header.get("id")))
        yield [] if rollout.is_empty else [_recording(file, header, rollout, whole)]


def _ancestors(
    file: LineFile, header: Json, stack: ExitStack
) -> tuple[list[tuple[LineFile, Json]], bool]:
    """Each rollout that is built on, the nearest first, and whether all of them were found."""
    found: list[tuple[LineFile, Json]] = []
    seen = {text_of(header.get("id"))}
    while base := object_of(header.get("history_base")):
        thread = text_of(base.get("thread_id"))
        path = None if not thread or thread in seen else find_rollout(thread, file.path)
        if path is None:
            file.remarks.add(
                1,
                f"The fork's earlier history is missing: its parent's rollout ({thread[:80]}) was "
                "not found. Put that beside this file, and import this one again.",
            )
            return found, False
        seen.add(thread)
        found.append((stack.enter_context(open_lines(path)), base))
        header = header_of(found[-1][0])
    return found, True


def _recording(file: LineFile, header: Json, rollout: Rollout, whole: bool) -> Recording:
    subagent = object_of(object_of(header.get("source")).get("subagent"))
    spawn = object_of(subagent.get("thread_spawn"))
    labels = labels_from(
        cwd=header.get("cwd") or rollout.cwd,
        git_branch=object_of(header.get("git")).get("branch"),
        agent_version=header.get("cli_version"),
        forked_from=header.get("forked_from_id"),
    )
    parent = text_of(spawn.get("parent_thread_id") or header.get("parent_thread_id"))
    given = header.get("base_instructions") or header.get("instructions")
    instructions = text_of(object_of(given).get("text", given))
    id = text_of(header.get("id")) or f"codex-{key_of(file.path.name)}"
    title = rollout.title
    return Recording(
        id, rollout.moments, labels, title, parent or None, instructions or None, whole
    )
