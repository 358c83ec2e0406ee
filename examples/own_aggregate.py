"""A team's own aggregate: a budget that racing agents cannot overspend."""

from turnledger import Ledger, LedgerError
from turnledger.extend import Aggregate, Event, Recorded


class Granted(Event, frozen=True):
    event_type = "acme.granted"

    cents: int


class Spent(Event, frozen=True):
    event_type = "acme.spent"

    cents: int


class OverBudget(LedgerError):
    code = "acme_over_budget"


class Budget(Aggregate):
    kind = "acme.budget"
    events = (Granted, Spent)

    def __init__(self) -> None:
        self.left = 0

    def apply(self, event: Recorded) -> None:
        match event.data:
            case Granted(cents=cents):
                self.left += cents
            case Spent(cents=cents):
                self.left -= cents

    def grant(self, cents: int) -> list[Event]:
        return [Granted(cents)]

    def spend(self, cents: int) -> list[Event]:
        if cents > self.left:
            raise OverBudget(f"Only {self.left} cents are left.")
        return [Spent(cents)]


if __name__ == "__main__":
    with Ledger("memory://") as ledger:
        ledger.aggregate(Budget, "support").execute(lambda budget: budget.grant(100))
        first, second = ledger.aggregate(Budget, "support"), ledger.aggregate(Budget, "support")
        first.execute(lambda budget: budget.spend(70))
        try:
            second.execute(lambda budget: budget.spend(70))
        except OverBudget as refusal:
            print(refusal)
