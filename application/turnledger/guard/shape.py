"""Finds the shape of request that a strict server takes, and remembers it for the model."""

from collections.abc import Iterable

from turnledger.features.model_calls import requests
from turnledger.guard.budget import Budget
from turnledger.guard.precedent import precedent_of
from turnledger_infrastructure.llm.strictness import Remedy


class Shape:
    """`known` is the guard's memory, by format and model. The log is that of other processes."""

    def __init__(self, budget: Budget, known: dict[tuple[str, str], frozenset[str]]) -> None:
        model = budget.params.recorded.get("model")
        self._budget, self._known, self._key = budget, known, (budget.format, str(model))
        self.rules = known.get(self._key, frozenset())
        last = budget.last_call
        failure = last.ending.failure if last.ending else None
        was_refused = failure is not None and failure.kind == "shape"
        if (last.attempt.format, last.attempt.params.get("model")) == (budget.format, model):
            self.rules |= frozenset(() if was_refused else last.attempt.strict)
        self.follow_the_record()

    def follow_the_record(self) -> None:
        if recorded := self._budget.recorded:
            self.rules = frozenset(recorded.strict)

    def tighten(self, remedies: Iterable[Remedy]) -> bool:
        """Take the first remedy that changes the request. False if none does."""
        for remedy in remedies:
            if self._digest(rules := self.rules.union(remedy)) != self._digest(self.rules):
                self.rules = rules
                return True
        return False

    def remember(self) -> None:
        """Only rules that a server accepted are kept, so a wrong guess does not last."""
        if self.rules and not precedent_of(self._budget.session):
            self._known[self._key] = self.rules | self._known.get(self._key, frozenset())

    def _digest(self, rules: frozenset[str]) -> str:
        budget = self._budget
        given = budget.state, budget.format, budget.params.recorded, budget.reasoning_from
        return requests.build(*given, strict=rules).digest
