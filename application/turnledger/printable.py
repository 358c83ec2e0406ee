"""Stored text, made safe to show."""

import re

# Control characters but tab and newline, line separators, and the marks that reverse text.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    line = " ".join(printable(text if width is None else text[: width * 8]).split())
    return line if width is None or len(line) <= width else line[: width - 1] + "…"
