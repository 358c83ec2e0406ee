"""Keeps the session's live context and open calls in step with the graph."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.serde.types import TASKS
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from turnledger import Message, OpenCall, SessionHandle
from turnledger.extend import Batch
from turnledger.integrations._run import Run
from turnledger.integrations._shared import Link, end_waits, first_of_each_id
from turnledger.integrations.langgraph.events import Checkpointed, SetAside, Span, Wrote
from turnledger.integrations.langgraph.messages import ORIGIN, is_message
from turnledger.integrations.langgraph.references import Intake
from turnledger.integrations.langgraph.thread import PAUSE, ROOT, Step, Thread, parents_of

IdOf: TypeAlias = Callable[[int], str | None]

INTERRUPTED = "The graph is interrupted."

_REASON = "The graph's state changed."


class Update(NamedTuple):
    removed: tuple[str, ...]
    said: list[int]


def read_update(value: Any, intake: Intake, before: Sequence[int]) -> Update:
    """What a value that is written to the conversation's channel does to it."""
    removed = []
    if isinstance(value, Overwrite):
        removed, value = [REMOVE_ALL_MESSAGES], value.value
    items = value if isinstance(value, list) else [value]
    removed += [item.id for item in items if isinstance(item, RemoveMessage) and item.id]
    # A lone string, pair or dict is said anew, even if said before. A list may restate the history.
    anew = len(items) == 1 and not is_message(items[0]) and not removed
    return Update(tuple(removed), intake.take(items, apart_from=before if anew else ()))


def updated(versions: Sequence[int], update: Update, id_of: IdOf) -> list[int]:
    """As `add_messages` would have it. The next checkpoint corrects any other reducer's result."""
    by_id: dict[str | int, int] = {}
    if REMOVE_ALL_MESSAGES not in update.removed:
        by_id = {id_of(version) or version: version for version in versions}
    for id in update.removed:
        by_id.pop(id, None)
    by_id.update((id_of(version) or version, version) for version in update.said)
    return list(by_id.values())


def with_writes(
    versions: list[int], writes: Sequence[Wrote], thread: Thread, id_of: IdOf
) -> list[int]:
    for wrote in writes:
        if wrote.removed or wrote.said.ranges or wrote.said.number:
            update = Update(wrote.removed, thread.versions(wrote.said))
            versions = updated(versions, update, id_of)
    return versions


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
    thread = batch.state(Thread)
    aside = {*thread.aside}
    if aside:
        aside |= {version for version, call in outside_results(batch).items() if call in aside}
    own = (m for m in batch.context() if m.origin == ORIGIN or m.erased or thread.id_of(m.version))
    return [message.version for message in own if message.version not in aside]


def outside_results(batch: Batch) -> dict[int, int]:
    """The live results that no task saved, such as denials, each with the version of its call."""
    live = batch.context()
    if all(message.origin == ORIGIN or not message.result for message in live):
        return {}
    callers, found = dict[str, int](), {}
    for message in live:
        callers |= {call.id: message.version for call in message.tool_calls}
        if (result := message.result) and message.origin != ORIGIN and result.call_id in callers:
            found[message.version] = callers[result.call_id]
    return found


def conversation(thread: Thread, step: Step) -> list[int]:
    said = thread.versions(step.checkpoint.conversation) if step.checkpoint else []
    return with_writes(said, step.updates, thread, thread.id_of)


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
    # A result that the graph has yet to be given stays, or its call would be open again.
    answered = {result.call_id for v in (*wanted[at:], *results) if (result := message(v).result)}
    still_open = {*open_exchange(wanted, message)[:1], *calls}
    for version, call in outside_results(batch).items():
        result = message(version).result
        if call in still_open and result and result.call_id not in answered:
            live.append(version)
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


def keep_up(writer: Link | Run) -> None:
    """Bring the open calls in line with what has been saved."""
    with writer.current() as session:
        thread = session.state(Thread) if session else Thread()
        if session and (session.open_calls or thread.aside or thread.under_way()[1:]):
            writer.write(lambda _, batch: _follow(batch))


def _follow(batch: Batch) -> None:
    thread = batch.state(Thread)
    graphs = [(step, _histories(thread, step)) for step in thread.under_way()]
    _set_aside(batch, thread, [history for _, histories in graphs[1:] for history in histories])
    _mark_waiting(batch, thread, graphs)


def _set_aside(batch: Batch, thread: Thread, histories: list[list[int]]) -> None:
    live, message = own_context(batch), thread.messages.__getitem__
    exchanges = [open_exchange(history, message) for history in histories]
    aside = sorted({v for each in exchanges if each and each[0] not in live for v in each})
    if tuple(aside) == thread.aside:
        return
    # A started call that left without its result would be reported as unknown for good.
    leaving = set(thread.aside) - set(aside)
    ended = [v for history in histories for v in _exchanges(history, leaving, message)]
    if not leaving.issuperset(ended):
        place(batch, live, sorted({*thread.aside, *ended}), message)
    place(batch, live, aside, message)


def _exchanges(
    history: list[int], responses: Collection[int], message: Callable[[int], Message]
) -> Iterator[int]:
    """Each of those responses, with its results."""
    is_within = False
    for version in history:
        if is_within := version in responses or (is_within and bool(message(version).result)):
            yield version


def _mark_waiting(batch: Batch, thread: Thread, graphs: list[tuple[Step, list[list[int]]]]) -> None:
    # A subgraph is often given its parent's messages, so a call is the outermost graph's.
    calls = unclaimed = first_of_each_id(batch.open_calls)
    asked = set[str]()
    for step, histories in graphs if thread.waiting else ():
        held = {version for history in histories for version in history}
        own = [call for call in unclaimed if call.version in held]
        unclaimed = [call for call in unclaimed if call.version not in held]
        if step.checkpoint:
            asked |= _asked(step.checkpoint, thread.waiting_at(step), own)
    is_paused = PAUSE in thread.waiting_at(thread.last_step(ROOT))
    for call in calls:
        waits = is_paused or call.id in asked
        if waits and call.state == "requested":
            batch.request_approval(call.id, reason=INTERRUPTED)
        elif not waits and call.state == "waiting":
            batch.end_wait(call.id)


def _histories(thread: Thread, step: Step) -> list[list[int]]:
    """Its conversation, and any other list of messages: a subgraph may keep its own by any name."""
    if not (checkpoint := step.checkpoint):
        return []
    said = thread.versions(checkpoint.conversation)
    histories = [conversation(thread, step)]
    for packed, _ in thread.values_of(step).values():
        match packed:
            case {"$messages": span} | {"$dicts": span}:
                if (other := thread.versions(msgspec.convert(span, Span))) != said:
                    histories.append(other)
    return histories


def _asked(checkpoint: Checkpointed, waiting: Mapping[str, str], calls: list[OpenCall]) -> set[str]:
    """`waiting` has the path of each of the checkpoint's tasks that is interrupted."""
    ids = {call.id for call in calls}
    named = (ids.intersection(strings(_sent(checkpoint, path))) for path in waiting.values())
    return {id for some in named for id in some or ids}


def _sent(checkpoint: Checkpointed, path: str) -> Any:
    """The `Send` that started a task. Agents that run each call as a task name the call in it."""
    sends = checkpoint.values.get(TASKS)
    match path.split(", "):
        case ["~__pregel_push", index, *_] if index.isdecimal() and isinstance(sends, list):
            return sends[int(index) : int(index) + 1]
    return None


def strings(packed: Any) -> Iterator[str]:
    if isinstance(packed, str):
        yield packed
    elif isinstance(packed, list | dict):
        for item in packed.values() if isinstance(packed, dict) else packed:
            yield from strings(item)
