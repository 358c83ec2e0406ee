"""The whole surface of the product as it is now."""

import re
from functools import cache

from turnledger import Ledger
from turnledger.cli.app import app
from turnledger.mcp_server.server import build_server
from turnledger.web.app import PAGES

from . import library, outputs, programs

# Only the viewer's own pages load or link to these, so they are free to change.
_PAGE_PARTS = re.compile(r"/(viewer\.css|viewer\.js|hold|integrity|replaced/\{version})$")


@cache
def surface():
    with Ledger("memory://") as ledger:
        tools = programs.mcp_tools(build_server(ledger, project=".", read_only=False))
    pages = [path for path in PAGES if not _PAGE_PARTS.search(path)]
    command_line = programs.command_line(app) | outputs.json_keys()
    return library.describe() | command_line | programs.viewer(pages) | tools
