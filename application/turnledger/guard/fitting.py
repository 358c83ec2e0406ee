"""Makes a request fit: by the guard's own figures, and by the ladder when a provider refuses."""

from turnledger.guard.budget import Budget
from turnledger.guard.clipping import Clipper
from turnledger.guard.compactor import Compactor
from turnledger.model_calls.events import LastCall
from turnledger.steps import Steps
from turnledger_domain.blocks import Reasoning
from turnledger_domain.session import cuts
from turnledger_infrastructure.models.faults import Fault

_MOST_ROUNDS = 8
_OUTPUT_MARGIN = 8


class Fitter:
    def __init__(self, budget: Budget, caller: object) -> None:
        self._budget = budget
        self._clipper, self._compactor = Clipper(budget), Compactor(budget, caller)
        self._blind_share = 0.7

    def fit(self) -> Steps[None]:
        budget, clipper, compactor = self._budget, self._clipper, self._compactor
        clipper.enforce_limits()
        if budget.tokens() > self._room():
            self._refuse_the_hopeless()
            clipper.oversized(self._room())
        needed = budget.tokens() > self._room()
        if needed or (budget.tokens() > budget.trigger and self._has_waited()):
            yield from compactor.compact(min(budget.trigger, self._room()), needed=needed)
        for _ in range(_MOST_ROUNDS):
            if budget.tokens() <= self._room() or not (yield from self._shrink(self._room())):
                break
        if budget.tokens() >= budget.window or budget.bytes() > budget.settings.max_bytes:
            raise budget.overflow("cannot be made to fit")
        budget.lower_output(budget.window - budget.tokens(), regardless=True)

    def after(self, fault: Fault) -> Steps[bool]:
        """Take one step up the ladder. False if none would make the request smaller."""
        if fault.kind == "overflow":
            return (yield from self._after_overflow(fault))
        if fault.kind == "bytes":
            return self._clipper.after_refused_bytes()
        if fault.kind == "field_length" and fault.limit:
            return self._clipper.longer_than(fault.limit)
        return fault.kind == "reasoning" and self._drop_reasoning()

    def compacted_for(self) -> int:
        last = self._budget.session.state(LastCall).attempt
        return last.number + 1 if self._compactor.tried else last.compacted_for

    def _after_overflow(self, fault: Fault) -> Steps[bool]:
        budget = self._budget
        budget.learn_window(fault.limit)
        budget.recalibrate()
        if fault.limit and fault.input_tokens and fault.output_tokens:
            left = fault.limit - fault.input_tokens
            if left < fault.output_tokens and budget.lower_output(left - _OUTPUT_MARGIN):
                return True
        room = budget.room
        if budget.tokens() <= room:
            # The figures do not explain the refusal, so all that is known is that this is too much.
            room, self._blind_share = int(budget.tokens() * self._blind_share), 0.5
        self._refuse_the_hopeless()
        return self._clipper.oversized(room) or (yield from self._shrink(room))

    def _shrink(self, room: int) -> Steps[bool]:
        """From the least loss to the most: older turns, parts of results, the last exchange."""
        under, compact = min(room, self._budget.trigger), self._compactor.compact
        return (
            (yield from compact(under, needed=True))
            or self._clipper.harder(room)
            or (yield from compact(under, needed=True, to_the_request=True))
        )

    def _room(self) -> int:
        budget = self._budget
        over = budget.bytes() / budget.settings.max_bytes
        return budget.room if over <= 1 else min(budget.room, int(budget.tokens() / over * 0.9))

    def _has_waited(self) -> bool:
        last = self._budget.session.state(LastCall).attempt
        waited = last.number + 1 - last.compacted_for >= self._budget.settings.min_gap
        return not self._compactor.tried and (waited or not last.compacted_for)

    def _refuse_the_hopeless(self) -> None:
        """Edit nothing if what can never be taken out is too large by itself."""
        budget, state = self._budget, self._budget.state
        staying = cuts.protected(state) | list(cuts.ever_deeper(state, 1))[-1].spared
        removable = 0
        for version, size in budget.sizes().items():
            if version not in state.pinned:
                is_whole = version in staying and not state.live[version].result
                removable += size.media if is_whole else size.tokens
        if budget.tokens(less=removable) >= budget.window:
            raise budget.overflow("cannot fit, however much is clipped or compacted", staying)

    def _drop_reasoning(self) -> bool:
        budget = self._budget
        sent = [m for m in budget.state.live.values() if m.version >= budget.reasoning_from]
        budget.reasoning_from = budget.state.version
        return any(isinstance(block, Reasoning) for message in sent for block in message.content)
