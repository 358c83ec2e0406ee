"""The check itself: small products, each changed in one way."""

import linecache
import sys
from enum import StrEnum
from types import ModuleType
from typing import Annotated, Literal

import pytest
import typer
from mcp.server import MCPServer

from surface import library, outputs, programs, record

LIBRARY = """
from abc import ABC, abstractmethod
from typing import Literal
import msgspec

__all__ = ["Hit", "Shop", "Failed", "Missing", "Store", "LABEL"]
LABEL = "shop"

class Hit(msgspec.Struct):
    text: str
    score: float = 0

class Failed(Exception):
    code = "failed"
    retryable = False

class Missing(Failed, LookupError):
    def __init__(self, text):
        self.id = text

class Store(ABC):
    @abstractmethod
    def head(self, stream): ...

class Shop:
    def __init__(self, url): ...
    def __enter__(self): ...
    def find(self, query, page=1, *, user=None, kind: Literal["a", "b"] = "a") -> list[Hit]: ...
    def call(self, send, /, **params): ...
    def append(self, *messages): ...
    async def close(self): ...
    @classmethod
    def open(cls): ...
    @property
    def version(self) -> int: ...
"""

BREAKS = {
    "a name removed": ('"Hit", ', "", "Hit is gone"),
    "a constant changed": ('= "shop"', '= "store"', "LABEL: was"),
    "a method removed": ("def append", "def _append", "append is gone"),
    "a property removed": ("def version", "def _version", "version is gone"),
    "a property made a method": ("    @property\n", "", "version: was"),
    "a context manager no more": ("__enter__", "_enter", "__enter__ is gone"),
    "async made plain": ("async def", "def", "close: was"),
    "a class method bound": ("    @classmethod\n", "", "open: was"),
    "another result": ("-> list[Hit]", "-> list[Hit] | None", "find: was"),
    "a parameter removed": ("user=None, ", "", "user can no longer"),
    "a parameter renamed": ("query", "words", "query can no longer"),
    "a parameter made positional-only": ("query, ", "query, /, ", "query can no longer"),
    "a parameter made keyword-only": ("page=1, *", "*, page=1", "page has lost"),
    "a parameter moved": ("page=1", "size=1, page=1", "page has lost"),
    "a positional-only one removed": ("self, send, /", "self, /", "send has lost"),
    "a parameter made required": ("user=None", "user", "user no longer defaults"),
    "a default changed": ("page=1", "page=0", "page no longer defaults"),
    "a required parameter added": ("self, url", "self, url, *, key", "key is new and required"),
    "a choice removed": (', "b"', "", "(kind='b') is gone"),
    "*arguments removed": ("self, *messages", "self", "any number"),
    "**options removed": (", **params", "", "any number"),
    "an option taken from **options": ("**params", "*, x=1, **params", "x takes"),
    "an argument taken from *arguments": ("*messages", "x=1, *messages", "x takes"),
    "a field removed": ("    score: float = 0\n", "", "Hit.score is gone"),
    "a field of another type": ("text: str", "text: bytes", "Hit.text: was"),
    "a required field added": ("text: str", "text: str\n    id: str", "Hit(): "),
    "an attribute removed": ("self.id", "self._id", "Missing.id is gone"),
    "our base removed": ("(Failed, ", "(", "Missing is Failed is gone"),
    "a built-in base removed": (", LookupError", "", "Missing is LookupError is gone"),
    "a code changed": ('"failed"', '"broken"', "Failed.code: was"),
    "retryable changed": ("= False", "= True", "Failed.retryable: was"),
    "an abstract method added": (
        "(ABC):",
        "(ABC):\n    @abstractmethod\n    def tail(self): ...",
        "tail is new and abstract",
    ),
    "an option for implementers": ("self, stream", "self, stream, *, x=1", "head: was"),
}
GROWTH = {
    "a name": ('"LABEL"]', '"LABEL", "new"]\ndef new(needed): ...'),
    "a method": ("class Shop:", "class Shop:\n    def new(self, needed): ..."),
    "an option": ("user=None", "since=None, user=None"),
    "a default": ("self, url", "self, url=None"),
    "a choice": ('"b"', '"b", "c"'),
    "a field": ("float = 0", "float = 0\n    id: str = ''"),
    "a base": ("LookupError", "KeyError"),
    "a new name for a positional-only parameter": ("self, send, /", "self, sender, /"),
    "a default implementation": ("    @abstractmethod\n", ""),
}


@pytest.fixture
def described(monkeypatch):
    def describe(source):
        module = ModuleType("turnledger_sample")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(linecache.cache, "sample.py", (0, None, source.splitlines(True), ""))
        exec(compile(source, "sample.py", "exec"), vars(module))
        return library.describe([module])

    return describe


@pytest.mark.parametrize(("old", "new", "report"), BREAKS.values(), ids=BREAKS)
def test_a_break_in_the_api_is_named(described, old, new, report):
    found = record.breaks(described(LIBRARY), described(LIBRARY.replace(old, new)))
    assert report in "\n".join(found)


@pytest.mark.parametrize(("old", "new"), GROWTH.values(), ids=GROWTH)
def test_growth_breaks_nothing_but_has_to_be_recorded(described, old, new):
    before, after = described(LIBRARY), described(LIBRARY.replace(old, new))
    assert record.breaks(before, after) == [] and record.unrecorded(before, after)


class Both(StrEnum):
    a = "a"
    b = "b"


class One(StrEnum):
    a = "a"


def program(command):
    app = typer.Typer(add_completion=False)
    app.callback()(lambda: None)
    app.command(command.__name__)(command)
    return programs.command_line(app)


def taking(name="run", **parameters):
    """A function with these keyword parameters, each a type or a type and a default."""
    pairs = {n: p if isinstance(p, tuple) else (p,) for n, p in parameters.items()}
    listed = [f"{n}: p[{n!r}][0]" + (f" = p[{n!r}][1]" if p[1:] else "") for n, p in pairs.items()]
    exec(f"def {name}(*, {', '.join(listed)}) -> str: ...", names := {"p": pairs})
    return names[name]


def option(kind, *names, **settings):
    return Annotated[kind, typer.Option(*names, **settings)]


@pytest.mark.parametrize(
    ("before", "after", "report"),
    [
        ({"id": str}, {"name": "walk", "id": str}, "cli run is gone"),
        ({"id": str, "to": str}, {"id": str}, "<2> is gone"),
        ({"id": str}, {"id": str, "to": str}, "<2> is new and required"),
        ({"id": list[str]}, {"id": str}, "<1>: was"),
        ({"a": (int, 1)}, {"b": (int, 1)}, "--a is gone"),
        ({"a": (int, 1)}, {"a": (int, 2)}, "--a: was"),
        ({"a": (int, 1)}, {"a": option(int)}, "--a: was"),
        ({"a": (int, 1)}, {"a": (int, 1), "b": option(int)}, "--b is new and required"),
        ({"a": (bool, False)}, {"a": (str | None, None)}, "--a: was"),
        ({"a": (bool, True)}, {"a": (option(bool, "--a"), True)}, "--no-a is gone"),
        ({"a": option(int, "--a", "-a")}, {"a": option(int)}, " -a is gone"),
        ({"a": option(int, envvar="A")}, {"a": option(int)}, "from A is gone"),
        ({"a": option(Both)}, {"a": option(One)}, "--a b is gone"),
    ],
)
def test_a_break_in_the_command_line_is_named(before, after, report):
    found = record.breaks(program(taking(**before)), program(taking(**after)))
    assert report in "\n".join(found)


def test_a_command_may_gain_options_and_ask_for_less():
    before, after = taking(a=option(int)), taking(a=(int, 1), b=(bool, False))
    assert record.breaks(program(before), program(after)) == []


@pytest.mark.parametrize(
    ("before", "after", "report"),
    [
        ({"a": str}, {"name": "walk", "a": str}, "mcp run is gone"),
        ({"a": str}, {"b": (str, "")}, "mcp run a is gone"),
        ({"a": (str, "")}, {"a": str}, "mcp run a: was"),
        ({"a": str}, {"a": str, "b": str}, "b is new and required"),
        ({"a": str}, {"a": int}, "takes string is gone"),
        ({"a": Literal["x", "y", "z"]}, {"a": Literal["x", "y"]}, "takes z is gone"),
    ],
)
def test_a_break_in_an_mcp_tool_is_named(before, after, report):
    def served(parameters):
        server = MCPServer("sample", log_level=None)
        server.add_tool(taking(**parameters))
        return programs.mcp_tools(server)

    assert report in "\n".join(record.breaks(served(before), served(after)))


def test_a_lost_route_or_json_key_is_named():
    routes = programs.viewer(["/", "/works"]), programs.viewer(["/"])
    assert record.breaks(*routes) == ["viewer GET /works is gone"]
    before, after = (
        dict.fromkeys(outputs.keys([{"parts": [part]}]), "") for part in ({"id": 1}, {"name": 1})
    )
    assert record.breaks(before, after) == ["parts.id is gone"]


def test_recording_takes_additions_and_refuses_breaks(described, tmp_path):
    file, surface = tmp_path / "surface.txt", described(LIBRARY)
    file.write_text("")
    assert record.update(surface, file) == [] and record.read(file) == surface
    assert record.update({"cli new": "command"}, file) and record.read(file) == surface
