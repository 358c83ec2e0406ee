"""Generated turns of an agent that uses a tool. Their texts average 1,000 bytes."""

import json
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Literal

Kind = Literal["question", "call", "result", "answer"]
MEAN_BYTES: dict[Kind, int] = {"question": 300, "call": 200, "result": 2500, "answer": 1000}
SPREAD = 0.6


@dataclass(frozen=True)
class Said:
    """A message in no framework's form. Each contender pays for making its own from it."""

    kind: Kind
    text: str
    call_id: str

    @property
    def arguments(self) -> str:
        return json.dumps({"query": self.text})


def _corpus() -> str:
    """Words as unevenly common as a language's, with characters that JSON has to escape."""
    random = Random(0)
    syllables = ["".join(pair) for pair in product("bdfgklmnprstv", "aeiou")]
    words = ["".join(random.choices(syllables, k=random.randint(1, 4))) for _ in range(8000)]
    words[40:40] = ['"quoted"', "src/app.py:17", "café", "2026-03-01", "{id: 42}"]
    chosen = random.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=100_000)
    gaps = random.choices([" ", ", ", ". ", "\n"], [85, 5, 5, 5], k=len(chosen))
    return "".join(word + gap for word, gap in zip(chosen, gaps, strict=True))


CORPUS = _corpus()


def messages(count: int) -> list[Said]:
    """The same on every run. A multiple of four ends with every call answered."""
    random, kinds = Random(1), list(MEAN_BYTES)

    def said(number: int) -> Said:
        kind = kinds[number % 4]
        # This location gives the log-normal factor a mean of 1.
        size = round(MEAN_BYTES[kind] * random.lognormvariate(-(SPREAD**2) / 2, SPREAD))
        start = random.randrange(len(CORPUS) - size)
        return Said(kind, CORPUS[start : start + size], f"call_{number // 4:08}")

    return [said(number) for number in range(count)]


def batches(count: int, size: int) -> list[list[Said]]:
    whole = messages(count * size)
    return [whole[start : start + size] for start in range(0, len(whole), size)]
