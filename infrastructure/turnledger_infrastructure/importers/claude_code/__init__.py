"""Claude Code sessions: a tree of lines, in which one path is the live conversation."""

from turnledger_infrastructure.importers.claude_code.reader import (
    likely_id,
    read,
    recognises,
    subagent_files,
)

__all__ = ["likely_id", "read", "recognises", "subagent_files"]
