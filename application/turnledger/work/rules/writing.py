"""The draft and the notepads, which only ever grow, and who is in charge."""

from typing import get_args

from turnledger import Receipt
from turnledger.extend import Event, checked_id, checked_text
from turnledger.work import events as ev
from turnledger.work.aggregate import Work
from turnledger.work.rules.checks import (
    broken,
    checked_choice,
    checked_words,
    listed,
    require_unfinished,
)
from turnledger.work.values import DraftEntry


def draft(work: Work, section: str, text: str) -> list[Event]:
    chosen = checked_choice(section, "draft section", get_args(ev.Section))
    require_unfinished(work)
    return [ev.Drafted(chosen, checked_words(text, "draft's text"))]


def answer(work: Work, question: object, text: str) -> list[Event]:
    text = checked_words(text, "answer")
    require_unfinished(work)
    asked = _question(work, question)
    return [] if asked.answer == text else [ev.Answered(asked.version, text)]


def note(work: Work, pad: str, text: str) -> list[Event]:
    chosen = checked_choice(pad, "notepad", get_args(ev.Pad))
    require_unfinished(work)
    return [ev.Noted(chosen, checked_words(text, "note"))]


def assign(work: Work, agent: str) -> list[Event]:
    agent = checked_id(agent, "agent")
    require_unfinished(work)
    return [] if work._assigned and work.agent == agent else [ev.Assigned(agent)]


def _question(work: Work, question: object) -> DraftEntry:
    if isinstance(question, DraftEntry | Receipt):
        question = question.version
    if type(question) is not int:
        question = checked_text(question, "question")
    # Of two questions in the same words, the one still open is meant.
    for entry in (*work.open_questions, *reversed(work.draft)):
        if entry.section == "questions" and question in (entry.version, entry.text):
            return entry
    still_open = listed(str(entry.version) for entry in work.open_questions) or "none"
    raise broken(
        work,
        "in_the_draft",
        "The draft has no such question. Give its version or its exact words. "
        f"Open questions: {still_open}.",
    )
