"""The way in. Each feature lives in its own module, and this delegates to it."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, timedelta
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from sqlalchemy import Connection

from turnledger import wiring
from turnledger.api import diff, notes
from turnledger.api.diff import Diff
from turnledger.api.replay import Replay
from turnledger.api.session import SessionHandle
from turnledger.api.work import WorkHandle, WorkInfo, works
from turnledger.core import aggregates, eraser, sessions
from turnledger.core.aggregates import AggregateHandle
from turnledger.core.features import Feature
from turnledger.core.scope import Scope
from turnledger.core.sessions import load_at
from turnledger.features.memory import briefing, knowledge
from turnledger.features.model_calls import replay
from turnledger.features.model_calls.sizes import ContextPoint, sizes_between
from turnledger.features.work import feature as shared_work
from turnledger.operations import copy as copying
from turnledger.operations import erase, erasure_list, preserve, restored, verify
from turnledger.operations import views as health
from turnledger.operations.anchoring import Anchoring
from turnledger.operations.copy import Copied
from turnledger.operations.erase import UNSET, Erasure, Unset
from turnledger.operations.export import Imported
from turnledger.operations.verify import Recovery, Report
from turnledger.operations.views import Health
from turnledger.queries import catalog, damage, search, transcript, usage
from turnledger.queries import events as audit
from turnledger.queries.damage import Hits, Verification
from turnledger.queries.following import Follower, follow
from turnledger.queries.page import Page
from turnledger.queries.tails import LogTail, cursor_from
from turnledger.queries.transcript import TranscriptEntry
from turnledger.text import user_data
from turnledger.text.captions import caption
from turnledger.text.markdown import to_markdown
from turnledger_domain.briefing import Briefing
from turnledger_domain.captions import Caption
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event, Recorded
from turnledger_domain.folds import Aggregate
from turnledger_domain.memory.events import HANDOFF_FROM
from turnledger_domain.memory.knowledge import Knowledge
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.history import ModelCall
from turnledger_domain.ports import Embedder, Problem
from turnledger_domain.preservation import Preservation
from turnledger_domain.streams import SESSION
from turnledger_domain.values import Labels, checked_id, checked_labels
from turnledger_domain.work import values
from turnledger_domain.work.aggregate import Work
from turnledger_infrastructure.encryption.keyring import Keyring
from turnledger_infrastructure.notes_folder import NotesReport
from turnledger_infrastructure.stores.base import Store, is_only_looking
from turnledger_projections.catalog import SessionInfo
from turnledger_projections.projection import Projection
from turnledger_projections.runner.runner import ViewStatus
from turnledger_projections.tool_calls import ToolCallInfo
from turnledger_projections.usage import UsageRow

A = TypeVar("A", bound=Aggregate)
T = TypeVar("T")


class Ledger:
    """One tenant's sessions in one store. It is safe to share between threads.

    `url` names a store, or is a `Store`, which the ledger will close. Views go beside the log
    unless `views` names a database. With `create=False`, a missing store is `StoreNotFound`.
    `features`, `events` and `projections` are a team's own. Queries first bring their view up to
    date unless `catch_up` is false. An `embedder` makes search go by meaning as well as by words.
    With a `keyring`, a new store is encrypted, and from then on it opens only with that keyring.
    """

    def __init__(
        self,
        url: str | Store,
        *,
        tenant: str = "default",
        views: str | None = None,
        keyring: Keyring | None = None,
        create: bool = True,
        features: Iterable[Feature] = (),
        events: Iterable[type[Event]] = (),
        projections: Iterable[Projection] = (),
        clock: Callable[[], datetime] | None = None,
        embedder: Embedder | None = None,
        search_tool_output: bool = False,
    ) -> None:
        tenant = checked_id(tenant, "tenant")
        log, self._features, self._close = wiring.wire(
            url,
            views=views,
            keyring=keyring,
            create=create,
            features=features,
            events=events,
            projections=projections,
            clock=clock,
            embedder=embedder,
            search_tool_output=search_tool_output,
        )
        self._scope = Scope(log, tenant)
        if not is_only_looking():
            eraser.finish_on_open(self._scope)
            try:
                restored.on_open(self._scope)
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections, which every ledger scoped from this one shares."""
        self._close()

    @property
    def tenant(self) -> str:
        return self._scope.tenant

    def tenants(self) -> list[str]:
        """The name of every tenant that has stored anything here, in order."""
        return self._scope.tenants()

    def for_tenant(self, name: str) -> Self:
        """A ledger on the same connections that reads and writes only that tenant."""
        return self._scoped(dataclasses.replace(self._scope, tenant=checked_id(name, "tenant")))

    def for_user(self, name: str) -> Self:
        """A ledger that creates sessions for this user, and finds nobody else's."""
        return self._scoped(dataclasses.replace(self._scope, user=checked_id(name, "user")))

    def acting_as(self, actor: str) -> Self:
        """A ledger whose events record who caused them."""
        return self._scoped(dataclasses.replace(self._scope, actor=checked_id(actor, "actor")))

    def create(
        self,
        id: str | None = None,
        *,
        user: str | None = None,
        title: str | None = None,
        labels: Labels | None = None,
        history: Iterable[Message] = (),
        work: str | None = None,
    ) -> SessionHandle:
        """Start a session, tied to a `work` if one is named.

        A foreign `history` is adopted in the same commit.
        """
        labels = checked_labels(labels) | values.labels_for(work)
        stream = sessions.create(self._scope, id, user, title, labels, history)
        return SessionHandle(stream, self._features)

    def resume(self, id: str, *, unanswered: Literal["hold", "unknown"] = "hold") -> SessionHandle:
        """Open a session to carry on with it, or raise the reason why that is not safe.

        `unanswered="unknown"` first records that outcome for each open call that is neither
        waiting for approval nor under a live lease. The calls of a running turn hold nothing.
        """
        session = SessionHandle(sessions.resume(self._scope, id, unanswered), self._features)
        if session.open_calls and session.status != "running":
            raise session._held()
        return session

    def session(self, id: str, *, create: bool = False, user: str | None = None) -> SessionHandle:
        """Open a session even if held or archived. `create` makes a missing one.

        With a `user`, another's session is `SessionNotFound`, and one that has none becomes theirs.
        """
        load = sessions.load_or_create if create else sessions.load_for
        return SessionHandle(load(self._scope, id, user), self._features)

    def exists(self, id: str) -> bool:
        """Whether there is such a session, even a damaged one."""
        return self._scope.exists(id)

    def replay(
        self, id: str, *, version: int | None = None, at: datetime | str | None = None
    ) -> Replay:
        """The session as it stood at a version or a time. A time with no zone is UTC.

        `at` goes by when events were recorded, and not by a message's `sent_at`. It never writes.
        """
        return Replay(load_at(self._scope, id, version, at))

    def calls(
        self, id: str, *, start: int | None = None, before: int | None = None
    ) -> list[ModelCall]:
        """Each attempt at a model call that was recorded, and each other call that `usage` counts.

        Only the stretch from version `start` to just `before` another is read.

        A call's ending is looked for up to 1,000 events past that stretch. With neither limit, it
        reads the whole history. A fork has its parent's attempts too, and numbers its own after
        them.
        """
        return replay.calls(self._scope, id, start, before)

    def call(self, id: str, number: int) -> ModelCall:
        """One attempt, found without reading the whole history."""
        return replay.call(self._scope, id, number)

    def usage(
        self,
        *,
        since: datetime | date | str | None = None,
        until: datetime | date | str | None = None,
        by: str | Iterable[str] = ("day", "model"),
        imports: bool = False,
        catch_up: bool = True,
    ) -> list[UsageRow]:
        """Model calls and their tokens, from `since` to just before `until`, in order of `by`.

        `by` may also name "user", "session" and "purpose". Days, and times with no zone, are UTC.
        Imported replies were paid for elsewhere, and count only with `imports`.
        """
        return usage.usage(self._scope, since, until, by, imports, catch_up)

    def now(self) -> datetime:
        """The time by this ledger's `clock`, which is the one that leases end by."""
        return self._scope.now()

    def tool_calls(
        self,
        *,
        name: str | None = None,
        since: datetime | date | str | None = None,
        until: datetime | date | str | None = None,
        limit: int | None = 50,
        cursor: str | None = None,
        catch_up: bool = True,
    ) -> Page[ToolCallInfo]:
        """The tool calls made from `since` to just before `until`, newest first."""
        return usage.tool_calls(
            self._scope,
            name=name,
            since=since,
            until=until,
            limit=limit,
            cursor=cursor,
            catch_up=catch_up,
        )

    def context_sizes(
        self, id: str, *, start: int | None = None, before: int | None = None
    ) -> list[ContextPoint]:
        """The live context's size at version `start`, and at each change `before` another."""
        return sizes_between(self._scope, id, start, before)

    def request(self, id: str, number: int) -> dict[str, Any]:
        """The JSON arguments that `send` received in that attempt, checked against its digest."""
        return replay.request(self._scope, id, number)

    def diff(self, before: Replay | str, after: Replay | str) -> Diff:
        """Compare two replays or handles. An id stands for that session's latest version."""
        old, new = (s if isinstance(s, Replay) else self.replay(s) for s in (before, after))
        return diff.diff(old, new)

    def events(
        self,
        *,
        session_id: str | None = None,
        type: str | Iterable[str] | None = None,
        actor: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[Recorded]:
        """Verified events, oldest first. A fork's are its own, without those that it inherits.

        One damaged session raises. Across sessions, damage is logged and left out.

        With no `session_id`, it scans the tenant's events.
        """
        return audit.events(
            self._scope,
            session_id=session_id,
            type=type,
            actor=actor,
            since=since,
            until=until,
            limit=limit,
            cursor=cursor,
        )

    def event(self, id: str, version: int) -> Recorded:
        """The verified event at a version of a session's history, even one that a fork inherits."""
        return audit.event(self._scope, id, version)

    def caption(self, event: Recorded) -> Caption:
        """An event in words, as `turnledger events` and the viewer show it."""
        return caption(event, self._features.caption(event))

    def sessions(
        self,
        *,
        user: str | None = None,
        status: str | Iterable[str] | None = None,
        labels: Labels | None = None,
        parent: str | None = None,
        prefix: str | None = None,
        idle_for: timedelta | float | None = None,
        limit: int | None = 50,
        cursor: str | None = None,
        catch_up: bool = True,
    ) -> Page[SessionInfo]:
        """The catalog, most recently changed first. A label given with no value matches any."""
        return catalog.sessions(
            self._scope,
            user=user,
            status=status,
            labels=labels,
            parent=parent,
            prefix=prefix,
            idle_for=idle_for,
            limit=limit,
            cursor=cursor,
            catch_up=catch_up,
        )

    def info(self, id: str) -> SessionInfo:
        """One session's row of the catalog."""
        return catalog.info(self._scope, id)

    def transcript(
        self,
        id: str,
        *,
        start: int | None = None,
        version: int | None = None,
        before: int | None = None,
        last: int | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        catch_up: bool = True,
    ) -> Page[TranscriptEntry]:
        """The history from `start`, as it stood at `version`, with what each edit replaced.

        It stops short of the version `before`. With that and no `start`, pages go back from there.
        `last` gives that many of the newest entries, and a cursor that leads further back.
        """
        return transcript.transcript(
            self._scope,
            id,
            start=start,
            version=version,
            before=before,
            last=last,
            limit=limit,
            cursor=cursor,
            catch_up=catch_up,
        )

    def markdown(self, id: str) -> str:
        """The transcript as a document."""
        entries = self.transcript(id)
        return to_markdown(self.info(id), entries)

    def html(self, id: str) -> str:
        """The transcript as one self-contained page. It needs the `web` extra."""
        from turnledger.web.app import page

        return page(self, id)

    def search(
        self,
        query: str,
        *,
        user: str | None = None,
        session_id: str | None = None,
        labels: Labels | None = None,
        role: str | Iterable[str] | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        limit: int = 10,
        neighbours: int = 0,
        catch_up: bool = True,
    ) -> Hits:
        """Find what users and assistants said, the calls made and recorded facts.

        Any string is a valid query. Its words need not all match, and the best hits come first.
        Each hit brings up to `neighbours` messages from either side of it.
        """
        hits = search.search(
            self._scope,
            query,
            user=user,
            session_id=session_id,
            labels=labels,
            role=role,
            since=since,
            until=until,
            limit=limit,
            neighbours=neighbours,
            catch_up=catch_up,
        )
        left_out = damage.unsearched(self._scope, user, labels, catch_up)
        return Hits(hits, (id for id in left_out if session_id in (None, id)))

    def knowledge(
        self,
        *,
        user: str | None = None,
        kind: str | Iterable[str] | None = None,
        area: str | None = None,
        key: str | None = None,
        superseded: bool = False,
    ) -> list[Knowledge]:
        """What a user's sessions recorded, with what is shared, consolidated and oldest first."""
        return knowledge.knowledge(
            self._scope, user=user, kind=kind, area=area, key=key, superseded=superseded
        )

    def briefing(
        self,
        *,
        user: str | None = None,
        routine: str | None = None,
        query: str | None = None,
        budget: int = 1000,
        labels: Labels | None = None,
        work: str | None = None,
        session_id: str | None = None,
    ) -> Briefing:
        """What a new session should know, within `budget` tokens. It is empty if nothing applies.

        A `routine` is the sessions with that value for the label `routine`. With a `session_id`,
        that session's own note and knowledge come first. With no `user`, it draws only on what is
        shared or has no owner, whatever else selects it.
        """
        named = None if work is None else partial(shared_work.lines_of, self._scope, work)
        return briefing.briefing(
            self._scope,
            self._features.without(shared_work.SharedWork) if named else self._features,
            user=user,
            routine=routine,
            labels=labels,
            query=query,
            lead=named,
            session_id=session_id,
            budget=budget,
        )

    def notes(
        self, folder: str | PathLike[str], *, user: str | None = None, force: bool = False
    ) -> NotesReport:
        """Write the Markdown tree. Only with `force` does a page that a person edited give way.

        `index.md` links to `sessions/`, `daily/` (by UTC day), `memory/` (by area), `decisions/`,
        `artifacts.md`, and works' `drafts/`, `plans/` and `notepads/`. The same log gives the same
        bytes. Pages that no longer apply are removed, and other files are never touched.
        """
        return notes.write(self._scope, folder, user, force)

    def import_file(
        self,
        path: str | PathLike[str],
        *,
        user: str | None = None,
        public_key: str | PathLike[str] | bytes | None = None,
    ) -> list[Imported]:
        """Store each conversation of a file or an export, once.

        A coding agent's file gives its main session first, and only what is new is added.
        With `public_key`, the file must be an export that was signed by that key.

        It reads Claude Code and Codex sessions, OpenAI Chat and Anthropic messages, event lines,
        SWE-agent and tau-bench runs, and databases of the OpenAI Agents SDK. A bad file raises
        `InvalidTranscript`, and writes nothing.
        """
        from turnledger.features.importer import files  # Most programs never load the many readers.

        return files.import_file(self._scope, Path(path), user, public_key)

    def export(
        self,
        *,
        session_id: str | None = None,
        user: str | None = None,
        work: str | None = None,
        aggregate: tuple[type[Aggregate], str] | None = None,
        readable: bool = False,
        sign: str | PathLike[str] | bytes | None = None,
    ) -> Iterator[bytes]:
        """The lines of a file that `import_file` restores, hashes and all.

        It holds a session with what it inherits from, one work or aggregate, or all that erasing
        a user would remove. A user's can instead be `readable`: the pieces of one JSON document.
        `sign` is an Ed25519 private key, whose public half `verify_export` takes.

        A user's export also has excerpts of other streams, made from their text or naming them as
        the actor, which `import_file` passes over. No export carries preservations.
        """
        from turnledger.operations import export

        kind, id = aggregates.chosen(None, session_id, (Work, work), aggregate)
        if readable and user is None:
            raise InvalidArgument("A readable export is of a user. For a session, use markdown.")
        if readable and sign is not None:
            raise InvalidArgument("A readable export has no hashes to sign. Sign the record.")
        record = export.export(self._scope, id, user, kind, sign)
        if readable and user is not None:
            return user_data.readable(record, self.tenant, user, self._scope.now())
        return record

    def follow(
        self,
        *,
        after: str | None = None,
        all_tenants: bool = False,
        timeout: float | None = None,
        on_damage: Callable[[Problem], object] | None = None,
    ) -> Iterator[Recorded]:
        """Every event past a `cursor`, or "now", then new ones until none has come for `timeout`.

        A damaged stream is skipped, and `on_damage` is told. Raises `LogRewound` if the log no
        longer has the event at the cursor.
        """
        tail = LogTail(self._scope, cursor_from(after), all_tenants)
        return follow(Follower(tail, timeout, on_damage))

    def verify(
        self,
        *,
        session_id: str | None = None,
        anchor: str | PathLike[str] | bytes | None = None,
        save_anchor: str | PathLike[str] | bool | None = None,
        sign: str | PathLike[str] | bytes | None = None,
        public_key: str | PathLike[str] | bytes | None = None,
        all_tenants: bool = False,
    ) -> Report:
        """Check every event of this tenant, of `all_tenants`, or of one session's history.

        If all is well, `save_anchor` writes each stream's head to a file, or with True only to the
        report. Checking against that `anchor` later catches a log that was rewritten with fresh
        hashes. `sign` signs the new anchor, and `public_key` demands that of the old one.

        Damage to what tenants share, such as the journal of erasures or a JSONL store's order file,
        may show only with `all_tenants`.
        """
        anchoring = Anchoring(self._scope, all_tenants, anchor, public_key, save_anchor, sign)
        return verify.verify(self._scope, session_id, anchoring, all_tenants=all_tenants)

    def last_verification(self) -> Verification | None:
        """When any process last verified this whole tenant. It is kept with the views."""
        return damage.last_verification(self._scope)

    def recover(self, id: str, *, salvage: bool = False, new_id: str | None = None) -> Recovery:
        """Explain a quarantine. With `salvage`, fork the sound part into a new session."""
        return verify.recover(self._scope, id, salvage, new_id)

    def erase(
        self,
        *,
        session_id: str | Unset = UNSET,
        work: str | Unset = UNSET,
        aggregate: tuple[type[Aggregate], str] | Unset = UNSET,
        versions: Iterable[int] | Unset = UNSET,
        user: str | Unset = UNSET,
        before: datetime | str | Unset = UNSET,
        idle_for: timedelta | float | Unset = UNSET,
        tenant: str | Unset = UNSET,
        reason: str = "",
        dry_run: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Erasure:
        """Remove content for good, with all that was made from it. The log still verifies.

        Selectors narrow one another, and one that is empty or None is refused. `reason` is kept,
        so put no personal data in it. `tenant` must be this ledger's, and takes all that it has.

        A sweep, by `before` or `idle_for`, passes over what is preserved, where any other erasure
        raises `Preserved`. It tells `progress` how many idle streams are done, and of how many.
        """
        kind, id = aggregates.chosen(UNSET, session_id, (Work, work), aggregate)
        erased = erase.erase(
            self._scope,
            kind=kind,
            session_id=id,
            versions=versions,
            user=user,
            before=before,
            reason=reason,
            dry_run=dry_run,
            idle_for=idle_for,
            tenant=tenant,
            ties={values.WORK: Work.kind, HANDOFF_FROM: SESSION},
            progress=progress,
        )
        self._scope.log.cache.heed(self._scope.log.feed.erasures())
        return erased

    def export_erasures(self, *, all_tenants: bool = False) -> bytes:
        """A file that lists all that has been erased, with no content. Keep it with backups."""
        return b"".join(erasure_list.export(self._scope, all_tenants))

    def apply_erasures(
        self,
        path: str | PathLike[str],
        *,
        all_tenants: bool = False,
        reason: str = "",
        dry_run: bool = False,
    ) -> Erasure:
        """Erase again what such a file lists, as after a restore. It can be repeated."""
        erased = erasure_list.apply(self._scope, Path(path), reason, all_tenants, dry_run)
        self._scope.log.cache.heed(self._scope.log.feed.erasures())
        return erased

    def preserve(
        self,
        *,
        user: str | None = None,
        session_id: str | None = None,
        work: str | None = None,
        everything: bool = False,
        reason: str,
    ) -> Preservation:
        """Keep one scope, and all that is later added to it, from every erasure until `release`.

        An erasure that has already begun is finished first. If that took the very session or work
        that is named, this raises `SessionErased`.
        """
        kind, id = aggregates.chosen(None, session_id, (Work, work))
        return preserve.preserve(
            self._scope, user=user, kind=kind, id=id, everything=everything, reason=reason
        )

    def preservations(
        self, *, session_id: str | None = None, released: bool = False
    ) -> list[Preservation]:
        """Those in force, oldest first: all, with the `released` too, or those on one session."""
        return preserve.preservations(self._scope, session_id=session_id, released=released)

    def release(self, id: str, *, reason: str) -> Preservation:
        """End a preservation. That erases nothing, and releasing it again changes nothing."""
        return preserve.release(self._scope, id, reason)

    def copy_to(
        self,
        destination: "Ledger",
        *,
        all_tenants: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Copied:
        """Copy what another store lacks, with the same hashes, and verify it. It can be rerun.

        `progress` is given the position reached and the last one.
        """
        if not isinstance(destination, Ledger):
            raise InvalidArgument("The destination is a Ledger. Open one with Ledger(url).")
        sees = self._scope.visible(all_tenants)
        store, settle = self._scope.log.store, partial(eraser.settle, self._scope)
        copied = copying.copy(store, destination._scope, sees, settle=settle, progress=progress)
        damage.look_into(self._scope, copied.damaged)
        return copied

    def rebuild(self, view: str | None = None) -> list[ViewStatus]:
        """Build every view, or the one named, afresh from the log. Views hold all tenants."""
        return verify.rebuild(self._scope, view)

    def views(self) -> list[ViewStatus]:
        """How far each view has read, without bringing it up to date."""
        return health.views(self._scope)

    def project(self) -> list[ViewStatus]:
        """Bring every view up to date. One that fails has an `error`, and holds up no other."""
        return health.project(self._scope)

    def migrate(self, *, check: bool = False) -> list[str]:
        """Make the views' missing tables, or with `check` only look. Return those views' names."""
        runner = self._scope.runner
        return runner.unmigrated() if check else runner.migrate()

    def health(self) -> Health:
        """The schema, the head, each view's lag and unfinished erasures. No view is caught up."""
        return health.health(self._scope)

    def query(
        self, projection: Projection, read: Callable[[Connection], T], *, catch_up: bool = True
    ) -> T:
        """Read a team's own view in one transaction. Its tables hold the rows of every tenant."""
        runner = self._scope.runner
        return runner.query(runner.named(getattr(projection, "name", "")), read, catch_up=catch_up)

    def aggregate(
        self, aggregate: type[A], id: str, *, user: str | None = None
    ) -> AggregateHandle[A]:
        """Open one of a team's own aggregates. It is the tenant's unless its class is `ownable`."""
        return AggregateHandle(self._scope, aggregate, id, user)

    def aggregates(self, aggregate: type[Aggregate], *, user: str | None = None) -> list[str]:
        """The ids of those of this class that have an event, in order."""
        return aggregates.ids(self._scope, aggregate, user)

    def work(self, name: str, *, user: str | None = None) -> WorkHandle:
        """Open work that spans sessions. Nothing is written until its first command.

        A new one will belong to `user`, or to this ledger's user, and others' are not found.
        """
        return WorkHandle(self._scope, self._features, name, user)

    def works(self, *, user: str | None = None) -> list[WorkInfo]:
        """Every work with its progress, by name. It reads each of them."""
        return works(self._scope, user)

    def _scoped(self, scope: Scope) -> Self:
        ledger = copy.copy(self)
        ledger._scope = scope
        return ledger
