"""Copies a thread, or drops some of its checkpoints. Neither deletes anything from the log."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP

from turnledger import InvalidMessage, SessionExists, SessionHandle
from turnledger.extend import Batch
from turnledger.integrations._shared import Link
from turnledger.integrations.langgraph import live_context
from turnledger.integrations.langgraph.events import Dropped, Paused
from turnledger.integrations.langgraph.references import load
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
    for step in sorted(thread.steps.values(), key=lambda step: step.version):
        if any(v > forked_at for v in (step.version, *(w.version for w in step.writes.values()))):
            _save_again(source, step, target, form)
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


def _save_again(source: SessionHandle, step: Step, target: Link, form: Form) -> None:
    thread = source.state(Thread)
    if not (stored := step.checkpoint) or not (saved := load(source.id, thread, step, form.serde)):
        return
    place = stored.namespace, stored.parent

    def checkpoint(session: SessionHandle, batch: Batch) -> None:
        into = Recording(session, batch, form, copied_from=thread)
        into.checkpoint(*place, saved.checkpoint, saved.metadata, stored.values)

    target.write(checkpoint, user=source.user)
    paths = {task: write.path for (task, _), write in step.writes.items()}
    for task, own in groupby(saved.pending_writes or (), key=lambda write: write[0]):
        # Each write's index is its place in the list, and those with none of their own sort first.
        writes = sorted((write[1:] for write in own), key=lambda write: write[0] in WRITES_IDX_MAP)
        given = stored.namespace, stored.id, task, paths[task], writes
        target.write(partial(_save_writes, form, thread, given))


def _save_writes(
    form: Form, source: Thread, given: tuple[Any, ...], session: SessionHandle, batch: Batch
) -> None:
    Recording(session, batch, form, copied_from=source).writes(*given)
