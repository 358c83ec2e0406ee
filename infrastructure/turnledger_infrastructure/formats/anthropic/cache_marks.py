"""Anthropic takes four `cache_control` marks, and a stored history gathers one for each request."""

from collections.abc import Iterator

from turnledger_infrastructure.formats.spelling import Json

_MOST = 4


def keep_last_cache_marks(system: list[Json], messages: list[Json], *, taken: int = 0) -> None:
    """`taken` is how many marks the rest of the request has."""
    marked = [*_marked(system), *_marked(messages)]
    for block in marked[: max(len(marked) + taken - _MOST, 0)]:
        del block["cache_control"]


def count_cache_marks(blocks: object) -> int:
    return len(list(_marked(blocks))) if isinstance(blocks, list) else 0


def _marked(blocks: list[Json]) -> Iterator[Json]:
    for block in blocks:
        if not isinstance(block, dict):
            continue
        source = block.get("source")
        inner = (source if isinstance(source, dict) else block).get("content")
        if isinstance(inner, list):
            yield from _marked(inner)
        if block.get("cache_control"):
            yield block
