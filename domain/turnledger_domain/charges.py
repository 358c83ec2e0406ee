"""What an event adds to the bill. It is kept in the event's header, and so outlives erasure."""

from typing import Literal, TypeAlias

import msgspec

Purpose: TypeAlias = Literal["reply", "summary", "extraction", "import"]


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tokens as the provider reported them. `input_tokens` leaves out both cache counts."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total(self) -> int:
        return sum(msgspec.structs.astuple(self))


class Charge(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one event adds to the model calls made and the tokens paid for.

    A recorded `attempt` is one of `calls` when it begins, so it counts even if its process dies.
    Its `usage` comes with its end, which also names the `model` that answered.
    """

    purpose: Purpose = "reply"
    model: str | None = None
    calls: int = 0
    usage: Usage = Usage()
    attempt: int | None = None


Verdict: TypeAlias = Charge | Literal["paid", "copy"]
"""A reply is `paid` if its attempt has the charge, and a `copy` if it was recorded before."""
