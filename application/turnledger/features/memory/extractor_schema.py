"""Validates what an extractor returns. pydantic is slow to import, so this loads only on use."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.values import clean_json

_Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4000)]


class Item(BaseModel):
    kind: Literal["decision", "fact", "lesson", "artifact", "feedback", "completed", "in_progress"]
    text: _Words
    version: int
    area: str | None = None
    why: str | None = None
    path: str | None = None


def valid_items(answer: object) -> tuple[list[Item], int]:
    """The items that are well formed, and how many were given."""
    if isinstance(answer, str):
        answer = _first_json(answer)
    if isinstance(answer, Mapping):
        answer = answer.get("items")
    if not isinstance(answer, Iterable) or isinstance(answer, str | bytes | Mapping):
        raise InvalidArgument(
            f"An extractor returns a list of items, or JSON that holds one, and this gave "
            f"{type(answer).__name__}."
        )
    given, items = list(answer), []
    for item in given:
        try:
            plain = clean_json(item) if isinstance(item, Mapping) else item
            items.append(Item.model_validate(plain, from_attributes=True))
        except (ValidationError, InvalidArgument):
            continue
    return items, len(given)


def _first_json(text: str) -> object:
    """Models wrap JSON in prose or a code fence."""
    start = min((at for mark in "[{" if (at := text.find(mark)) >= 0), default=0)
    try:
        return json.JSONDecoder().raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        raise InvalidArgument("The extractor's reply holds no JSON list of items.") from None
