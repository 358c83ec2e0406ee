"""Tells a run what the SDK does in it: each model call, each tool, and each batch of items."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from agents import Agent, ModelResponse, RunContextWrapper, Tool
from agents.tool import DEFAULT_APPROVAL_REJECTION_MESSAGE
from agents.tool_context import ToolContext

from turnledger import CallConflict, Message, SessionHandle
from turnledger.extend import Batch, ForkSafeLock, original_of
from turnledger.integrations._run import (
    Run,
    answer_to,
    drop_stand_ins,
    refuse_unrecorded,
    stand_in,
    unrecorded,
    withheld,
)
from turnledger.integrations._shared import first_of_each_id
from turnledger.integrations.openai_agents import live_context
from turnledger.integrations.openai_agents.messages import (
    FORMAT,
    Item,
    is_sealed,
    to_items,
    to_message,
)
from turnledger.integrations.openai_agents.responses import (
    Intent,
    Meter,
    Response,
    as_stored,
    model_of,
    usage_of,
)

_FIX = "Call LedgerRunner.run in place of Runner.run, with the same arguments."


class Recorder:
    """One for each run. Its methods block.

    If `sealed`, the host encrypts its items, so no text that the hooks see is stored.
    """

    def __init__(self, run: Run, *, sealed: bool, accepts_unrecorded: bool) -> None:
        self.run, self._is_watched = run, accepts_unrecorded
        live = run.session.context()
        self.sealed = sealed or any(is_sealed(original_of(m)) for m in _last_of_host(live))
        self.input_is_due = self.is_resumed = False
        # A `RunState` has its own, older copy of the history. New input shows that this is none.
        self._may_hold_erased_text = any(message.erased for message in live)
        self._response: Response | None = None
        self._postponed: Item = None
        self._attempt: int | None = None
        self._ahead: list[int] = []
        self._taken: set[str] = set()
        self._has_added = self._hears_model = False
        self._lock = ForkSafeLock()

    def history_was_read(self) -> None:
        if self._attempt is None and not (self.is_resumed or self._has_added or self._taken):
            self.input_is_due = True

    def model_starts(self, instructions: str | None, items: list[Item], *, nested: bool) -> None:
        self._is_watched, self._postponed = True, {"instructions": instructions, "input": items}
        self._hears_model = True
        if not nested:
            self.tools_are_over()
        # A streamed run stores its input just after this hook, and before it calls the model.
        # Recorded now, that input would be a copy that erasing the message does not reach.
        if not (self.input_is_due and items and items[-1:] != self._last_item()):
            self._begin_model_call()

    def model_ended(self, agent: Agent[Any], response: ModelResponse) -> None:
        # The response waits here, not in the log: a guardrail may yet keep it out of the session.
        reply = Response(response.to_input_items(), usage_of(response), model_of(agent))
        self._response, self.input_is_due = reply, False
        self._taken.clear()
        self._begin_model_call()
        number, self._attempt = self._attempt, None
        if number is not None:
            self.run.end_model_call(
                number,
                outcome="replied" if reply.items else "empty",
                usage=reply.usage,
                model=reply.model,
                response_id=response.response_id,
            )

    def tool_starts(self, context: RunContextWrapper[Any], tool: Tool) -> None:
        intent, self._is_watched = Intent(context, tool), True
        with self._lock:
            with self.run.current() as session:
                id = intent.call_id(self._response, session.open_calls, self._taken)
            if not id and not isinstance(context, ToolContext):  # The SDK withheld it at a pause.
                id = f"{tool.name}-{len(self._taken)}"

            def record(session: SessionHandle, batch: Batch) -> None:
                is_resumed = self._response is None
                if any(call.id == id for call in batch.open_calls) or (
                    (is_resumed or self._is_ahead(batch, id)) and answer_to(batch.context(), id)
                ):
                    return
                made = [] if self.sealed else intent.messages(self._response)
                if self._is_ahead(batch, id) or not any(map(_makes(id), made)):
                    batch.adopt([stand_in(id, tool.name)])
                else:
                    self._ahead += live_context.record_ahead(session, batch, made)

            if answer := self.run.before_tool(id, record):
                raise CallConflict(
                    f"{tool.name} ({id}) already has its result in session {self.run.id}, so it "
                    f"was not run: {(answer.result and answer.result.outcome) or 'answered'}. "
                    "LedgerRunner.run gives the model that result, and goes on."
                )
            self._taken.add(id)

    def tools_are_over(self) -> None:
        ahead, self._ahead = self._ahead, []
        if ahead:
            self.run.write(lambda s, batch: live_context.withdraw_unstored(s, batch, ahead))

    def paused_on(self, calls: Sequence[Item]) -> None:
        """The SDK stores no paused call if the agent has output guardrails, and none in plain."""

        def pause(session: SessionHandle, batch: Batch) -> None:
            if not batch.open_calls:
                made = [m for item in calls if (m := to_message(as_stored(item, False))).tool_calls]
                if self.sealed:
                    batch.adopt(stand_in(c.id, c.name) for m in made for c in m.tool_calls)
                elif made:
                    live_context.record_ahead(session, batch, made)
            for call in first_of_each_id(batch.open_calls):
                batch.pause_call(call.id)

        self.run.write(pause)

    def expects(self, items: list[Item]) -> bool:
        """Whether these are this run's, which a wrapper that passes no context does not say."""
        if self._postponed is not None or (self.sealed and (self._response or self._taken)):
            return True
        answered = {item.get("call_id") for item in items if isinstance(item, dict)}
        return self._begins_response(items) or bool(answered & self._taken)

    def add(
        self, items: list[Item], made: list[Item], context: RunContextWrapper[Any] | None
    ) -> list[Message]:
        """`made` has the items before any wrapper encrypted them. Nothing of it is stored."""
        self.sealed = self.sealed or any(map(is_sealed, items))
        response = self._response if self._begins_response(items) else None
        messages = response.messages(items) if response else list(map(to_message, items))
        if context and not (self._hears_model or self.run.is_claimed):
            messages = Meter.of(context).charge(context, messages)
        is_input = any(message.role == "user" for message in messages)
        by_runner = context is not None or response is not None

        def add(session: SessionHandle, batch: Batch) -> list[str]:
            missed = []
            if context and not (self._is_watched or is_input):
                is_output = self._has_added or context.usage.requests > 0
                plain = list(map(to_message, made)) if self.sealed else messages
                plain = [*_paused_calls(plain), *plain] if self.sealed else plain
                missed = unrecorded(batch, _ran(batch, plain, context)) if is_output else []
            drop_stand_ins(batch, self._taken | self._paused_stand_ins(batch))
            live_context.add(session, batch, messages)
            if by_runner and not is_input:
                _await_approval(batch, items)
            return missed

        if is_input and self.input_is_due:
            self.run.require_no_open_call(messages)
            self._may_hold_erased_text = False
        missed = self.run.write(add, results=messages)
        if response or self.sealed:
            self._response = None
        self.input_is_due, self._has_added = False, True
        self._begin_model_call()
        refuse_unrecorded(self.run.id, missed, _FIX)
        return messages

    def _paused_stand_ins(self, batch: Batch) -> set[str]:
        """Once a sealed run has gone on, the host's items say how each paused call ended."""
        ids = (call.id for message in batch.context() for call in message.tool_calls)
        return set(ids) if self.sealed and self.run.is_claimed and not self.input_is_due else set()

    def _is_ahead(self, batch: Batch, id: str) -> bool:
        return any(m.version in self._ahead for m in filter(_makes(id), batch.context()))

    def _begins_response(self, items: list[Item]) -> bool:
        first = self._response.items[:1] if self._response else []
        return any(as_stored(item, False) == items[0] for item in first)

    def _begin_model_call(self) -> None:
        request, self._postponed = self._postponed, None
        if request is not None:
            is_safe = not (self.sealed or self._may_hold_erased_text)
            self._attempt = self.run.begin_model_call(
                FORMAT, request if is_safe else withheld(request)
            )

    def _last_item(self) -> list[Item]:
        with self.run.current() as session:
            live = session.context()
        return to_items(live[-1], live)[-1:] if live else []


def pending_calls(session: SessionHandle) -> list[str]:
    """The model goes on while its `async` calls are out, and the host answers them later."""
    calls = (c for c in session.open_calls if c.state == "requested")
    return [c.id for c in calls if (original_of(session.message(c.version)) or {}).get("async")]


def _makes(id: str) -> Any:
    return lambda message: any(call.id == id for call in message.tool_calls)


def _last_of_host(live: Sequence[Message]) -> list[Message]:
    return next(([m] for m in reversed(live) if original_of(m) is not None), [])


def _ran(
    batch: Batch, messages: Sequence[Message], context: RunContextWrapper[Any]
) -> Iterable[Message]:
    """Leaves out the results for which no tool ran here: of a handoff, a rejection or a pause."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    earlier = {call.id: call.name for call in batch.open_calls}
    for message in messages:
        if result := message.result:
            name = names.get(result.call_id) or earlier.get(result.call_id, "")
            approved = context.is_tool_approved(name, result.call_id) if result.call_id else None
            if approved is False or _is_handoff(result.text):
                continue
            if result.call_id in earlier and not approved:
                continue
        yield message


def _paused_calls(messages: Sequence[Message]) -> list[Message]:
    """The calls behind these results that are stored only in envelopes, which hide their names."""
    made = {call.id for message in messages for call in message.tool_calls}
    results = (m.result for m in messages if m.result and m.result.call_id not in made)
    ran = (result for result in results if result.text != DEFAULT_APPROVAL_REJECTION_MESSAGE)
    return [stand_in(result.call_id, "An approved tool") for result in ran]


def _is_handoff(output: str) -> bool:
    try:
        return output.startswith('{"assistant": ') and len(json.loads(output)) == 1
    except ValueError:
        return False


def _await_approval(batch: Batch, items: list[Item]) -> None:
    """The runner stores a call with no result only when it pauses for a person's decision.

    The call has started if it runs an agent, and one of that agent's tools needs the decision.
    """
    stored = [i.get("call_id") for i in items if isinstance(i, dict) and not i.get("async")]
    for call in first_of_each_id(batch.open_calls):
        if call.id in stored:
            batch.pause_call(call.id)
