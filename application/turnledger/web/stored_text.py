"""Stored text as HTML that reads as it was stored. Nothing in it is obeyed, and nothing hidden."""

import re
from collections.abc import Iterable, Iterator

from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from turnledger.text.escape import UNPRINTABLE
from turnledger.text.matches import Match, densest, matches

# Joiners and variation selectors shape emoji and some scripts. After ASCII, or piled up, they hide.
_JOINERS = "\u200c\u200d"
_SELECTORS = "\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef"
_UNSEEN = re.compile(
    f"(?P<control>{UNPRINTABLE.pattern}"
    f"|(?<![^\x00-\x7f{_JOINERS}])[{_JOINERS}]"
    f"|(?<![^\x00-\x7f{_JOINERS}{_SELECTORS}])[{_SELECTORS}](?!\u20e3))"
    "|[\xa0\u1680\u2000-\u200a\u202f\u205f\u2800\u3000]"
)
_TRAILING = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)
_MOST_MARKS = 2000


def exact(text: str) -> Markup:
    """For an element that keeps white space. Spaces that would not show are shaded."""
    return Markup(_TRAILING.sub(r'<span class="space">\g<0></span>', str(visible(text))))


def visible(text: str) -> Markup:
    """A character that is spelled out is boxed, or it would read as a stored backslash does."""

    def shown(found: re.Match[str]) -> str:
        kind, said = ("control", ascii(found[0])[1:-1]) if found["control"] else ("space", found[0])
        return f'<span class="{kind}" title="U+{ord(found[0]):04X}">{said}</span>'

    return Markup(_UNSEEN.sub(shown, str(escape(text))))


def marked(text: str, query: str) -> Markup:
    """The text, with the words that match the query picked out."""
    return _with_marks(text, matches(text, query), None)


class Sought:
    """The texts of a search hit. The best match among them is given the id that links lead to."""

    def __init__(self, query: str, texts: Iterable[str]) -> None:
        self._found = {text: matches(text, query) for text in texts}
        best = {text: densest(found) for text, found in self._found.items() if found}
        text = max(best, key=lambda text: best[text][0], default=None)
        self._target = {} if text is None else {text: best[text][1]}
        self.is_found = bool(best)

    def marked(self, text: str) -> Markup:
        return _with_marks(text, self._found.get(text, []), self._target.pop(text, None))


def _with_marks(text: str, found: list[Match], target: int | None) -> Markup:
    nearest = sorted(found, key=lambda match: abs(match.start - (target or 0)))[:_MOST_MARKS]
    pieces, at = list[Markup](), 0
    for start, end, _ in sorted(nearest):
        mark = Markup('<mark id="hit">{}</mark>' if start == target else "<mark>{}</mark>")
        pieces += visible(text[at:start]), mark.format(visible(text[start:end]))
        at = end
    return Markup().join([*pieces, exact(text[at:])])


_LONGEST_PARSED = 100_000
_blocks = MarkdownIt("js-default", {"html": False}).disable(["inline", "reference", "lheading"])

# Bold and code lose their marks, so they are taken only where they stand apart as words do.
_APART = r"(?<![^\s(\[\"'“‘])"  # noqa: RUF001
_ENDS = r"(?=[.,:;!?)\]\"'”’]*(?:\s|$)|—)"  # noqa: RUF001
_INLINE = re.compile(
    r"(?<![`\\\w$=])`(?P<code>[^`]+)`(?![`\w])"
    rf"|{_APART}\*\*(?=[\w`\"“$\[])(?P<bold>[^*]+)(?<=[\w`.:!?)\]\"”%])\*\*{_ENDS}"
    rf"|{_APART}(?P<stress>\*\w[^*`]*(?<=[\w.!?])\*){_ENDS}"
    r"|(?<!\w)(?P<url>(?:https?://|mailto:)(?:[!#-&+-;=?-Z_a-~]|\([\w-]*\))+(?<![.,:;!?]))"
)
_BEFORE_WORDS = re.compile(r"\s*(?:(?:[-+*>]|\d{1,9}[.)]|#{1,6}) +)*")


def markdown(text: str) -> Markup:
    """Styled where it is stored, so that signs, stars, underscores and line breaks all stay.

    All that goes is the stars round bold words, the backticks round code and a table's rules.
    """
    if len(text) > _LONGEST_PARSED or _could_balloon(text):
        return Markup('<div class="text">{}</div>').format(exact(text))
    lines, pieces, at, headings = text.split("\n"), list[Markup](), 0, set[int]()

    def prose(end: int) -> Iterator[Markup]:
        if any(lines[at:end]):
            shown = (_line(lines[n], n in headings) for n in range(at, end))
            yield Markup('<div class="text">{}</div>').format(Markup("\n").join(shown).strip("\n"))

    # The parser would take a carriage return for the end of a line.
    for token in _blocks.parse(text.replace("\r", "\ufffd")):
        first, end = token.map or (0, 0)
        if token.type == "heading_open":
            headings.add(first)
        draw = {"fence": _code, "table_open": _table}.get(token.type)
        if draw and (block := draw(lines[first:end])):
            pieces += *prose(first), block
            at = end
    return Markup().join([*pieces, *prose(len(lines))])


def _line(line: str, is_heading: bool) -> Markup:
    start = found.end() if (found := _BEFORE_WORDS.match(line)) else 0
    shown = visible(line[:start]) + _inline(line[start:])
    return Markup('<b class="title">{}</b>').format(shown) if is_heading else shown


def _inline(text: str) -> Markup:
    pieces, at = list[Markup](), 0
    for found in _INLINE.finditer(text):
        if found["code"]:
            shown = Markup("<code>{}</code>").format(visible(found["code"]))
        elif found["bold"]:
            shown = Markup("<strong>{}</strong>").format(_inline(found["bold"]))
        elif found["stress"]:
            shown = Markup("<em>{}</em>").format(visible(found["stress"]))
        else:
            link = Markup('<a href="{0}" rel="noopener noreferrer nofollow">{0}</a>')
            shown = link.format(found["url"])
        pieces += visible(text[at : found.start()]), shown
        at = found.end()
    return Markup().join([*pieces, visible(text[at:])])


def _code(lines: list[str]) -> Markup | None:
    """Only a closed fence of backticks, with no list's or quote's mark beside it."""
    opening = re.fullmatch(r" *(`{3,})([^`]*)", lines[0])
    if not (opening and lines[1:] and lines[-1].strip(" ") == opening[1]):
        return None
    label = Markup("<small>{}</small>").format(visible(opening[2])) if opening[2].strip() else ""
    return Markup("<pre>{}<code>{}</code></pre>").format(label, exact("\n".join(lines[1:-1])))


def _table(lines: list[str]) -> Markup | None:
    """Only if every bar is plainly a rule, and not a pipe in a command or a cell too many."""
    rows = [line.strip(" ").split("|") for line in lines]
    for row in rows:
        is_in_doubt = any(cell.count("`") % 2 or cell.endswith("\\") for cell in row)
        if row[0] or row[-1] or len(row) != len(rows[0]) or is_in_doubt:
            return None
    head, rules, *body = ([cell.strip(" ") for cell in row[1:-1]] for row in rows)
    sides = [
        "center" if r[0] == r[-1] == ":" else "right" if r[-1] == ":" else "left" for r in rules
    ]

    def drawn(cells: list[str], tag: str) -> Markup:
        cell = Markup('<{0} class="align-{1}">{2}</{0}>')
        each = (cell.format(tag, side, _inline(c)) for side, c in zip(sides, cells, strict=True))
        return Markup("<tr>{}</tr>").format(Markup().join(each))

    all_rows = Markup().join([drawn(head, "th"), *(drawn(row, "td") for row in body)])
    return Markup("<table>{}</table>").format(all_rows)


def _could_balloon(text: str) -> bool:
    """The parser pads a table's short rows, so a page of text can ask for a million cells."""
    lines = text.split("\n")
    return max(line.count("|") for line in lines) * len(lines) > 4 * len(text)
