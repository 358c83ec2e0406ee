"""Stored text, made safe to show."""

import re

# Control characters but tab and newline, line separators, the marks that reverse text, and the
# invisible characters in which a model can be told what a person cannot see.
UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
    "\u200b\u2060-\u2064\U000e0000-\U000e007f]"
)


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on, or that would hide text."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    line = " ".join(printable(text if width is None else text[: width * 8]).split())
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
