"""How much of a question's evidence is in the first 10 hits? Mean recall on LoCoMo.

The conversations, questions and evidence labels are those of Maharana et al., 2024
(snap-research/LoCoMo, CC BY-NC 4.0). They are not part of this project.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from turnledger import Ledger, LedgerError, Message, MiniLM

CATEGORIES = (1, 2, 3, 4)  # The fifth has questions that the conversation does not answer.
HITS = 10

Turns = dict[str, tuple[str, int]]


def store(ledger: Ledger, user: str, conversation: dict[str, Any]) -> Turns:
    """Return the session and version of each turn, by its id in the data."""
    turns: Turns = {}
    for name, spoken in conversation.items():
        if not re.fullmatch(r"session_\d+", name) or not spoken:
            continue
        date = conversation[f"{name}_date_time"]
        sent_at = datetime.strptime(date, "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC)
        messages = []
        for turn in spoken:
            first = turn["speaker"] == conversation["speaker_a"]
            say = Message.user if first else Message.assistant
            text = " ".join(filter(None, [turn["text"], turn.get("blip_caption")]))
            messages.append(say(text, name=turn["speaker"], sent_at=sent_at))
        session = ledger.create(f"{user}-{name}", user=user)
        session.append(*messages)
        for turn, message in zip(spoken, session.history(), strict=True):
            turns[turn["dia_id"]] = (session.id, message.version)
    return turns


def recalls(
    ledger: Ledger, user: str, questions: list[dict[str, Any]], turns: Turns
) -> Iterator[tuple[int, float]]:
    """Each question's category and recall. One whose evidence names no turn is left out."""
    for question in questions:
        named = re.findall(r"D\d+:\d+", " ".join(question.get("evidence", ())))
        evidence = {turns[id] for id in named if id in turns}
        if evidence and question["category"] in CATEGORIES:
            hits = ledger.search(question["question"], user=user, limit=HITS)
            found = evidence.intersection((hit.session_id, hit.version) for hit in hits)
            yield question["category"], len(found) / len(evidence)


def measure(ledger: Ledger, samples: list[dict[str, Any]]) -> None:
    turns = [store(ledger, sample["sample_id"], sample["conversation"]) for sample in samples]
    # Search would go on by words alone, and the figure would not be the one that was asked for.
    if failed := [view for view in ledger.project() if view.error]:
        ledger.rebuild(failed[0].name)
    groups = defaultdict[str, list[float]](list)
    for sample, stored in zip(samples, turns, strict=True):
        for category, recall in recalls(ledger, sample["sample_id"], sample["qa"], stored):
            for group in (f"conversation {sample['sample_id']}", f"category {category}", "mean"):
                groups[group].append(recall)
    for group, found in sorted(groups.items()):
        print(f"{group:<24} {mean(found):6.1%} of the evidence for {len(found)} questions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/locomo"))
    parser.add_argument("--store", metavar="URL", help="an empty store; by default, SQLite")
    parser.add_argument("--hybrid", action="store_true", help="add all-MiniLM-L6-v2")
    parser.add_argument("--model", metavar="FOLDER", help="its files, if not from the hub")
    options = parser.parse_args()
    files = [options.data] if options.data.is_file() else sorted(options.data.glob("*.json"))
    if not files:
        parser.error(f"{options.data} has no .json file. Name the folder that holds LoCoMo.")
    samples = [sample for file in files for sample in json.loads(file.read_bytes())]
    try:
        hybrid = options.hybrid or options.model
        embedder = MiniLM(folder=options.model, threads=1) if hybrid else None
        with TemporaryDirectory() as folder:
            url = options.store or f"sqlite:///{folder}/recall.db"
            with Ledger(url, tenant=f"recall-{uuid4().hex}", embedder=embedder) as ledger:
                print(f"Recall@{HITS}, {'hybrid' if embedder else 'by words'}")
                measure(ledger, samples)
    except LedgerError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
