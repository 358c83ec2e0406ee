"""A team's own feature: the model knows what a customer was refunded, however long the session."""

from turnledger import Ledger, Message
from turnledger.extend import Aggregate, Event, Feature, FeatureSession, Recorded


class Refunded(Event, frozen=True):
    event_type = "acme.refunded"

    cents: int


class Account(Aggregate):
    kind = "acme.account"
    events = (Refunded,)

    def __init__(self) -> None:
        self.refunds: list[int] = []

    def apply(self, event: Recorded) -> None:
        if isinstance(event.data, Refunded):
            self.refunds.append(event.data.cents)


class Refunds(Feature):
    events = (Refunded,)
    kept_labels = ("account",)
    heading = "Refunds so far"

    def carry(self, session: FeatureSession, budget: int) -> str | None:
        if "account" not in session.labels:
            return None
        refunds = session.aggregate(Account, session.labels["account"]).refunds
        return f"{sum(refunds)} cents, in {len(refunds)} refunds."

    def caption(self, event: Recorded) -> str | None:
        return f"{event.data.cents} cents" if isinstance(event.data, Refunded) else None


if __name__ == "__main__":
    with Ledger("memory://", features=[Refunds()]) as ledger:
        session = ledger.create(labels={"account": "a-17"})
        for order in range(3):
            session.append(Message.user(f"Refund order {order}."), Message.assistant("Done."))
            ledger.aggregate(Account, "a-17").execute(lambda _: [Refunded(10)])
        session.compact(keep_turns=1)
        print(session.context()[0].text.rpartition("\n\n")[2])
