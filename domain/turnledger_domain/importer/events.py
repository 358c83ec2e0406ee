"""The event that ends each commit of an import."""

from turnledger_domain.events import Event


class FileRead(Event, frozen=True):
    """`stored` has the version that each line went into, by the line's key.

    It is permanent, so that a line whose message has been erased is not taken for a new one. The
    import's last commit is `finished`, and has what is needed to answer for the same file again:
    its `digest`, the other sessions in it, and the report. `instructions` are the agent's own.
    """

    event_type = "turnledger.file_read"
    permanent = ("format", "stored", "finished")
    _imports = True

    format: str
    stored: dict[str, int] = {}
    finished: bool = False
    digest: str | None = None
    records: int = 0
    children: tuple[str, ...] = ()
    messages: int = 0
    warnings: tuple[str, ...] = ()
    instructions: str | None = None
