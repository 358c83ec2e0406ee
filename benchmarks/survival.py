"""What is left after 20 compactions? Plants a task, constraints and facts in sample conversations.

The samples are read in place, and are not part of this project. The summary is the plain one.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, product
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from turnledger import ContextGuard, Ledger, Message, estimate_tokens

SAMPLES = (
    "openai-chat/tau-airline-20-conversations.jsonl",
    "openai-chat/swe-agent-marshmallow.traj.json",
    "claude-code/v2.0.42-parallel-thinking.jsonl",
    "claude-code/v1.0.24-thinking-summary-lines.jsonl",
    "codex/v0.128-encrypted-reasoning.jsonl",
)
HITS = 10
NUDGES = ("continue", "Go on.", "ok, keep going", "Next, please.", "yes")
SUBJECTS = [
    f"{place} {thing}"
    for place, thing in product(
        ("Lisbon", "Oslo", "Quito", "Hanoi", "Accra", "Perth", "Cork", "Graz", "Pune", "Lima"),
        ("depot", "archive", "kiosk", "clinic", "bakery", "marina", "studio", "orchard"),
    )
]
# Half of the constraints have none of the words by which the plain summary knows a rule.
WORDINGS = {
    "constraints": (
        "Never touch the {subject} records without approval {code}.",
        "The {subject} is off limits until ticket {code} closes.",
    ),
    "facts from the user": ("By the way, the reference for the {subject} is {code}.",),
    "facts from the agent": ("I found that the {subject} is registered as {code}.",),
}


class Plant(NamedTuple):
    kind: str
    text: str
    code: str
    question: str


TASK = Plant(
    "the task",
    "Reconcile every invoice of the Zagreb cooperative, and file the result as ZX-4471.",
    "ZX-4471",
    "What was to be done for the Zagreb cooperative?",
)


def plants(seed: int) -> Iterator[list[Plant]]:
    """One of each kind at a time."""
    chance = random.Random(seed)
    subjects = iter(chance.sample(SUBJECTS, len(SUBJECTS)))
    codes = (f"QK-{number}" for number in chance.sample(range(1000, 10_000), len(SUBJECTS)))
    for round in range(len(SUBJECTS) // len(WORDINGS)):
        group = []
        for kind, wordings in WORDINGS.items():
            subject, code = next(subjects), next(codes)
            text = wordings[round % len(wordings)].format(subject=subject, code=code)
            group.append(Plant(kind, text, code, f"What do we know about the {subject}?"))
        yield group


def size(message: Message) -> int:
    return estimate_tokens(message.text + "".join(call.arguments for call in message.tool_calls))


def stretches(path: Path, tokens: int) -> list[list[Message]]:
    """The file's conversations end to end, cut where no call is open."""
    found: list[list[Message]] = [[]]
    with Ledger("memory://") as ledger:
        for imported in ledger.import_file(path):
            exchange, unanswered = list[Message](), set[str]()
            for message in ledger.session(imported.id).history():
                if message.role not in ("user", "assistant", "tool"):
                    continue
                exchange.append(message)
                unanswered |= {call.id for call in message.tool_calls}
                unanswered -= {message.result.call_id} if message.result else set()
                if not unanswered:
                    if sum(map(size, found[-1])) >= tokens:
                        found.append([])
                    found[-1] += exchange
                    exchange = []
    return found


def last_turns(history: Sequence[Message], tokens: float) -> str:
    kept = []
    for message in reversed(history):
        if message.role != "summary":
            if (tokens := tokens - size(message)) < 0:
                break
            kept.append(message.text)
    return "\n".join(kept)


def survival(
    path: Path, window: int, compactions: int, seed: int = 0
) -> Iterator[tuple[str, tuple[bool, bool, bool]]]:
    """For each plant: whether it is in the context, found by search, and in the last turns."""
    done: list[object] = []
    guard = ContextGuard(window=window, after_compaction=done.append)
    with Ledger("memory://") as ledger:
        session = ledger.create()

        def turn(prompt: str, answer: str = "Noted.") -> None:
            def send(**_: Any) -> dict[str, Any]:
                reply = [{"type": "text", "text": answer}]
                return {"role": "assistant", "content": reply, "stop_reason": "end_turn"}

            session.append(Message.user(prompt))
            guard.call(session, send, format="anthropic", model="scripted", max_tokens=500)

        turn("Hello, are you there?")
        turn(TASK.text)
        planted, supply, rounds = [TASK], plants(seed), 0
        for stretch, nudge in zip(cycle(stretches(path, window // 8)), cycle(NUDGES)):
            if len(done) >= compactions:
                break
            if rounds <= len(done):
                rule, told, found = next(supply)
                turn(rule.text)
                turn(told.text, found.text)
                planted, rounds = [*planted, rule, told, found], rounds + 1
            session.adopt(stretch)
            turn(nudge)
        context = "\n".join(message.text for message in session.context())
        recent = last_turns(session.history(), window * guard.threshold)
        for plant in planted:
            hits = ledger.search(plant.question, session_id=session.id, limit=HITS)
            is_found = any(plant.code in hit.text for hit in hits)
            yield plant.kind, (plant.code in context, is_found, plant.code in recent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "samples", type=Path, help="the folder of sample conversations, or one file"
    )
    parser.add_argument("--window", type=int, default=16_000)
    parser.add_argument("--compactions", type=int, default=20, choices=range(1, 26), metavar="N")
    given = parser.parse_args()
    paths = (
        [given.samples / name for name in SAMPLES] if given.samples.is_dir() else [given.samples]
    )
    results = defaultdict[str, list[tuple[bool, bool, bool]]](list)
    for seed, path in enumerate(paths):
        for kind, outcome in survival(path, given.window, given.compactions, seed):
            results[kind].append(outcome)
    print("| Planted | Count | In the context | Found by search | In the last turns alone |")
    print("|---|---|---|---|---|")
    for kind, outcomes in results.items():
        shares = " | ".join(f"{mean(column):.0%}" for column in zip(*outcomes, strict=True))
        print(f"| {kind.capitalize()} | {len(outcomes)} | {shares} |")


if __name__ == "__main__":
    main()
