"""A team's own projection: tokens per tenant."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import BigInteger, Column, Connection

from turnledger import Ledger, Message, Usage
from turnledger.extend import AnyText, Projection, Recorded, charge_of


class TokensPerTenant(Projection):
    name = "tokens"
    version = 1

    def __init__(self) -> None:
        self.totals = self.table(
            "totals", Column("tenant", AnyText, primary_key=True), Column("tokens", BigInteger)
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        spent = Counter[str]()
        for event in events:
            if charge := charge_of(event):
                spent[event.tenant] += charge.usage.total
        for tenant, tokens in spent.items():
            add = self.totals.update().values(tokens=self.totals.c.tokens + tokens)
            if not connection.execute(add.filter_by(tenant=tenant)).rowcount:
                connection.execute(self.totals.insert(), {"tenant": tenant, "tokens": tokens})

    def read(self, connection: Connection) -> dict[str, int]:
        return {row.tenant: row.tokens for row in connection.execute(self.totals.select())}


if __name__ == "__main__":
    tokens = TokensPerTenant()
    with Ledger("memory://", projections=[tokens]) as ledger:
        for tenant in ("acme", "acme", "globex"):
            reply = Message.assistant("Hi!", usage=Usage(input_tokens=10, output_tokens=2))
            ledger.for_tenant(tenant).create().append(Message.user("Hello"), reply)
        print(ledger.query(tokens, tokens.read))
