"""OpenAI's Responses API."""

from turnledger_infrastructure.formats.openai_responses.reader import read
from turnledger_infrastructure.formats.openai_responses.writer import write

__all__ = ["read", "write"]
