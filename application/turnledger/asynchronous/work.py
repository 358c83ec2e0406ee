"""The awaitable handle on a work."""

from turnledger.asynchronous.handles import AsyncAggregateHandle, AsyncSessionHandle, _OneAtATime
from turnledger.asynchronous.threads import awaited, awaited_as
from turnledger.work.aggregate import Work
from turnledger.work.handle import WorkHandle


class AsyncWorkHandle(_OneAtATime):
    """A `WorkHandle`, with `await`."""

    _inner: WorkHandle

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def version(self) -> int:
        return self._inner.version

    @property
    def state(self) -> Work:
        return AsyncAggregateHandle[Work](self._inner._handle).state

    refresh = awaited(WorkHandle.refresh)
    replay = awaited(WorkHandle.replay)
    next = awaited(WorkHandle.next)
    briefing = awaited(WorkHandle.briefing)
    pages = awaited(WorkHandle.pages)
    draft = awaited(WorkHandle.draft)
    answer = awaited(WorkHandle.answer)
    plan = awaited(WorkHandle.plan)
    revise = awaited(WorkHandle.revise)
    assign = awaited(WorkHandle.assign)
    start = awaited(WorkHandle.start)
    complete = awaited(WorkHandle.complete)
    block = awaited(WorkHandle.block)
    unblock = awaited(WorkHandle.unblock)
    release = awaited(WorkHandle.release)
    cancel = awaited(WorkHandle.cancel)
    note = awaited(WorkHandle.note)
    delegate = awaited_as(AsyncSessionHandle, WorkHandle.delegate)
    review = awaited(WorkHandle.review)
    finish = awaited(WorkHandle.finish)
