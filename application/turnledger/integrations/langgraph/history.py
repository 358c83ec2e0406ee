"""Copies a thread, or drops some of its checkpoints. Neither deletes anything from the log."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

from turnledger import InvalidMessage, SessionExists, SessionHandle
from turnledger.extend import Batch
from turnledger.integrations._shared import Link
from turnledger.integrations.langgraph import live_context
from turnledger.integrations.langgraph.events import Dropped, Paused
from turnledger.integrations.langgraph.references import Follower, load
from turnledger.integrations.langgraph.save import Form, Recording
from turnledger.integrations.langgraph.thread import PAUSE, ROOT, Step, Thread


def drop(link: Link, steps: Collection[tuple[str, str]]) -> None:
    if not steps:
        return

    def go_back(_: SessionHandle, batch: Batch) -> None:
        thread = batch.state(Thread)
        wanted = live_context.conversation(thread, thread.last_step(ROOT))
        live_context.place(batch, wanted, (), thread.messages.__getitem__)

    with link.current() as session:
        if not session:
            return
        latest = session.state(Thread).latest.get(ROOT)
        link.write(lambda _, batch: batch.record(Dropped(tuple(sorted(steps)))))
        if (ROOT, latest) in steps:
            link.write(go_back)
            live_context.keep_up(link)


def copy(source: SessionHandle, target: Link, form: Form) -> None:
    """The copy is a fork. A fork cannot cut an open call, so what follows one is saved again."""
    thread = source.state(Thread)
    with target.current(user=source.user) as existing:
        if existing and existing.state(Thread).latest:
            raise SessionExists(f"Thread {target.id} has checkpoints. Copy to another id.")
    forked_at = 0 if existing else _fork(source, target.id)
    if forked_at == source.version:
        return
    saves = {
        version: step
        for step in thread.steps.values()
        for version in (step.version, *(write.version for write in step.writes.values()))
    }
    for version in sorted(version for version in saves if version > forked_at):
        again = partial(_save_again, thread, saves[version], version, form)
        target.write(again, user=source.user)
        live_context.keep_up(target)
    drop(target, [key for key, step in thread.steps.items() if step.is_dropped])
    if PAUSE in thread.waiting_at(thread.last_step(ROOT)):
        target.write(lambda _, batch: batch.record(Paused()))
    live_context.keep_up(target)


def _fork(source: SessionHandle, id: str) -> int:
    for version in _fork_points(source):
        with suppress(InvalidMessage):
            source.fork(id, version=version)
            return version
    return 0


def _fork_points(source: SessionHandle) -> Iterator[int]:
    yield source.version
    yield from sorted(source.state(Thread).checkpoints, reverse=True)


def _save_again(
    source: Thread, step: Step, version: int, form: Form, session: SessionHandle, batch: Batch
) -> None:
    """Repeat the save that wrote that version."""
    if not (stored := step.checkpoint) or not (saved := load(session.id, source, step, form.serde)):
        return
    into = Recording(session, batch, form, copied_from=source)
    if version == step.version:
        into.checkpoint(
            stored.namespace, stored.parent, saved.checkpoint, saved.metadata, stored.values
        )
        return
    (task, _), last = next(item for item in step.writes.items() if item[1].version == version)
    own = {
        index: w for (by, index), w in step.writes.items() if by == task and w.version <= version
    }
    # A write's index is its place in the list, unless it is negative.
    chosen = [own[n] for n in sorted(own) if n >= 0]
    chosen += [write for n, write in own.items() if n < 0 and write.version == version]
    writes = [(w.channel, Follower(source, w.version, form.serde).unpack(w.value)) for w in chosen]
    into.writes(stored.namespace, stored.id, task, last.path, writes)
