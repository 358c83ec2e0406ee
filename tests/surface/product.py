"""The whole surface of the product as it is now."""

from functools import cache

from turnledger import Ledger
from turnledger.cli.app import app
from turnledger.mcp_server.server import build_server
from turnledger.web.app import PAGES

from . import library, outputs, programs


@cache
def surface():
    with Ledger("memory://") as ledger:
        tools = programs.mcp_tools(build_server(ledger, project=".", read_only=False))
    command_line = programs.command_line(app) | outputs.json_keys()
    return library.describe() | command_line | programs.viewer(PAGES) | tools
