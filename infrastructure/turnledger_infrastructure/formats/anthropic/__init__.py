"""Anthropic's Messages API."""

from turnledger_infrastructure.formats.anthropic.reader import read
from turnledger_infrastructure.formats.anthropic.thinking import without_stale_thinking
from turnledger_infrastructure.formats.anthropic.writer import write

__all__ = ["read", "without_stale_thinking", "write"]
