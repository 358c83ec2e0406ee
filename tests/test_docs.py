import re

import pytest
import typer.main

import turnledger
from support.manual import PAGES, ROOT, TUTORIAL, anchors, blocks, prose
from support.provider_server import Call, ProviderServer, Said
from turnledger.cli.app import app
from turnledger.testing.workers import Worker

LANGUAGES = {"python", "console", "sh", "sql", "json", "toml", "mermaid", ""}
LIKE_PYTHON = re.compile(r"^(from \S+ )?import \w|^(def|class|assert) |^[\w.]+ = \w.*\(", re.M)


def examples(page):
    """The tutorial's are files to save, so it has a test of its own."""
    if page == TUTORIAL:
        return ""
    return "\n".join(text for language, text in blocks(page) if language == "python")


@pytest.fixture
def database(postgres_server, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres_server.url)


@pytest.fixture
def model(monkeypatch):
    """Where `anthropic.Anthropic()` finds a model that calls the first tool, and then answers."""

    def answer(format, request):
        if not request.get("tools") or "tool_result" in str(request["messages"][-1]):
            return "It has shipped."
        return Said(calls=[Call("c1", request["tools"][0]["name"], {"order": 17})])

    with ProviderServer(answer) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
        monkeypatch.setenv("no_proxy", "*")
        yield


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order_and_check_their_results(page, request):
    program = examples(page)
    assert "assert " in program
    for need, fixture in {"DATABASE_URL": "database", "Anthropic()": "model"}.items():
        if need in program:
            request.getfixturevalue(fixture)
    code = compile(program, page.name, "exec")
    if "set_tracer_provider" in program:  # That cannot be undone in a process.
        with Worker(lambda report: exec(code, {"__name__": __name__})) as worker:
            assert list(worker.reports()) == []
    else:
        exec(code, {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_by_its_fence(page):
    assert "```" not in prose(page)
    for language, text in blocks(page):
        assert language in LANGUAGES
        assert language == "python" or not LIKE_PYTHON.search(text)
        assert language != "console" or page == TUTORIAL


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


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
