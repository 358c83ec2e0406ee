"""What one `verify` does with anchors: it checks an old one, and takes and signs a new one."""

from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path

import msgspec

from turnledger.core.scope import Scope
from turnledger_domain.errors import InvalidArgument, StoreError
from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record import anchors
from turnledger_infrastructure.record.signatures import Checker, Given, Signer
from turnledger_infrastructure.stores.base import Head
from turnledger_projections.runner.positions import Breach


class Anchoring:
    """`begin` comes before the log is read, so that a mistake does not wait for a long pass."""

    def __init__(
        self,
        scope: Scope,
        all_tenants: bool,
        anchor: Given | None,
        public_key: Given | None,
        save: str | PathLike[str] | bool | None,
        sign: Given | None,
    ) -> None:
        if public_key is not None and anchor is None:
            raise InvalidArgument("A public key checks an anchor's signature. Give the anchor too.")
        self._takes = save not in (None, False)
        if sign is not None and not self._takes:
            raise InvalidArgument("It is a new anchor that is signed. Say where to save it too.")
        if not isinstance(anchor, str | PathLike | bytes | None):
            raise InvalidArgument("An anchor is a file's path, or the bytes of `Report.anchor`.")
        self._scope, self._all_tenants, self._given = scope, all_tenants, anchor
        self._path = None if save is None or isinstance(save, bool) else Path(save)
        self._signer = None if sign is None else Signer(sign)
        self._checker = None if public_key is None else Checker(public_key)
        self._old: anchors.Loaded | None = None
        self._new: anchors.Anchor | None = None
        self.unproven: Problem | None = None

    def begin(self, session_id: str | None) -> None:
        scope = self._scope
        is_narrow = session_id is not None or scope.user is not None
        if is_narrow and (self._given is not None or self._takes):
            raise InvalidArgument("An anchor covers whole tenants, not one session or user.")
        if self._given is not None:
            old = anchors.load(self._given)
            if self._checker:
                self.unproven = self._checker.problem("anchor", old.fields, ())
            if not self.unproven:
                anchors.require_of(scope.tenant, old)
                self._old = old
        if self._path:
            anchors.require_replaceable(self._path, scope.tenant, self._all_tenants)
        if self._takes:
            # The heads are read first, so that the new anchor vouches for nothing unverified.
            self._new = anchors.take(scope.log.store, None if self._all_tenants else scope.tenant)

    def problems(self, wanted: Callable[[StreamId], bool]) -> tuple[list[Problem], list[Problem]]:
        """What this anchor shows, and what an earlier one showed of streams that this one lacks.

        The log alone looks sound, so the views remember the second kind. It is only a doubt,
        because that anchor may have been the wrong one, and an anchor that agrees removes it.
        """
        store, runner = self._scope.log.store, self._scope.runner
        found = list(anchors.check(store, self._old.anchor, wanted)) if self._old else []
        heads = self._old.anchor.heads if self._old else {}
        new = {
            p.stream.name: Breach(*heads[p.stream.name], p.version or 1) for p in found if p.stream
        }
        known = dict[str, Head]()
        with suppress(StoreError):
            known = {
                name: Head(breach.version, breach.hash)
                for name, breach in sorted(runner.breaches().items())
                if (stream := StreamId.parse(name)) and wanted(stream)
            }
        due = {name: head for name, head in known.items() if name not in heads}
        doubts = list(anchors.check_again(store, due, wanted))
        mended = known.keys() - {problem.stream.name for problem in doubts if problem.stream}
        with suppress(StoreError):
            runner.note_breaches(dict.fromkeys(mended) | new)
        return found, doubts

    def warnings(self) -> list[str]:
        """What the old anchor did not prove, though someone might think so."""
        if self._old is None:
            return []
        (anchor, fields, _), tenant, found = self._old, self._scope.tenant, []
        if "signature" in fields and not self._checker:
            found.append("The anchor's signature was not checked. Give the public key.")
        if not self._all_tenants and anchor.reaches_beyond(tenant):
            found.append(f"The anchor covers every tenant, and only {tenant} was checked.")
        if self._all_tenants and anchor.tenant and set(self._scope.tenants()) - {tenant}:
            found.append(f"The anchor covers only tenant {tenant}. Save one of every tenant.")
        return found

    def issue(self) -> bytes | None:
        """The new anchor, if one was asked for. Call it only when all is well."""
        if self._new is None:
            return None
        self._scope.log.store.confirm()  # A failover must not take away what it vouches for.
        if self._signer:
            value = self._signer.signed(self._new, (), self._scope.now())
        else:
            value = msgspec.json.encode(self._new) + b"\n"
        if self._path:
            anchors.save(value, self._path)
        return value
