"""Keeps the session's live context in step with the graph."""

from collections.abc import Callable, Collection, Iterable, Sequence

from turnledger import Message, SessionHandle
from turnledger.extend import Batch
from turnledger.integrations._steps import end_waits
from turnledger.integrations.langgraph.content import ORIGIN
from turnledger.integrations.langgraph.events import Checkpointed, SetAside
from turnledger.integrations.langgraph.intake import Intake
from turnledger.integrations.langgraph.thread import ROOT, Thread, parents_of
from turnledger.integrations.langgraph.updates import with_writes

_REASON = "The graph's state changed."


def leads(
    thread: Thread, checkpoint: Checkpointed, known: Collection[int], live: list[int]
) -> bool:
    """Whether the live context is to follow this checkpoint, whose step has the `known` messages.

    A subgraph leads while it carries the conversation on. One that has a history of its own, runs
    beside one that leads, or was started by a tool, does not.
    """
    if checkpoint.id < thread.latest.get(checkpoint.namespace, ""):
        return False
    if checkpoint.namespace == ROOT:
        return True
    within = {ROOT, *parents_of(checkpoint)}
    return _is_current(thread, checkpoint, within) and set(live) <= set(known)


def carried_on(root: Checkpointed, known: list[int], intake: Intake) -> list[int]:
    """Follow the subgraphs that were saved before their root, as all are with durability "exit"."""
    thread = intake.thread
    if any(intake.message(version).tool_calls for version in known[-1:]):
        return known
    steps = [thread.last_step(namespace) for namespace in thread.subgraphs.get(root.id, ())]
    for step in sorted(steps, key=lambda step: step.version):
        if (inner := step.checkpoint) and _is_current(
            thread, inner, parents_of(inner).keys() - {ROOT}
        ):
            theirs = with_writes(
                thread.versions(inner.conversation), step.updates, thread, intake.id_of
            )
            known = theirs if set(known) <= set(theirs) else known
    return known


def _is_current(thread: Thread, checkpoint: Checkpointed, within: Iterable[str]) -> bool:
    """Whether those enclosing graphs are still where they started it, and not from a tool."""
    for namespace in within:
        parent = thread.last_step(namespace).checkpoint
        if parent is None or parent.id != parents_of(checkpoint).get(namespace):
            return False
        if any(thread.messages[v].tool_calls for v in thread.versions(parent.conversation)[-1:]):
            return False
    return True


def own_context(batch: Batch) -> list[int]:
    """Leaves out what the graph has not seen, such as a result that an operator recorded."""
    aside = batch.state(Thread).aside
    own = (m.version for m in batch.context() if m.origin == ORIGIN or m.erased)
    return [version for version in own if version not in aside]


def store(session: SessionHandle, batch: Batch, intake: Intake, wanted: list[int] | None) -> None:
    """Add the new messages, and make `wanted` the conversation unless it is None."""
    new, live = intake.new, [message.version for message in batch.context()]
    aside = intake.thread.aside
    is_added_to = wanted == [*live, *new] and not intake.edits and not aside
    if is_added_to and _adopts_as_given(session, new.values()):
        batch.adopt(new.values())
        return
    for version, message in new.items():
        batch.stage(message, edit_of=intake.edits.get(version))
    if wanted is not None and wanted != live and (wanted or own_context(batch)):
        end_waits(batch, (intake.message(v) for v in wanted if v in new))
        place(batch, wanted, aside, intake.message)


def place(
    batch: Batch, wanted: list[int], aside: Sequence[int], message: Callable[[int], Message]
) -> None:
    """Only a live call holds a session, so the exchanges `aside` join the conversation's last."""
    aside = tuple(version for version in aside if version not in wanted)
    calls = [version for version in aside if not message(version).result]
    results = [version for version in aside if version not in calls]
    # A response that follows a result would leave the calls before it behind.
    at = len(wanted) - len(open_exchange(wanted, message)[1:])
    live = [*wanted[:at], *calls, *wanted[at:], *results]
    batch.place(dict.fromkeys(live).keys(), reason=_REASON)
    if aside != batch.state(Thread).aside:
        batch.record(SetAside(aside))


def open_exchange(history: Sequence[int], message: Callable[[int], Message]) -> Sequence[int]:
    """The last response and its results so far, if any of its calls has none."""
    answered = set[str]()
    for at in reversed(range(len(history))):
        last = message(history[at])
        if not last.result:
            return history[at:] if {call.id for call in last.tool_calls} - answered else ()
        answered.add(last.result.call_id)
    return ()


def _adopts_as_given(session: SessionHandle, messages: Collection[Message]) -> bool:
    """`adopt` delivers injections, and turns a result that follows "unknown" into a correction.

    A wait has to end before its result, which would move the versions that are already given out.
    """
    if any(message.role == "user" for message in messages) and session.injected:
        return False
    answered = {message.result.call_id for message in messages if message.result}
    if not answered:
        return True
    waiting = (call for call in session.open_calls if call.state == "waiting")
    return answered.isdisjoint(call.id for call in (*session.unknown_calls, *waiting))
