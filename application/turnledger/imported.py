"""What an import reports."""

import msgspec


class Imported(msgspec.Struct, frozen=True):
    """One conversation of a file. `new` is false if an earlier import had already stored it all."""

    id: str
    format: str
    messages: int
    warnings: list[str]
    new: bool
