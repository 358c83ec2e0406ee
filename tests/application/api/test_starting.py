"""What a new process has to load. benchmarks/peers times it."""

import importlib.util
import json
import subprocess
import sys

import pytest

import turnledger

EXTRAS = {"agents", "anthropic", "jinja2", "langgraph", "mcp", "numpy", "openai", "psycopg"}
UNUSED = EXTRAS | {
    "pydantic_ai",
    "rich.console",
    "sqlalchemy.dialects.postgresql",
    "starlette",
    "structlog",
    "turnledger.api.async_ledger",
    "turnledger.cli.chat",
    "turnledger.cli.demo",
    "turnledger.guard.guard",
    "turnledger.features.importer.files",
    "turnledger_infrastructure.llm.faults",
    "turnledger_infrastructure.stores.jsonl",
    "turnledger_infrastructure.importers.reader",
}


def python(program, *arguments, given=""):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True)


def test_the_modules_that_must_stay_unloaded_exist():
    assert [name for name in UNUSED if not importlib.util.find_spec(name)] == []


@pytest.mark.long
@pytest.mark.parametrize("command", ["list", "hook"])
def test_a_command_loads_only_what_it_uses(on_disk, url, command):
    on_disk.create("s", labels={"cwd": "/shop"}).remember("Refunds take a week.")
    program = (
        "import atexit, sys; from turnledger.cli import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    event = json.dumps({"hook_event_name": "SessionStart", "cwd": "/shop"})
    ran = python(program, "--store", url, command, given=event)
    assert {"list": "active", "hook": "Refunds take a week."}[command] in ran.stdout
    loaded = set(ran.stderr.split())
    assert "turnledger.api.ledger" in loaded and loaded & UNUSED == set()


def test_any_public_name_can_be_the_first_that_a_program_uses():
    program = """if True:
        import sys, turnledger
        assert "sqlalchemy" not in sys.modules and set(turnledger.__all__) <= set(dir(turnledger))
        for names in turnledger._HOMES.values():
            for module in [module for module in sys.modules if module.startswith("turnledger.")]:
                del sys.modules[module]
            del sys.modules["turnledger"]
            import turnledger
            getattr(turnledger, names[0])
    """
    python(program)


def test_a_message_parses_before_any_ledger_is_imported():
    program = (
        "from turnledger import Message;"
        "print(Message.parse('anthropic', [{'role': 'user', 'content': 'Hi'}])[0].text)"
    )
    assert python(program).stdout == "Hi\n"


def test_a_missing_extra_fails_on_use_as_an_import_error_and_a_ledger_error():
    program = """if True:
        import sys
        sys.modules["psycopg"] = None
        from turnledger import *
        from turnledger.extend import *
        try:
            PostgresStore("postgresql://")
        except ImportError as error:
            print(isinstance(error, LedgerError), error.extra, error)
    """
    assert python(program).stdout == (
        "True postgres PostgreSQL needs psycopg. Install it:  pip install 'turnledger[postgres]'\n"
    )


def test_a_type_checker_sees_the_names_that_a_program_gets():
    source = turnledger.__loader__.get_source("turnledger")
    checked, imported = {"__name__": "checked"}, {}
    exec(source.replace("if TYPE_CHECKING:", "if True:"), checked)
    exec("from turnledger import *", imported)
    assert [name for name in turnledger.__all__ if checked[name] is not imported[name]] == []
    assert {name for names in turnledger._HOMES.values() for name in names} < set(imported)
    assert not hasattr(turnledger, "Ledgre")
