"""What lets a ledger be used on both sides of `os.fork()`.

A child gets its parent's connections and locks, but none of the threads that were using them. So a
fork first waits for those threads to step out, and each `Resource` then puts itself right.
"""

import os
import sys
import time
import weakref
from threading import Lock, RLock, get_ident
from types import FrameType


class Gate:
    """Marks code in which a fork should not catch another thread. It can be entered again.

    A fork waits up to `patience` seconds for those inside, and keeps others out until it is over.
    """

    def __init__(self, patience: float, outer: "Gate | None" = None) -> None:
        self._patience, self._outer = patience, outer
        self._depths: dict[int, int] = {}
        self._closer: int | None = None

    def __enter__(self) -> None:
        if os.getpid() != _pid:  # A fork made from C, as uWSGI's is, runs no hooks.
            _in_child()
        if self._outer:
            self._outer.__enter__()
        me, depths = get_ident(), self._depths
        depth = depths.get(me, 0)
        depths[me] = depth + 1
        # We show ourselves before we look, and so does a fork, so one of us sees the other.
        while not depth and self._closer not in (None, me):
            del depths[me]
            with _forking:
                depths[me] = 1

    def __exit__(self, *exception: object) -> None:
        me = get_ident()
        if (depth := self._depths.get(me, 0)) > 1:
            self._depths[me] = depth - 1
        else:
            self._depths.pop(me, None)
        if self._outer:
            self._outer.__exit__()

    def close(self) -> None:
        self._closer = me = get_ident()
        deadline = time.monotonic() + self._patience
        while self._depths.copy().keys() - {me} and time.monotonic() < deadline:
            time.sleep(0.001)

    def open(self, *, alone: bool = False) -> None:
        self._closer = None
        if alone:
            self._depths = {me: n for me, n in self._depths.items() if me == get_ident()}


busy = Gate(2)
"""Locks and sockets. A child can replace them, so a slow thread is not worth a long wait."""

in_sqlite = Gate(35, outer=busy)
"""A child cannot make good an open SQLite connection, so this outwaits a busy database."""


class _Imports:
    """A child that inherits another thread's import would wait for ever on that module's lock.

    A gate would miss the imports of the domain and of the libraries that we call. So a fork looks
    at the threads' stacks, and waits for any import that our code has led to.
    """

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._hosts: set[str] = set()

    def wait(self) -> None:
        deadline = time.monotonic() + self.patience
        while True:
            owners, stacks = self._owners(), sys._current_frames()
            del stacks[get_ident()]  # It holds this frame, which would then hold itself.
            ours = {thread for thread, frame in stacks.items() if self._is_ours(frame)}
            if not ours or time.monotonic() >= deadline:
                self._hosts = {name for name, owner in owners.items() if owner not in ours}
                return
            time.sleep(0.005)

    def undo(self) -> None:
        """In the child, forget one that outlasted the wait or began after it."""
        for name, owner in self._owners().items():
            if owner == get_ident() or name in self._hosts:
                continue
            self._locks().pop(name, None)
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                for part in [n for n in sys.modules if f"{n}.".startswith(f"{name}.")]:
                    del sys.modules[part]

    def _owners(self) -> dict[str, int | None]:
        locks = self._locks().copy()
        return {name: getattr(lock(), "owner", None) for name, lock in locks.items()}

    @staticmethod
    def _locks() -> dict[str, weakref.ref[object]]:
        """CPython's own table. Without it a fork still waits."""
        return getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})

    @staticmethod
    def _is_ours(frame: FrameType | None) -> bool:
        importing = False
        while frame:
            importing = importing or frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if importing and str(frame.f_globals.get("__name__")).startswith("turnledger"):
                return True
            frame = frame.f_back
        return False


imports = _Imports(10)


class Resource:
    """Something that a child must not share with its parent. It calls `watch` once it is whole."""

    def before_fork(self) -> None:
        """Runs in the parent, with the gates closed."""

    def after_fork(self) -> None:
        """Runs in the child, which has no other thread yet."""


def watch(resource: Resource) -> None:
    _watched.add(weakref.ref(resource, _watched.discard))


def abandon(inherited: object) -> None:
    """Keep it even through the interpreter's exit: finalising it would act on the parent's."""
    import ctypes  # Slow to import, and seldom needed.

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class ForkSafeLock(Resource):
    """A lock, for `with`, that a forked child never finds held by a thread that it does not have.

    A fork waits up to two seconds for the holder, so that what the lock guards is copied whole.
    """

    def __init__(self, *, reentrant: bool = False) -> None:
        self._make = RLock if reentrant else Lock
        self._lock, self._holders = self._make(), list[int]()
        watch(self)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()

    def acquire(self, timeout: float = -1) -> bool:
        busy.__enter__()
        taken = False
        try:
            if taken := self._lock.acquire(timeout=timeout):
                self._holders.append(get_ident())
        finally:
            if not taken:
                busy.__exit__()
        return taken

    def release(self) -> None:
        self._holders.pop()
        self._lock.release()
        busy.__exit__()

    def after_fork(self) -> None:
        if get_ident() not in self._holders:
            self._lock, self._holders = self._make(), []


_watched: set[weakref.ref[Resource]] = set()
_forking = RLock()
_pid = os.getpid()


def _resources() -> list[Resource]:
    return [resource for reference in tuple(_watched) if (resource := reference())]


def _before() -> None:
    _forking.acquire()
    busy.close()
    in_sqlite.close()
    for resource in _resources():
        resource.before_fork()
    imports.wait()  # Last, because nothing keeps a new import from beginning.


def _in_parent() -> None:
    in_sqlite.open()
    busy.open()
    _forking.release()


def _in_child() -> None:
    global _forking, _pid
    _forking, _pid = RLock(), os.getpid()
    in_sqlite.open(alone=True)
    busy.open(alone=True)
    for resource in _resources():
        resource.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=imports.undo)
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
