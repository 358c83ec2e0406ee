"""Token counts as both OpenAI formats report them."""

from turnledger_domain.messages import Usage
from turnledger_infrastructure.formats.fields import Fields


def read_usage(reply: Fields, input_key: str, output_key: str) -> Usage | None:
    """OpenAI counts cached tokens as part of the input, and `Usage` keeps them apart."""
    usage = reply.optional_child("usage")
    if usage is None:
        return None
    details = usage.optional_child(f"{input_key}_details")
    read = details.count("cached_tokens") if details else 0
    written = details.count("cache_write_tokens") if details else 0
    uncached = max(usage.count(input_key) - read - written, 0)
    return Usage(uncached, usage.count(output_key), read, written)
