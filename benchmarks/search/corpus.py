"""The seeded sessions of one tenant's many users, and questions about them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import NamedTuple

from benchmarks.search.language import FUNCTION_WORDS, Language, zipf

ONE_USER, THEIR_MESSAGES = "the-one", 1_000
_MEAN_BYTES, _SPREAD = (400, 1_600), 0.6  # A user's message, and the reply.
_VISIT = 8  # The messages of one append.
_MOST_VISITS, _SESSIONS_AT_ONCE, _MESSAGES_A_USER = 9, 50, 500
_ASKINGS = [
    "What did we say about {}?",
    "Why was the {} {}?",
    "How do I use {} with {}?",
    "When did the {} {} in {}?",
    "Is there a way to {} the {} from {}?",
    "Did you {} my {} after the {} was {}?",
    "Which {} should we {} for the {} {}?",
    "Can you {} what I {} about the {} and its {} {}?",
    "Where is the {} that {} {} when {} is not {} by {}?",
]


class Visit(NamedTuple):
    """Some turns of a session: the user's text, then the reply, and so on."""

    session_id: str
    user: str
    texts: list[str]


class Question(NamedTuple):
    text: str
    source: str


@dataclass
class _Session:
    id: str
    user: str
    topic: Sequence[str]
    visits_left: int


def visits(messages: int) -> Iterator[Visit]:
    """Sessions overlap, as on a busy server, and the one user's are spread over the whole log."""
    language, random, ids = Language(), Random(1), count()
    users = [f"user-{number}" for number in range(max(1, messages // _MESSAGES_A_USER))]
    activity, running = zipf(len(users)), dict[int | str, _Session]()
    total, theirs = messages // _VISIT, THEIR_MESSAGES // _VISIT
    their_turns = {number * total // theirs for number in range(theirs)}
    for number in range(total):
        seat = ONE_USER if number in their_turns else random.randrange(_SESSIONS_AT_ONCE)
        if seat not in running or not running[seat].visits_left:
            user = ONE_USER if seat == ONE_USER else random.choices(users, cum_weights=activity)[0]
            length = random.randint(1, _MOST_VISITS)
            running[seat] = _Session(f"s{next(ids)}", user, language.topic(random), length)
        session = running[seat]
        session.visits_left -= 1
        texts = [language.text(random, session.topic, _size(random, n)) for n in range(_VISIT)]
        yield Visit(session.id, session.user, texts)


def question(random: Random, source: str) -> Question:
    """Its words are drawn from a message, so they are as common and as rare as those in use."""
    asking = random.choice(_ASKINGS)
    blanks = asking.count("{}")
    return Question(asking.format(*random.sample(_telling(source) * blanks, blanks)), source)


def with_stray_word(random: Random, asked: Question, other: str) -> Question:
    """A real question's rarest word is not always in its answer, which is what pruning risks."""
    return asked._replace(text=f"{asked.text} {random.choice(_telling(other))}")


def _telling(text: str) -> list[str]:
    words = [word.rstrip(".") for word in text.split()]
    return [word for word in words if word.lower() not in FUNCTION_WORDS] or words


def _size(random: Random, number: int) -> int:
    # This location gives the log-normal factor a mean of 1.
    return round(_MEAN_BYTES[number % 2] * random.lognormvariate(-(_SPREAD**2) / 2, _SPREAD))
