"""Importing, as the core meets it."""

from turnledger.core.features import Feature
from turnledger_domain.events import Recorded
from turnledger_domain.importer.events import FileRead


class Importing(Feature):
    events = (FileRead,)

    def caption(self, event: Recorded) -> str | None:
        read = event.data
        assert isinstance(read, FileRead)
        return f"{read.format}, {len(read.stored)} new parts"
