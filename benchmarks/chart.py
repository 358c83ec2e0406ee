"""Draws the side-by-side table of docs/performance.md, so that the figures are kept only there."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "performance.svg"
HEADING = "| Work | Turnledger |"

OURS, PEER, FLOOR = "#1f6feb", "#9aa4af", "#d5dae0"
COLOURS = {"Turnledger": OURS, "LedgerSession": OURS, "Bare driver": FLOOR}
COLUMNS, WIDTH, LABEL, BAR, LINE = 2, 450, 190, 190, 19


def rows(page: str) -> dict[str, dict[str, str]]:
    """Each kind of work, with the figure of every contender that has one."""
    table = page[page.index(HEADING) :].partition("\n\n")[0].replace("`", "")
    (_, *names), _, *body = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()
    )
    return {
        work: {name: figure for name, figure in zip(names, figures, strict=True) if figure}
        for work, *figures in body
    }


def _panel(work: str, figures: dict[str, str], x: int, y: int) -> Iterator[str]:
    yield f'<text x="{x}" y="{y}" font-weight="600">{escape(work)}</text>'
    longest = max(map(float, figures.values()))
    for name in sorted(figures, key=lambda name: float(figures[name])):
        y, length = y + LINE, round(BAR * float(figures[name]) / longest)
        left, colour = x + LABEL, COLOURS.get(name, PEER)
        yield f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{left}" y="{y - 11}" width="{length}" height="13" fill="{colour}"/>'
        yield f'<text x="{left + length + 6}" y="{y}">{figures[name]}</text>'


def chart(page: str) -> str:
    panels, top = list(rows(page).items()), 28
    shapes: list[str] = []
    for start in range(0, len(panels), COLUMNS):
        beside = panels[start : start + COLUMNS]
        for column, (work, figures) in enumerate(beside):
            shapes += _panel(work, figures, 16 + column * WIDTH, top)
        top += LINE * (2 + max(len(figures) for _, figures in beside))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {COLUMNS * WIDTH} {top - LINE}"'
            ' font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    CHART.write_text(chart(PAGE.read_text("utf-8")), "utf-8")
