"""Reads each set where it lies. None of them is part of this project.

The conversations, questions and evidence labels are those of their authors: LoCoMo is
snap-research/LoCoMo, REALTALK is danny911kr/REALTALK and BEAM is mohammadtavakoli78/BEAM.
"""

import json
import re
import subprocess
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from turnledger import Message

_UNANSWERED = 5  # LoCoMo's category of questions that the conversation does not answer.


class Question(NamedTuple):
    text: str
    category: str
    evidence: set[str]


class Chat(NamedTuple):
    """Each session has its messages by their ids in the data, which the evidence names."""

    name: str
    sessions: list[dict[str, Message]]
    questions: list[Question]


def locomo(place: Path, held_out: bool) -> Iterator[Chat]:
    files = [json.loads(place.read_bytes())] if place.is_file() else _files(place, "*.json")
    samples = [sample for file in _files(place, "data/locomo10.json") or files for sample in file]
    for sample in samples[5:] if held_out else samples[:5]:
        said, sessions = sample["conversation"], []
        for name, turns in _sessions(said):
            time = _time(said[f"{name}_date_time"], "%I:%M %p on %d %B, %Y")
            sessions.append(
                {turn["dia_id"]: _said(turn, "text", said["speaker_a"], time) for turn in turns}
            )
        yield Chat(sample["sample_id"], sessions, _questions(sample["qa"]))


def realtalk(place: Path, held_out: bool) -> Iterator[Chat]:
    for number in range(6, 11) if held_out else range(1, 6):
        for chat in _files(place, f"data/Chat_{number}_*.json"):
            first, spelling = chat["name"]["speaker_1"], "%d.%m.%Y, %H:%M:%S"
            sessions = [
                {
                    turn["dia_id"]: _said(
                        turn, "clean_text", first, _time(turn["date_time"], spelling)
                    )
                    for turn in turns
                }
                for _, turns in _sessions(chat)
            ]
            yield Chat(f"chat-{number}", sessions, _questions(chat["qa"]))


def beam(place: Path, held_out: bool) -> Iterator[Chat]:
    for number in range(11, 21) if held_out else range(1, 11):
        for batches in _files(place, f"chats/100K/{number}/chat.json"):
            sessions = [
                {str(m["id"]): _written(m) for turn in batch["turns"] for m in turn}
                for batch in batches
            ]
            [asked] = _files(place, f"chats/100K/{number}/probing_questions/probing_questions.json")
            questions = [
                Question(each["question"], category, set(_ids(each.get("source_chat_ids") or [])))
                for category, some in asked.items()
                for each in some
            ]
            yield Chat(f"chat-{number}", sessions, questions)


def _files(place: Path, pattern: str) -> list[Any]:
    """From a folder of files, or from a bare git repository."""
    if not (place / "HEAD").is_file():
        return [json.loads(file.read_bytes()) for file in sorted(place.glob(pattern))]

    def git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", "--git-dir", place, *arguments])

    names = git("ls-tree", "--name-only", "HEAD", f"{Path(pattern).parent}/").decode().splitlines()
    return [json.loads(git("show", f"HEAD:{name}")) for name in names if Path(name).match(pattern)]


def _sessions(chat: dict[str, Any]) -> list[tuple[str, Any]]:
    return [pair for pair in chat.items() if re.fullmatch(r"session_\d+", pair[0]) and pair[1]]


def _time(text: str, spelling: str) -> datetime:
    return datetime.strptime(text, spelling).replace(tzinfo=UTC)


def _said(turn: dict[str, Any], key: str, first: str, time: datetime) -> Message:
    say = Message.user if turn["speaker"] == first else Message.assistant
    text = " ".join(filter(None, [turn[key], turn.get("blip_caption")]))
    return say(text, name=turn["speaker"], sent_at=time)


def _written(message: dict[str, Any]) -> Message:
    """What follows the arrow is a note of the program that made the chat."""
    say = Message.user if message["role"] == "user" else Message.assistant
    return say(message["content"].partition("->->")[0].strip())


def _questions(asked: list[dict[str, Any]]) -> list[Question]:
    return [
        Question(
            each["question"],
            f"category {each['category']}",
            set(re.findall(r"D\d+:\d+", " ".join(each.get("evidence", ())))),
        )
        for each in asked
        if each["category"] != _UNANSWERED
    ]


def _ids(nested: Any) -> Iterator[str]:
    if isinstance(nested, dict | list):
        for each in nested.values() if isinstance(nested, dict) else nested:
            yield from _ids(each)
    else:
        yield str(nested)
