"""Writes what users can depend on to surface.txt, or to the file that is named.

It finds everything as a user would, so moving a private module changes nothing here.
"""

import asyncio
import inspect
import io
import json
import os
import pkgutil
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from unittest.mock import patch

import typer.main
from mcp import Client, StdioServerParameters

from turnledger import ContextGuard, Ledger, Message, ToolCall, integrations

ADAPTERS = [
    f".integrations.{m.name}" for m in pkgutil.iter_modules(integrations.__path__) if m.ispkg
]
# What each command with --json needs in order to run on the store that `fill` makes.
RUNS = {"search": "refund", "status": "held", "recover": "held", "work show": "w", "notes": "notes"}
RUNS |= {"show": "s", "export": "s", "calls": "s", "diff": "s held", "erase": "s --dry-run"}
RUNS |= {"remember": "s Slow", "import": "chat.json no.json", "copy": "sqlite:///a sqlite:///b"}
RUNS |= {"preserve": "held --reason Case"}
VARIANTS = {"show": ["--all"], "migrate": ["--check"]}
# The keys within these are a user's data, or the stored format's.
DATA = ("labels", "data", "changed", "content", "verdicts", "dependencies", "acceptance", "extra")
DATA += ("request", "shape", "plan.tasks", "plans.tasks", "preservations")
(SCRIPT,) = metadata.entry_points(group="console_scripts", name="turnledger")


def library():
    modules = [
        import_module(f"turnledger{name}") for name in ("", ".extend", ".testing", *ADAPTERS)
    ]
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for name, thing in public.items():
        if not inspect.isclass(thing) or not thing.__module__.startswith("turnledger"):
            yield name + (parameters(thing) if inspect.isfunction(thing) else "")
            continue
        ours = [base for base in thing.__mro__ if base.__module__.startswith("turnledger")]
        parents = [base for base in ours[1:] if base in public.values()]
        yield from (f"{name} is {parent.__name__}" for parent in parents)
        is_made = hasattr(thing, "__struct_fields__") or any("__init__" in vars(b) for b in ours)
        is_handed_out = name.endswith(("Handle", "Replay", "Batch", "Scenario", "Outcome"))
        yield name + (parameters(thing) if is_made and not is_handed_out else "")
        for base in (b for b in ours if not any(issubclass(parent, b) for parent in parents)):
            for member in {*vars(base), *inspect.get_annotations(base)}:
                value = getattr(thing, member, None)
                if member in ("code", "retryable") and isinstance(value, str | bool):
                    yield f"{name}.{member} = {value!r}"
                elif not member.startswith(("_", "test_")):
                    is_method = inspect.isfunction(value) or inspect.ismethod(value)
                    yield f"{name}.{member}{parameters(value) if is_method else ''}"


def parameters(function):
    """Annotations, and defaults that are objects, print differently from one Python to the next."""
    bare = []
    for p in inspect.signature(function).parameters.values():
        is_plain = p.default is p.empty or type(p.default) in (str, int, float, bool, tuple)
        default = p.default if is_plain or p.default is None else ...
        bare += [] if p.name == "self" else [p.replace(annotation=p.empty, default=default)]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def run(*words):
    printed = io.TextIOWrapper(io.BytesIO(), write_through=True)
    sys.argv = ["turnledger", "--store", "sqlite:///a", *words]
    with redirect_stdout(printed), redirect_stderr(io.StringIO()) as said, suppress(SystemExit):
        SCRIPT.load()()
    return printed.buffer.getvalue(), said.getvalue()


def commands(command, *path):
    name = " ".join(("cli", *path))
    yield name
    for p in command.params:
        flags = "/".join([*p.opts, *p.secondary_opts])
        yield f"{name} {flags}{' (required)' * p.required}{f' ${p.envvar}' * bool(p.envvar)}"
        for variant in ["", *VARIANTS.get(" ".join(path), ())] if flags == "--json" else ():
            out, err = run(*path, *f"{variant} {RUNS.get(' '.join(path), '')} --json".split())
            assert out, f"`{name} --json` printed nothing. Give it arguments in RUNS.\n{err}"
            yield from (f"{name} {variant} --json gives {key}" for key in keys(json.loads(out)))
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, *path, word)


def keys(value, prefix=""):
    for item in value if isinstance(value, list) else ():
        yield from keys(item, prefix or "[].")
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from () if {key, prefix + key} & {*DATA} else keys(inner, f"{prefix}{key}.")


def fields(schema, root, prefix=""):
    schema = root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for name, field in schema.get("properties", {}).items():
        yield f"{prefix}{name}{' (required)' * (name in schema.get('required', ()))}"
        yield from fields(field, root, f"{prefix}{name}.")
    for inner in filter(None, [*schema.get("anyOf", ()), schema.get("items")]):
        yield from fields(inner, root, prefix)


async def tools():
    words = ["-m", "turnledger", "--store", "sqlite:///a", "mcp"]
    async with Client(StdioServerParameters(command=sys.executable, args=words)) as client:
        return [
            f"mcp {tool.name} {verb} {field}"
            for tool in (await client.list_tools()).tools
            for verb, schema in (("takes", tool.input_schema), ("gives", tool.output_schema or {}))
            for field in fields(schema, schema)
        ]


def provider(reply):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n")
            self.wfile.write(json.dumps(reply).encode())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def fill():
    Path("chat.json").write_text('[{"role": "user", "content": "Hello"}]')
    usage = {
        f"{n}_tokens": 1 for n in ("input", "output", "cache_read_input", "cache_creation_input")
    }
    reply = {"model": "m", "content": [{"type": "text", "text": "Done."}], "usage": usage}
    RUNS["rerun"] = f"s --call 1 --model m --base-url {provider(reply)}"
    with Ledger("sqlite:///a") as ledger, Ledger("sqlite:///b") as other:
        other.create("s")  # So that a copy has a problem to report.
        session, work = ledger.create("s"), ledger.work("w")
        session.append(Message.user("Refund order 17"))
        ContextGuard(1000).call(session, lambda **_: reply, format="anthropic", max_tokens=10)
        call = Message.assistant(tool_calls=[ToolCall("c1", "refund")])
        ledger.create("held").append(Message.user("Again"), call)
        work.draft("scope", "Order 17"), work.note("learnings", "Banks are slow.")
        work.plan("Refund", tasks={"T1": "Pay"}, reviewers=["F1"])
        work.delegate("T1", agent="payer"), work.start("T1"), work.complete("T1", evidence="Paid")
        work.review("F1", approved=True)
        RUNS["release"] = f"{ledger.preserve(work='w', reason='Case').id} --reason Closed"


target = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("surface.txt")).resolve()
with TemporaryDirectory() as folder, chdir(folder):
    # A developer's own settings would send the commands to their own views.
    os.environ.clear(), os.environ.update(HOME=folder)
    fill()
    with patch.object(typer.Typer, "__call__", autospec=True) as started:
        run()
    cli = commands(typer.main.get_command(started.call_args.args[0]))
    lines = {" ".join(line.split()) for line in (*library(), *cli, *asyncio.run(tools()))}
target.write_text("\n".join(sorted(lines)) + "\n", "utf-8")
