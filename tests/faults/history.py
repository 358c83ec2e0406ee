"""Holds what the workers were told against the log that they left, and names each broken rule."""

from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import accumulate, pairwise
from math import inf

from faults.mixed_load import SESSIONS, TENANTS, text_of
from turnledger import Ledger
from turnledger_infrastructure.stores.opening import open_store

# A handle may have read a commit that was never acknowledged, and that a failover then lost.
_OF_WRITES = {"conflict", "session_busy", "session_erased", "session_not_found", "log_rewound"}
_EXPECTED_ERRORS = {
    "append": _OF_WRITES,
    "turn": _OF_WRITES,
    "erase": {"session_erased", "session_not_found"},
}


def faults_in(url, operations):
    """Examples, by the name of the rule that they break."""
    faults = defaultdict(list)
    # By then every lease has lapsed, so no status changes between two readings.
    later = datetime.now(UTC) + timedelta(days=1)
    with (
        Ledger(url, clock=lambda: later) as ledger,
        closing(open_store(url, create=False)) as store,
    ):
        history = History(operations, list(ledger.follow(all_tenants=True, timeout=0)))
        checks = [history.errors(), history.writes(), history.order(), history.reads()]
        for check in [*checks, history.remains(store), _soundness(ledger)]:
            for rule, example in check:
                faults[rule].append(example)
    return {rule: examples[:3] for rule, examples in faults.items()}


def _soundness(ledger):
    for problem in ledger.verify(all_tenants=True).problems:
        yield "damaged", str(problem)
    before = _views(ledger)
    ledger.rebuild()
    for question, answer in _views(ledger).items():
        if before.get(question) != answer:
            yield "view differs from its rebuild", (question, before.get(question), answer)


def _views(ledger):
    answers = {}
    for name in TENANTS:
        tenant = ledger.for_tenant(name)
        answers[name] = list(tenant.sessions())
        for id in SESSIONS:
            answers[name, "search", id] = tenant.search(id, limit=1000)
        for info in tenant.sessions(status=["active", "interrupted"]):
            answers[name, "transcript", info.id] = list(tenant.transcript(info.id))
    return answers


def _place(op):
    return op["tenant"], op["session"]


class History:
    def __init__(self, operations, log):
        self._operations, self._log = operations, log
        self._answered = [op for op in operations if "answer" in op]
        self._written = [op for op in self._answered if op["texts"]]
        self._author = {text: op for op in operations for text in op["texts"]}
        self._at = {(event.stream.name, event.version): event for event in log}
        self._erasures = defaultdict(list)
        for op in operations:
            if op["kind"] == "erase":
                self._erasures[_place(op)].append(op)

    def _may_be_erased(self, write, by=inf):
        """An erasure that was cut short is finished by whoever comes next, at any later time."""
        return any(
            erasure["start"] < by and ("answer" not in erasure or erasure["end"] > write["start"])
            for erasure in self._erasures[_place(write)]
        )

    def _must_be_erased(self, write, by=inf):
        return "answer" in write and any(
            "answer" in erasure and write["end"] < erasure["start"] and erasure["end"] < by
            for erasure in self._erasures[_place(write)]
        )

    def _events_of(self, write):
        answer = write["answer"]
        return [self._at.get((answer["stream"], version)) for version in answer["versions"]]

    def errors(self):
        for op in self._operations:
            expected = {None, "store_error", *_EXPECTED_ERRORS.get(op["kind"], ())}
            if op["texts"] and self._may_be_erased(op):
                expected.add("key_reused")  # A retry must not bring back what was erased meanwhile.
            if op.get("error") not in expected:
                yield "unexpected error", op

    def writes(self):
        said = [(text, event) for event in self._log if (text := text_of(event))]
        for text, times in Counter(text for text, _ in said).items():
            if times > 1:
                yield "doubled", text
        for text, event in said:
            if (event.tenant, event.stream.id) != _place(self._author[text]):
                yield "crossed", (text, event.stream.name)
        for op in self._written:
            stored = zip(op["texts"], op["answer"]["versions"], self._events_of(op), strict=True)
            for text, version, event in stored:
                # An erasure leaves the event, and takes only its text.
                is_blank = version is None or (event and event.erased)
                is_kept = event and text_of(event) == text
                if not (is_kept or (is_blank and self._may_be_erased(op))):
                    yield "lost", op
        positions = {text: event.position for text, event in said}
        for op in self._operations:
            found = [positions[text] for text in op["texts"] if text in positions]
            whole = found and list(range(found[0], found[0] + len(op["texts"])))
            if op["kind"] == "append" and found != whole:
                yield "commit in pieces", op

    def order(self):
        streams = defaultdict(list)
        for event in self._log:
            streams[event.stream].append(event.version)
        for stream, versions in streams.items():
            if versions != list(range(1, len(versions) + 1)):
                yield "reordered", (stream.name, versions)
        # What was acknowledged before a write began comes before it, in any stream.
        placed = [(op, self._events_of(op)) for op in self._written]
        placed = sorted((p for p in placed if all(p[1])), key=lambda pair: pair[0]["end"])
        ends = [op["end"] for op, _ in placed]
        reached = [0, *accumulate((events[-1].position for _, events in placed), max)]
        for op, events in placed:
            if events[0].position <= reached[bisect_left(ends, op["start"])]:
                yield "reordered", op
            if op["kind"] == "turn" and op["answer"].get("at_once"):
                between = range(events[0].version + 1, events[1].version)
                others = (self._at.get((op["answer"]["stream"], v)) for v in between)
                if any(map(text_of, filter(None, others))):
                    yield "turn interrupted", op

    def reads(self):
        for op in self._answered:
            if op["kind"] in ("list", "search", "follow"):
                yield from getattr(self, f"_{op['kind']}")(op, op["answer"])

    def _due(self, read):
        """The writes that a read must reflect."""
        return (
            write
            for write in self._written
            if write["end"] < read["start"] and not self._may_be_erased(write, by=read["end"])
        )

    def _shown(self, read, tenant, texts):
        for text in texts:
            if tenant and self._author[text]["tenant"] != tenant:
                yield "crossed", (read["id"], text)
            if self._must_be_erased(self._author[text], by=read["start"]):
                yield "back after its erasure", (read["id"], text)

    def _list(self, op, listed):
        for id, (user, _) in listed.items():
            if user != f"{op['tenant']}-{id}":
                yield "crossed", op
            writes = (w for w in self._author.values() if _place(w) == (op["tenant"], id))
            if all(self._must_be_erased(w, op["start"]) for w in writes if w["start"] < op["end"]):
                yield "back after its erasure", op
        for write in self._due(op):
            _, version = listed.get(write["session"], (None, 0))
            if write["tenant"] == op["tenant"] and version < (write["answer"]["versions"][-1] or 0):
                yield "stale", (op, write)

    def _search(self, op, answer):
        yield from self._shown(op, op["tenant"], answer["texts"])
        write = self._author.get(answer["sought"])
        if answer["sought"] not in answer["texts"] and any(w is write for w in self._due(op)):
            yield "stale", op

    def _follow(self, op, answer):
        tenant, given = answer["of"], answer["cursors"]
        yield from self._shown(op, tenant, answer["texts"])
        after = int((answer["after"] or "0").partition(".")[0])
        rest = [e for e in self._log if e.position > after and tenant in ("", e.tenant)]
        if given != [event.cursor for event in rest[: len(given)]]:
            yield "followed wrongly", (op["id"], answer["after"])
        reached = rest[: len(given)][-1].position if given and rest else after
        for write in self._written:
            last = self._events_of(write)[-1]
            is_due = write["end"] < op["start"] and tenant in ("", write["tenant"])
            if is_due and last and last.position > reached:
                yield "stale", (op["id"], write)

    def remains(self, store):
        """What is in the rows themselves, past any reader that might hide it."""
        rows = store.select_notifications(1, 10**9)
        for one, other in pairwise([0, *(row.id for row in rows)]):
            if other != one + 1:
                yield "gap", (one, other)
        stored = b"".join(row.state for row in rows)
        for text, write in self._author.items():
            if self._must_be_erased(write) and f'"{text}"'.encode() in stored:
                yield "back after its erasure", text
