"""The README and the docs, read as tests need them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"

_FENCED = re.compile(r"^[ \t]*(`{3,}|~{3,})([^\n]*)\n(.*?)^[ \t]*\1$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str


def blocks(page):
    found = _FENCED.findall(page.read_text(encoding="utf-8"))
    return [Block(language.strip(), textwrap.dedent(text)) for _, language, text in found]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    names = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        names.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if n else name for name in names for n in range(names.count(name))}
