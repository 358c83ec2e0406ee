"""Finds the words in a provider's own block, for readers and for the other providers."""

from turnledger_infrastructure.formats.spelling import Json

_HOLDS_WORDS = ("title", "url", "text", "source", "content", "output", "stdout", "stderr")


def readable_text(block: Json) -> str:
    """Titles, addresses and output. Calls, ids and encrypted or encoded data have none."""
    return "\n".join(_words(block))


def _words(value: object) -> list[str]:
    if isinstance(value, str):
        return [value] if value and not value.startswith("data:") else []
    if isinstance(value, list):
        return [words for item in value for words in _words(item)]
    if not isinstance(value, dict):
        return []
    keys = (*_HOLDS_WORDS, "data") if value.get("type") == "text" else _HOLDS_WORDS
    return [words for key in keys if key in value for words in _words(value[key])]
