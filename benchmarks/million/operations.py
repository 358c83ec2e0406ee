"""What is measured. Each leaves the log as it was, and fails unless it did the whole job."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from turnledger import Ledger


class Job(NamedTuple):
    """`spare` is the URL of an empty store of the source's kind, and `scratch` an empty folder."""

    source: str
    spare: str
    scratch: Path

    def open(self) -> Ledger:
        return Ledger(self.source, views=f"sqlite:///{self.scratch}/views.db", create=False)


def verify(job: Job) -> int:
    with job.open() as ledger:
        report = ledger.verify()
    assert report.ok, report.problems
    return report.events


def rebuild(job: Job, view: str | None = None) -> int:
    with job.open() as ledger:
        views = ledger.rebuild(view)
    assert not any(each.lag or each.error for each in views), views
    return views[0].position


def copy(job: Job) -> int:
    with job.open() as ledger, Ledger(job.spare) as destination:
        copied = ledger.copy_to(destination)
    assert copied.ok, copied
    return copied.events


OPERATIONS: dict[str, Callable[[Job], int]] = {
    "verify": verify,
    "rebuild": rebuild,
    "copy": copy,
    "rebuild-catalog": partial(rebuild, view="catalog"),
    "rebuild-transcript": partial(rebuild, view="transcript"),
    "rebuild-memory": partial(rebuild, view="memory"),
}
