"""Importing, as the core meets it."""

from collections.abc import Mapping

from turnledger.core.features import Feature
from turnledger.text.escape import counted
from turnledger_domain.captions import Caption, Link, listed
from turnledger_domain.events import Recorded
from turnledger_domain.importer.events import FileRead
from turnledger_domain.streams import SESSION


class Importing(Feature):
    events = (FileRead,)

    def part_of(self, labels: Mapping[str, str]) -> tuple[str, str] | None:
        """A host may have a label `parent` of its own, which means something else."""
        is_sub_agent = "parent" in labels and "imported_from" in labels
        return (SESSION, labels["parent"]) if is_sub_agent else None

    def caption(self, event: Recorded) -> str | None:
        read = event.data
        assert isinstance(read, FileRead)
        children = listed(Link(id, id) for id in read.children)
        said = f"imported {counted(len(read.stored), 'new part')} of a {read.format} file"
        return listed([said, children and Caption("sub-agents: ", children), *read.warnings], "; ")
