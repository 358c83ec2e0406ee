"""A session as one page, which needs no server, runs no script and asks for nothing."""

from turnledger import Ledger
from turnledger.web import rows
from turnledger.web.links import Anchors
from turnledger.web.rendering import render
from turnledger.web.subject import Subject


def page(ledger: Ledger, id: str) -> str:
    subject = Subject(ledger, id, verify=True)
    # A file may be read far from its store, so a damaged session raises and is not cut short.
    entries = ledger.transcript(id, version=None if subject.problem else subject.last)
    chart = subject.chart(whole=True)
    return render(
        "standalone.html",
        links=Anchors(),
        tenant=ledger.tenant,
        subject=subject,
        chart=chart,
        rows=rows.of_entries(entries, chart.calls if chart else ()),
        by_version={entry.version: entry for entry in entries},
        entries=subject.knowledge,
        head=ledger.event(id, subject.last),
    )
