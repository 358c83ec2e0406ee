"""Fits ranked lines into a budget. Text gives way before ids do, the least important first."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

_WIDTHS = (2000, 1000, 500, 250, 120, 60)
_NO_TEXT, _NO_LINE = 0, -1


class Line(NamedTuple):
    """A `head`, which is kept whole or not at all, and a `text`, which may be shortened.

    `text_at` is the version that holds the text, and `named_at` one that holds a name in the head.
    An `aside` is nothing without its text.
    """

    rank: int
    head: str
    text: str = ""
    text_at: int = 0
    named_at: int = 0
    aside: bool = False


def fit(
    lines: Sequence[Line], fits: Callable[[str], bool], *, essential: int, urgent: int
) -> tuple[str, set[int]]:
    """The text, and the versions that it quotes.

    Lines ranked up to `essential` keep some text for as long as they stay. If other lines have to
    go anyway, so do those up to `urgent`.
    """
    # With its whitespace folded, no stored text can start a line of its own.
    lines = [line._replace(text=" ".join(line.text.split())) for line in lines]
    whole = _render(lines, {})
    if fits(whole[0]):
        return whole
    bare = {i: _NO_TEXT if line.rank > essential else _WIDTHS[-1] for i, line in enumerate(lines)}
    tiers = [essential] if fits(_render(lines, bare)[0]) else [urgent, essential]
    # Counting may be dear, so the fewest cuts that are enough are found by halving.
    cuts = list(_cuts(lines, tiers))
    best, too_few, enough = ("", set[int]()), 0, len(cuts) + 1
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        tried = _render(lines, dict(cuts[:middle]))
        if fits(tried[0]):
            best, enough = tried, middle
        else:
            too_few = middle
    return best


def _cuts(lines: Sequence[Line], tiers: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each is a line's index and its new width, in the order in which they are made."""
    order = sorted(range(len(lines)), key=lambda index: (lines[index].rank, index), reverse=True)
    for width in _WIDTHS:
        yield from ((index, width) for index in order if len(lines[index].text) > width)
    for tier in tiers:
        lesser = [index for index in order if lines[index].rank > tier]
        yield from ((index, _NO_TEXT) for index in lesser)
        yield from ((index, _NO_LINE) for index in lesser if not lines[index].aside)
        order = order[len(lesser) :]
    yield from ((index, _NO_LINE) for index in order[:-1])


def _render(lines: Sequence[Line], widths: dict[int, int]) -> tuple[str, set[int]]:
    written, quoted, left_out = [], set[int](), 0
    for index, line in enumerate(lines):
        width = widths.get(index, len(line.text))
        left_out += width == _NO_LINE
        if line.text and width > _NO_TEXT:
            written.append(f"{line.head}: {_shortened(line.text, width)}")
            quoted |= {line.text_at, line.named_at}
        elif width != _NO_LINE and not line.aside:
            written.append(line.head)
            quoted.add(line.named_at)
    more = [f"(+{left_out} more)"] if left_out else []
    return "\n".join(written + more), quoted - {0}


def _shortened(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    # Cutting between words keeps a mention of T12 from becoming one of T1.
    words, space, _ = text[: width + 1].rpartition(" ")
    return f"{words} …" if space else f"{text[:width]}…"
