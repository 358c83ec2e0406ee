"""The half of a hybrid search that needs a model, and so may fail or fall behind."""

import re
from collections.abc import Iterable

from turnledger.scope import Scope
from turnledger_domain.errors import LedgerError, ProjectionFailed
from turnledger_infrastructure.logs import log
from turnledger_projections.search.query import Pointer, SearchQuery

_WORD = re.compile(r"(\w+)(?:['\u2019]s\b)?")


def by_meaning(
    scope: Scope, query: SearchQuery, by_words: Iterable[Pointer], catch_up: bool
) -> dict[Pointer, float]:
    index, runner = scope.parts.vectors, scope.parts.runner
    if index is None or not query.text.strip():
        return {}
    try:
        # Finishing a first build could take hours, which the caller asked not to wait for.
        if not catch_up and not runner.is_built(index):
            return {}
        vector = index.embed(_without_speakers(query.text, by_words))
        return runner.query(index, lambda db: index.search(db, query, vector), catch_up=catch_up)
    except Exception as error:  # A team's embedder may raise anything.
        cause = error.__cause__ if isinstance(error, ProjectionFailed) else None
        log.warning(
            "embedding_failed",
            view=index.name,
            detail=f"Searching by words alone. {_said(cause or error)}",
        )
        return {}


def _without_speakers(text: str, candidates: Iterable[Pointer]) -> str:
    """A name draws a model to those who greet that person, and away from the topic."""
    names = {name for pointer in candidates for name in pointer.speaker.split()}
    rest = _WORD.sub(lambda word: "" if word[1].casefold() in names else word[0], text)
    return rest if _WORD.search(rest) else text


def _said(error: BaseException) -> str:
    """Another library's message may quote the text that it was given."""
    ours = isinstance(error, LedgerError)
    return str(error) if ours else f"The embedder raised {type(error).__name__}."
