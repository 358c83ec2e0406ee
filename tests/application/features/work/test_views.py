"""The brief, the pages and the command line."""

import re
from pathlib import Path, PurePosixPath

import pytest
from markdown_it import MarkdownIt

from support.work import do, planned
from turnledger import Ledger, estimate_tokens
from turnledger.extend import Event, Fold, Source
from turnledger.features.work.briefing import brief

FORGERY = "x\n# Forged\n- [x] T9\r===\u2028```\n<b>[a](http://a.example)\x1b[31m [bold]\0"


@pytest.fixture
def rejected(in_memory):
    work = do(planned(in_memory), "T1", "T2")
    work.review("F1", approved=False, reason="an old objection")
    work.review("F1", approved=True)
    work.review("F2", approved=False, reason="a standing objection " * 20, reopen=["T1", "T2"])
    work.assign("orchestrator")
    work.start("T1", agent="builder")
    work.delegate("T1", agent="builder")
    work.note("issues", "never quoted")
    return work


def test_a_brief_carries_the_goal_tasks_agent_reviews_and_children(rejected):
    assert rejected.briefing().splitlines() == [
        "Work w (working, 0 of 2 tasks done)",
        "Goal: the goal",
        "Current agent: orchestrator",
        "Task T1 (in progress by builder): first task",
        "Task T2 (waits for T1): second task",
        "  Acceptance of T2: tests pass",
        "Reviews: F1 pending, F2 rejected",
        "Rejected by F2, reopening T1, T2:" + " a standing objection" * 20,
        "Rejected earlier by F1: an old objection",
        f"Delegated T1 to builder: session {rejected.state.delegations[0].session_id}",
    ]


@pytest.mark.parametrize("count", [estimate_tokens, len, lambda text: len(text.split())])
def test_at_any_budget_a_brief_fits_cuts_no_id_and_names_what_it_quotes(rejected, count):
    work = rejected.state
    whole, child = brief(work, 10_000, count)[0], work.delegations[0].session_id
    heads = {line.partition(": ")[0] for line in whole.splitlines()}
    held_by = {"the goal": 1, "an old": 6, "a standing": 8, "orchestrator": 9, "by builder": 10}
    held_by |= {child: 11}
    for budget in range(count(whole) + 1):
        text, sources = brief(work, budget, count)
        assert count(text) <= budget
        lines = [line for line in text.splitlines() if not line.startswith("(+")]
        assert {line.partition(": ")[0] for line in lines} <= heads
        assert (child in text) == ("Delegated" in text)
        quoted = [version for words, version in held_by.items() if words in text]
        stream = "default/turnledger.work/w"
        assert sources == ((Source(Source.of(*quoted).versions, stream),) if quoted else ())
        assert "the goal" in text or "T1" not in text
        assert "a standing" in text or "an old" not in text


def test_text_gives_way_before_any_id_and_what_is_urgent_before_neither(in_memory):
    work = in_memory.work("w")
    work.plan("goal " * 5000, tasks={f"T{n}": f"text{n} " * 200 for n in range(60)})
    work.start("T59")
    child = work.delegate("T30", agent="explore").id
    ids = work.briefing(budget=700)
    assert (len(re.findall(r"^Task T\d+ ", ids, re.M)), child in ids) == (60, True)
    short = work.briefing(budget=180)
    assert all(part in short for part in ("Goal: goal", "text59", child, "Task T0 ", "more)"))


def test_erasing_what_a_brief_quotes_erases_the_event_that_carried_it(ledger):
    class Carried(Event, frozen=True):
        event_type = "acme.carried"
        text: str
        quoted: tuple[Source, ...]

        def sources(self):
            return self.quoted

    class Carrying(Fold):
        events = (Carried,)

        def apply(self, event):
            pass

    work = planned(ledger)
    work.note("issues", "never quoted")
    ledger.create("s").execute(Carrying, lambda _: [Carried(*brief(work.state, 1000, len))])
    assert [part.id for part in ledger.erase(work="w", versions=[2]).parts] == ["w"]
    assert [part.id for part in ledger.erase(work="w", versions=[1]).parts] == ["w", "s"]
    assert brief(work.state, 1000, len)[1] == ()


def test_pages_tick_what_is_completed_and_approved(in_memory):
    work = do(planned(in_memory), "T1")
    work.cancel("T2", reason="not needed")
    work.review("F1", approved=True)
    work.draft("scope", "only the API")
    work.note("issues", "flaky")
    pages = work.pages()
    assert list(pages) == ["drafts/w.md", "plans/w.md", "notepads/w/issues.md"]
    assert re.findall(r"^- \[.*", pages["plans/w.md"], re.M) == [
        "- [x] T1: first task",
        "- [ ] T2 (cancelled): second task",
        "- [x] F1: approved",
        "- [ ] F2: pending",
    ]
    assert in_memory.work("w").pages() == pages


def test_any_name_gives_a_safe_file_of_its_own(in_memory):
    names = ["a", "A", "a.", "a ", "../a", "/a", "a/b", "a-b", "a\\b", "..", "con", "\0", "é", "名"]
    names += ["e\u0301", "x" * 256, "x" * 255]
    paths = [path for name in names for path in planned(in_memory, name).pages()]
    paths += planned(in_memory, PurePosixPath(paths[1]).stem).pages()
    assert len({path.lower() for path in paths}) == len(names) + 1
    assert all(re.fullmatch(r"plans/(?!con\.)[^\W_][\w-]{0,63}\.md", p) for p in paths)


def saying(ledger, text):
    work = ledger.acting_as(text).work(text)
    work.answer(work.draft("questions", text), text)
    work.plan(text, tasks={text: text}, acceptance={text: text}, reviewers=[f"{text}!"])
    work.revise(reason=text, tasks={"T2": text}, dependencies={"T2": [text]})
    work.cancel("T2", reason=text)
    work.delegate(text, agent=text)
    work.start(text)
    work.complete(text, evidence=text)
    work.review(f"{text}!", approved=False, reason=text, reopen=[text])
    work.note("issues", text)
    return work


@pytest.mark.parametrize("text", [FORGERY, "- [x] done", "# heading", "a\n---", "1. a", "    a"])
def test_stored_text_forges_nothing_in_a_page_or_a_brief(in_memory, text):
    def shape(page):
        tokens = MarkdownIt().parse(page)
        inline = {child.type for token in tokens for child in token.children or ()}
        assert inline <= {"text", "softbreak"}
        blocks = [t.type for t in tokens if t.type.startswith(("head", "list", "html", "hr"))]
        return blocks, re.findall(r"^\s*(#+|- \[.\])", page, re.M)

    plain, forged = saying(in_memory, "plain"), saying(in_memory, text)
    assert list(map(shape, forged.pages().values())) == list(map(shape, plain.pages().values()))
    assert len(forged.briefing().splitlines()) == len(plain.briefing().splitlines())


def test_the_command_line_lists_and_shows_progress(cli, on_disk):
    do(planned(on_disk, user="alice"), "T1")
    [row] = cli("work", "list", "--json").json
    assert (row["name"], row["user"], row["done"], row["tasks"]) == ("w", "alice", 1, 2)
    assert re.search(r"w +working +alice +1/2 +0/2 .* the goal", cli("work", "list").out)
    assert cli("work", "list", "--user", "bob", "--json").json == []
    assert "[ ] T2 (ready): second task" in cli("work", "show", "w").out
    assert cli("work", "show", "w", "--json").json["ready"] == ["T2"]
    assert cli("work", "show", "w", "--at", 2, "--json").json["ready"] == ["T1"]
    missing = cli("--tenant", "other", "work", "show", "w")
    assert (missing.status, missing.out, "no work w" in missing.err) == (1, "", True)


def test_the_command_line_ties_exports_and_erases(cli, on_disk):
    planned(on_disk)
    assert cli("new", "s", "--work", "w").status == 0
    assert on_disk.resume("s").labels == {"turnledger.work": "w"}
    assert cli("export", "--work", "w", "-o", "w.jsonl").status == 0
    assert cli("import", "w.jsonl", store="sqlite:///other.db").status == 0
    with Ledger("sqlite:///other.db") as other:
        assert [info.name for info in other.works()] == ["w"]
    assert cli("erase", "s", "--work", "w", "--yes").status == 1
    assert cli("erase", "--work", "w", "--yes").status == 0
    assert (on_disk.works(), on_disk.exists("s")) == ([], True)


def test_reading_works_creates_no_store(cli, path):
    assert [cli("work", *words).status for words in (["list"], ["show", "w"])] == [1, 1]
    assert not Path(path).exists()


def test_the_terminal_is_sent_stored_text_as_text(cli, on_disk):
    name = saying(on_disk, FORGERY).name
    for printed in (cli("work", "list").out, cli("work", "show", name).out):
        assert ("[bold]" in printed, "\x1b" in printed, "\n#" in printed) == (True, False, False)


def test_an_injected_brief_is_erased_with_its_work(on_disk):
    work, session = on_disk.work("w"), on_disk.create()
    work.plan("Find the zebra", tasks={"T1": "Look"})
    session.inject(work.briefing())
    on_disk.erase(work="w")
    assert "zebra" not in str([event.data for event in on_disk.events()])
