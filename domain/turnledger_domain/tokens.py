"""How many tokens a text takes, without a tokenizer, and how to make it take fewer.

The weights are a least-squares fit to the less thrifty of several providers' tokenizers, so the
estimate errs on the high side. `benchmarks/estimator.py` measures by how much.
"""

import re
from collections.abc import Callable, Iterable
from math import ceil
from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits, punctuation
from typing import TypeAlias

TokenCounter: TypeAlias = Callable[[str], int]

# Rulers and padding have long tokens of their own. Digits never do.
_REPEATS = re.compile(rb"([!-/:-~])\1\1\1\1\1\1\1+")
_PER_REPEAT = 0.25
_WINDOWS, _WINDOW = 128, 512


def _classes(**members: Iterable[int]) -> bytes:
    """A table that turns each byte into the one-letter name of its class."""
    names = {byte: ord(name) for name, group in members.items() for byte in group}
    return bytes(names.get(byte, ord("_")) for byte in range(256))


_KINDS = _classes(
    a=ascii_letters.encode(), d=digits.encode(), p=punctuation.encode(), s=b" ", n=b"\n\r\t"
)
_CASES = _classes(a=ascii_lowercase.encode(), A=ascii_uppercase.encode())
_CONSONANTS = _classes(c=set(ascii_letters.encode()) - set(b"aeiouyAEIOUY"))
# In UTF-8 a character's first byte tells its script well enough.
_SCRIPTS = _classes(
    r=b"jkqxzJKQXZ",  # rare in words, common in base64
    x={*range(0x20), 0x7F} - set(b"\n\r\t"),
    L=range(0xC2, 0xCE),  # accented Latin, which also breaks the word around it
    C=range(0xD0, 0xD4),  # Cyrillic
    G=(0xCE, 0xCF, *range(0xD4, 0xE0), 0xE3),  # Greek, Hebrew, Arabic, kana
    H=range(0xE4, 0xEE),  # Han, Hangul
    I=(0xE0, 0xE1, 0xE2, 0xEE, 0xEF),  # Indic scripts, Thai, symbols
    E=range(0xF0, 0xF5),  # emoji
)
_WEIGHTS: tuple[tuple[bytes, dict[bytes, float]], ...] = (
    (_KINDS, {b"a": 0.03, b"d": 0.4, b"p": 0.31, b"n": 0.12, b"ss": 0.13}),
    # Tokenizers cut where the kind of character changes, so that is where most of the cost is.
    (_KINDS, {b"sa": 0.94, b"pa": 1.18, b"na": 1.9, b"da": 0.7, b"ad": 0.92, b"ap": 0.27}),
    (_KINDS, {b"sd": 1.4, b"pd": 1.11, b"nd": 1.0, b"sp": 0.78, b"dp": 0.24, b"a" * 12: 1.84}),
    (_KINDS, {b"ns": 0.6, b"sn": 0.6}),
    (_CASES, {b"A": 0.13, b"aA": 0.31}),
    (_CONSONANTS, {b"cccc": 1.22}),
    (_SCRIPTS, {b"r": 1.23, b"x": 1.0, b"L": 1.9, b"C": 0.6, b"G": 1.05}),
    (_SCRIPTS, {b"H": 1.25, b"I": 1.55, b"E": 2.8}),
)


def estimate_tokens(text: str) -> int:
    """A little more than most tokenizers count. A very long text is judged by an even sample."""
    if len(text) <= 2 * _WINDOWS * _WINDOW:
        # The first word has no boundary in front of it to be charged for.
        return ceil(_weigh(text) + 0.5) if text else 0
    starts = ((len(text) - _WINDOW) * n // (_WINDOWS - 1) for n in range(_WINDOWS))
    sample = "".join(text[start : start + _WINDOW] for start in starts)
    return ceil(_weigh(sample) * len(text) / len(sample))


def _weigh(text: str) -> float:
    whole = text.encode("utf-8", "surrogatepass")
    data = _REPEATS.sub(rb"\1", whole)
    total = (len(whole) - len(data)) * _PER_REPEAT
    for table, weights in _WEIGHTS:
        classes = data.translate(table)
        for pattern, weight in weights.items():
            total += classes.count(pattern) * weight
    return total


def shorten(text: str, tokens: int, count: TokenCounter = estimate_tokens) -> str:
    """Keep both ends and say how much is missing. With no room to say so, keep the start."""
    if count(text) <= tokens:
        return text

    def ends(kept: int) -> str:
        tail = kept // 3
        marker = f" [… {len(text) - kept} characters left out …] "
        return text[: kept - tail] + marker + text[len(text) - tail :]

    if kept := longest_fit(lambda n: count(ends(n)), tokens, len(text) - 1):
        return ends(kept)
    return text[: longest_fit(lambda n: count(text[:n]), tokens, len(text) - 1)]


def longest_fit(cost: Callable[[int], int], tokens: int, most: int) -> int:
    """A length up to `most` that costs at most `tokens`, and nearly that if it can; else 0.

    The answer is always one that was measured, since a longer text can count fewer tokens.
    """
    fits, fails = 0, most + 1
    length, tries = min(max(tokens, 1), most), 0
    while fits < length < fails:
        spent = cost(length)
        if spent > tokens:
            fails = length
        elif spent >= tokens - tokens // 50:
            return length
        else:
            fits = length
        # Proportion finds it in two or three tries on even text, and halving on any.
        tries += 1
        length = min(length * tokens * 99 // (100 * max(spent, 1)), most)
        if tries > 4 or not fits < length < fails:
            length = min((fits + fails) // 2, 2 * fits or most)
    return fits


def fair_shares(needs: list[int], room: int, weights: list[int] | None = None) -> list[int]:
    """Divide `room` so that small needs are met in full and large ones share what remains."""
    weight = weights or [1] * len(needs)
    shares, waiting = [0] * len(needs), sum(weight)
    for index in sorted(range(len(needs)), key=lambda index: needs[index] / weight[index]):
        shares[index] = min(needs[index], max(room, 0) * weight[index] // waiting)
        room -= shares[index]
        waiting -= weight[index]
    return shares
