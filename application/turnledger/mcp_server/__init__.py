"""The MCP server. It uses the public API and holds no rules."""

from turnledger import Unsupported

try:
    from mcp.server import MCPServer  # noqa: F401
except ImportError:
    raise Unsupported(
        "The MCP server needs version 2 of the mcp package. "
        "Install it:  pip install 'turnledger[mcp]'"
    ) from None
