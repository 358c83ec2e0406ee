"""OpenAI's Chat Completions API, which most other servers copy."""

from turnledger_infrastructure.formats.openai_chat.reader import read
from turnledger_infrastructure.formats.openai_chat.writer import write

__all__ = ["read", "write"]
