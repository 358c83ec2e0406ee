"""The MCP server. It uses the public API and holds no rules."""

from turnledger import MissingExtra

try:
    from mcp.server import MCPServer  # noqa: F401
except ImportError:
    raise MissingExtra("The MCP server needs version 2 of the mcp package", extra="mcp") from None
