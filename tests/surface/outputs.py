"""The keys that each command prints with --json, found by running it on a small store."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from turnledger import ContextGuard, Ledger, Message, SessionHeld, ToolCall
from turnledger.cli.app import app

# Their own keys are a user's data, or the stored format's.
_OPAQUE = {"labels", "data", "changed", "content", "verdicts", "dependencies", "acceptance"}
_OPAQUE |= {"extra", "shape", "plan.tasks", "plans.tasks"}

RUNS = {
    "list": [],
    "search": ["refund"],
    "show": ["s"],
    "show --all": ["s"],
    "status": ["held"],
    "export": ["s"],
    "work list": [],
    "work show": ["w"],
    "remember": ["s", "Refunds take a week."],
    "knowledge": [],
    "brief": [],
    "notes": ["{folder}/notes"],
    "events": [],
    "calls": ["s"],
    "diff": ["s", "held"],
    "verify": [],
    "recover": ["held"],
    "erase": ["s", "--dry-run"],
    "copy": ["sqlite:///{folder}/log.db", "sqlite:///{folder}/other.db"],
    "health": [],
    "project": [],
    "migrate": [],
    "migrate --check": [],
    "rebuild": [],
    "import": ["{folder}/chat.json", "{folder}/missing.json"],
}


def json_keys():
    surface = {}
    with TemporaryDirectory() as folder:
        _fill(Path(folder))
        for command, arguments in RUNS.items():
            words = [*command.split(), *(word.format(folder=folder) for word in arguments)]
            printed = _run("--store", f"sqlite:///{folder}/log.db", *words, "--json")
            surface[f"json {command}"] = "array" if isinstance(printed, list) else "object"
            surface |= {f"json {command} gives {key}": "" for key in keys(printed)}
    return surface


def keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, prefix)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            if not {key, prefix + key} & _OPAQUE:
                yield from keys(inner, f"{prefix}{key}.")


def _run(*words):
    printed = io.TextIOWrapper(io.BytesIO(), write_through=True)
    # A developer's own settings would send the commands to their own views.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TURNLEDGER_")}
    with (
        patch.dict(os.environ, environment, clear=True),
        redirect_stdout(printed),
        redirect_stderr(io.StringIO()),
        suppress(SessionHeld),  # `status` prints, and then reports the hold.
    ):
        app(words, standalone_mode=False)
    return json.loads(printed.buffer.getvalue())


def _fill(folder):
    (folder / "chat.json").write_text('[{"role": "user", "content": "Hello"}]')
    with Ledger(f"sqlite:///{folder}/other.db") as other:
        other.create("s")  # So that a copy has a problem to report.
    with Ledger(f"sqlite:///{folder}/log.db") as ledger:
        session = ledger.create("s")
        session.append(Message.user("Refund order 17"))
        ContextGuard(1000).call(session, _model, format="anthropic", model="m", max_tokens=10)
        call = Message.assistant(tool_calls=[ToolCall("c1", "refund")])
        ledger.create("held").append(Message.user("Again"), call)
        work = ledger.work("w")
        work.draft("scope", "Order 17")
        work.plan("Refund", tasks={"T1": "Pay"}, reviewers=["F1"])
        work.delegate("T1", agent="payer")
        work.start("T1")
        work.complete("T1", evidence="Paid")
        work.note("learnings", "Banks are slow.")
        work.review("F1", approved=True)


def _model(**request):
    tokens = ("input", "output", "cache_read_input", "cache_creation_input")
    return {
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "text", "text": "Done."}],
        "stop_reason": "end_turn",
        "usage": {f"{kind}_tokens": 1 for kind in tokens},
    }
