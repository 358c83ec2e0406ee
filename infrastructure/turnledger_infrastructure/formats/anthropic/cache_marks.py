"""Anthropic takes four `cache_control` marks, and a stored history gathers one for each request."""

from collections.abc import Iterator

from turnledger_infrastructure.formats.spelling import Json

_MOST = 4


def keep_last_cache_marks(system: list[Json], messages: list[Json]) -> None:
    for block in [*_marked(system), *_marked(messages)][:-_MOST]:
        del block["cache_control"]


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
