"""Makes a request fit: by the guard's own figures, and by the ladder when a provider refuses."""

from turnledger.core.steps import Steps
from turnledger.features.model_calls import requests
from turnledger.guard.budget import Budget, overflow
from turnledger.guard.clip import Clipper
from turnledger.guard.compact import Compactor
from turnledger_domain.model_calls.calibration import Calibration
from turnledger_domain.model_calls.events import LastCall
from turnledger_domain.session import live_context
from turnledger_infrastructure.llm.faults import Fault

_MOST_ROUNDS = 12
# Proxies limit a body to a megabyte or more, so a smaller one was refused for something else.
_ALWAYS_ACCEPTED_BYTES = 500_000
_OUTPUT_MARGIN = 8


class Fitter:
    def __init__(self, budget: Budget, caller: object) -> None:
        self._budget = budget
        self._clipper, self._compactor = Clipper(budget), Compactor(budget, caller)
        self._blind_share = 0.7

    def fit(self) -> Steps[None]:
        budget, clipper, compactor = self._budget, self._clipper, self._compactor
        compactor.restore()
        clipper.enforce_limits()
        if budget.tokens() > self._room():
            self._doubt_the_correction()
            self._refuse_the_hopeless()
        if budget.tokens() > self._room():
            clipper.oversized(self._room())
        needed = budget.tokens() > self._room()
        if needed or (budget.tokens() > budget.trigger and self._has_waited()):
            yield from compactor.compact(min(budget.trigger, self._room()), needed=needed)
        if budget.state.stand_ins and self._has_waited():
            yield from compactor.replace_stand_in()
        for _ in range(_MOST_ROUNDS):
            if budget.tokens() <= self._room() or not (yield from self._shrink(self._room())):
                break
        if budget.tokens() > budget.ceiling or budget.bytes() > budget.settings.max_bytes:
            raise overflow(budget, "cannot be made to fit")
        budget.fit_output()

    def after(self, fault: Fault) -> Steps[bool]:
        """Take one step up the ladder. False if none would make the request smaller."""
        if fault.kind == "overflow":
            return (yield from self._after_overflow(fault))
        if fault.kind == "bytes":
            return (yield from self._after_refused_bytes())
        if fault.kind == "field_length" and fault.limit:
            return self._clipper.longer_than(fault.limit)
        return fault.kind == "reasoning" and self._drop_reasoning()

    def compacted_for(self) -> int:
        last = self._budget.last_call.attempt
        return last.number + 1 if self._compactor.tried else last.compacted_for

    def _after_overflow(self, fault: Fault) -> Steps[bool]:
        budget = self._budget
        budget.learn_window(fault.limit)
        budget.recalibrate()
        if fault.limit and fault.input_tokens and fault.output_tokens:
            left = fault.limit - fault.input_tokens
            if left < fault.output_tokens and budget.lower_output(left - _OUTPUT_MARGIN):
                return True
        if budget.tokens() <= budget.room:
            return budget.halve_greedy_output() or (yield from self._shrink_blindly())
        self._refuse_the_hopeless()
        return self._clipper.oversized(budget.room) or (yield from self._shrink(budget.room))

    def _after_refused_bytes(self) -> Steps[bool]:
        if self._clipper.after_refused_bytes():
            return True
        return self._budget.bytes() > _ALWAYS_ACCEPTED_BYTES and (yield from self._shrink_blindly())

    def _shrink_blindly(self) -> Steps[bool]:
        """The figures do not explain a refusal, so all that is known is that this is too much."""
        room, self._blind_share = int(self._budget.tokens() * self._blind_share), 0.5
        return self._clipper.oversized(room) or (yield from self._shrink(room))

    def _shrink(self, room: int) -> Steps[bool]:
        """Take the step that loses least. The model must see the present turn if it can."""
        budget, clipper, compact = self._budget, self._clipper, self._compactor.compact
        under = min(room, budget.trigger)
        return (
            (yield from compact(under, needed=True))
            or clipper.summary(room, keeping=room // 4)
            or clipper.harder(room)
            or (budget.tokens() > budget.room and budget.lower_output(budget.spare()))
            or clipper.recent_media(room, only_if_enough=True)
            or (yield from compact(under, needed=True, to_the_request=True))
            or clipper.recent_media(room)
            or (budget.tokens() > budget.ceiling and clipper.summary(room, keeping=0))
        )

    def _room(self) -> int:
        budget = self._budget
        over = budget.bytes() / budget.settings.max_bytes
        return budget.room if over <= 1 else min(budget.room, int(budget.tokens() / over * 0.9))

    def _has_waited(self) -> bool:
        last = self._budget.session.state(LastCall).attempt
        number, compacted_for = last.number + 1, last.compacted_for
        if (then := self._budget.recorded) and then.compacted_for != then.number:
            number, compacted_for = then.number, then.compacted_for
        waited = number - compacted_for >= self._budget.settings.min_gap
        return not self._compactor.tried and (waited or not compacted_for)

    def _doubt_the_correction(self) -> None:
        """Only a request that is sent can put a wrong correction right, so none may stop it."""
        budget, (_, least) = self._budget, self._irreducible()
        if least <= budget.ceiling < budget.calibration.corrected(least):
            budget.calibration = Calibration(stuck=budget.calibration.stuck)

    def _refuse_the_hopeless(self) -> None:
        """Edit nothing if what can never be taken out is too large by itself."""
        budget, (staying, least) = self._budget, self._irreducible()
        if budget.calibration.corrected(least) > budget.ceiling:
            raise overflow(budget, "cannot fit, however much is clipped or compacted", staying)

    def _irreducible(self) -> tuple[set[int], int]:
        """The messages that no edit takes out, and the estimate of the request at its smallest."""
        budget, state = self._budget, self._budget.state
        staying = (
            live_context.protected(state) | list(live_context.ever_deeper(state, 1))[-1].spared
        )
        removable = 0
        for version, size in budget.sizes().items():
            if version not in state.pinned:
                is_whole = version in staying and not state.live[version].result
                removable += size.media if is_whole else size.tokens
        return staying, budget.estimate() - removable

    def _drop_reasoning(self) -> bool:
        budget = self._budget
        refused = self._digest()
        budget.reasoning_from = budget.state.version
        return self._digest() != refused

    def _digest(self) -> str:
        budget = self._budget
        params = budget.params.recorded
        return requests.build(budget.state, budget.format, params, budget.reasoning_from).digest
