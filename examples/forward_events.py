"""Forwards what each model call cost to a billing system, with the eventsourcing library."""

import sqlite3
from contextlib import closing

from eventsourcing.application import ProcessingEvent
from eventsourcing.system import Follower

from turnledger import Ledger, Message, Recorded, Usage
from turnledger.extend import charge_of
from turnledger.integrations.eventsourcing import follow_ledger


class Billing:
    """Stands for another system. Like a real one, it ignores a key that it has already had."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.execute("CREATE TABLE IF NOT EXISTS meter (key PRIMARY KEY, customer, tokens)")

    def report(self, key: str, customer: str, tokens: int) -> None:
        with self.database:
            row = key, customer, tokens
            self.database.execute("INSERT OR IGNORE INTO meter VALUES (?, ?, ?)", row)

    def totals(self) -> dict[str, int]:
        return dict(self.database.execute("SELECT customer, sum(tokens) FROM meter GROUP BY 1"))


class Forwarder(Follower[str]):
    """It keeps its place in the SQLite file at `path`."""

    def __init__(self, ledger: Ledger, billing: Billing, path: str) -> None:
        super().__init__({"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": path})
        self.billing = billing
        follow_ledger(self, ledger, "ledger", all_tenants=True)

    def policy(self, event: Recorded, processing: ProcessingEvent[str]) -> None:
        # A kill between the report and the tracking repeats this event, and so repeats its key.
        if (charge := charge_of(event)) and charge.usage.total:
            self.billing.report(event.hash.hex(), event.tenant, charge.usage.total)


if __name__ == "__main__":
    with Ledger("memory://") as ledger, closing(sqlite3.connect(":memory:")) as database:
        forwarder = Forwarder(ledger, Billing(database), ":memory:")
        for tenant in ("acme", "acme", "globex"):
            reply = Message.assistant("Hi!", usage=Usage(input_tokens=10, output_tokens=2))
            ledger.for_tenant(tenant).create().append(Message.user("Hello"), reply)
            forwarder.pull_and_process("ledger")  # A service calls this in a loop.
        print(forwarder.billing.totals())
        forwarder.close()
