import re
import textwrap
from pathlib import Path

import pytest
import typer.main

import turnledger
from turnledger.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(map(textwrap.dedent, blocks))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order_and_check_their_results(page):
    program = examples(page)
    assert "assert " in program
    exec(compile(program, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_error_and_command_is_documented():
    errors, commands = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("errors.md", "cli.md")
    )
    for name in turnledger.__all__:
        code = getattr(getattr(turnledger, name), "code", None)
        if isinstance(code, str) and name != "LedgerError":
            assert f"| `{name}` | `{code}` |" in errors
    for name in typer.main.get_command(app).commands:
        assert f"| `{name}" in commands
