"""The Markdown tree."""

import re
import shutil
from datetime import UTC, datetime

import pytest
from markdown_it import MarkdownIt

from support.conversation import assistant, result, spoil, user
from turnledger import InvalidArgument, Ledger, ToolCall
from turnledger.extend import page_name

HOSTILE = "# Title\n- [x] [link](http://x.example) <script>\x1b[31m\x00 ../../up\n===\n```"
NOTE = "sessions/2026-03-01-move-billing-chat-42.md"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "notes"


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def busy(ledger):
    session = ledger.create("chat-42", user="alice")
    write = assistant(tool_calls=[ToolCall("c1", "write", '{"path":"/srv/schema.sql"}')])
    session.append(user("Move billing!"), write, result("c1"))
    session.checkpoint(state="Halfway", in_progress=["Copy rows"], log="Schema written")
    decision = session.remember("Use PostgreSQL", kind="decision", area="Billing", why="Locks")
    session.remember("The report", kind="artifact", path="/srv/q3.pdf")
    session.end()
    return f"decisions/2026-03-01-use-postgresql-{decision.id}.md"


def test_each_item_goes_to_its_home_and_the_index_links_to_every_page(ledger, folder):
    decision = busy(ledger)
    assert ledger.notes(folder).ok
    files = {name: text.decode() for name, text in tree(folder).items()}
    homes = {
        NOTE: ["Halfway", "Copy rows", "2026-03-01 14:00 UTC: Schema written"],
        "daily/2026-03-01.md": ["Move billing!", "Schema written", "Use PostgreSQL"],
        "memory/billing.md": ["Use PostgreSQL", "session chat-42 of alice, version 6"],
        "memory/general.md": ["The report"],
        decision: ["Use PostgreSQL", "Locks"],
        "artifacts.md": ["/srv/q3.pdf", "/srv/schema.sql"],
    }
    assert (
        set(re.findall(r"\]\((.*)\)", files["index.md"])) == set(files) - {"index.md"} == set(homes)
    )
    assert all(part in files[name] for name, parts in homes.items() for part in parts)
    assert all(text.startswith("<!-- Generated") for text in files.values())


def test_the_tree_is_rebuilt_byte_for_byte_from_any_copy_of_the_log(ledger, folder, clock):
    busy(ledger)
    ledger.notes(folder)
    before = tree(folder)
    clock.advance(86_400 * 3)
    ledger.rebuild()
    assert sorted(ledger.notes(folder).unchanged) == sorted(before)
    shutil.rmtree(folder)
    with Ledger("memory://") as copy:
        ledger.copy_to(copy)
        copy.notes(folder)
    assert tree(folder) == before


def test_what_was_erased_is_removed_and_other_files_are_not_touched(ledger, folder):
    busy(ledger)
    ledger.notes(folder)
    mine = {"sessions/mine.md": b"Mine", "sessions/copy.md": (folder / NOTE).read_bytes(), "a": b""}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    ledger.erase(session_id="chat-42", versions=[2])
    assert NOTE in ledger.notes(folder).removed
    assert [name for name, text in tree(folder).items() if b"Move bill" in text] == [
        "sessions/copy.md"
    ]
    ledger.erase(user="alice")
    assert ledger.notes(folder, force=True).ok
    assert {name: text for name, text in tree(folder).items() if name != "index.md"} == mine


@pytest.mark.every_store
def test_tenants_and_users_get_only_their_own_pages(ledger, folder, tmp_path):
    busy(ledger)
    ledger.notes(folder)
    before = tree(folder)
    assert ledger.for_tenant("other").notes(folder, force=True).foreign == ["index.md"]
    assert tree(folder) == before
    assert ledger.for_user("bob").notes(tmp_path / "bob").written == ["index.md"]
    assert ledger.notes(tmp_path / "carol", user="carol").written == ["index.md"]


def test_an_edited_page_is_reported_and_kept_until_it_is_forced(on_disk, folder, cli):
    busy(on_disk)
    assert cli("notes", folder).status == 0
    generated = (folder / NOTE).read_bytes()
    (folder / NOTE).write_bytes(generated.replace(b"\n", b"\r\n"))
    assert cli("notes", folder).status == 0
    for edited in (generated + b"My thoughts\n", b"---\ntags: x\n---\n" + generated):
        (folder / NOTE).write_bytes(edited)
        ran = cli("notes", folder)
        assert (ran.status, (folder / NOTE).read_bytes()) == (1, edited) and NOTE in ran.err
    assert cli("notes", folder, "--force", "--json").json["written"] == [NOTE]
    assert (folder / NOTE).read_bytes() == generated


def test_nothing_is_written_through_a_link_or_over_a_strangers_file(on_disk, folder, tmp_path):
    busy(on_disk)
    (tmp_path / "elsewhere").mkdir()
    folder.mkdir()
    (folder / "sessions").symlink_to(tmp_path / "elsewhere")
    (folder / "index.md").write_text("My index")
    (folder / "daily").write_text("A file")
    assert on_disk.notes(folder, force=True).foreign == ["daily/2026-03-01.md", "index.md", NOTE]
    assert tree(tmp_path / "elsewhere") == {} and (folder / "index.md").read_text() == "My index"
    with pytest.raises(InvalidArgument, match="not a folder"):
        on_disk.notes(folder / "index.md")


def test_stored_text_stays_text_in_pages_and_in_paths(on_disk, folder):
    for id in (HOSTILE, "Twin", "twin", "é" * 256):
        session = on_disk.create(id, user=HOSTILE, title=HOSTILE, history=[user(HOSTILE)])
        lists = dict.fromkeys(("completed", "blockers", "load"), (HOSTILE, "1. one", "- two"))
        session.checkpoint(**lists, state=HOSTILE, log=HOSTILE)
        session.remember(HOSTILE, kind="decision", area=id, why=HOSTILE, key=HOSTILE)
        session.remember(id, kind="artifact", area="con", path="/" + HOSTILE)
        session.end()
    assert on_disk.notes(folder).ok
    files = tree(folder)
    assert len({name.lower() for name in files if name.startswith("sessions/")}) == 4
    assert all(name.count("/") <= 1 and name.isprintable() for name in files)
    for name, content in files.items():
        html = MarkdownIt().render(content.decode().partition("\n")[2])
        assert not re.search(r'<script|href="http|<ol|\x1b|\x00', html), name
        assert html.count("<h1>") == 1 and "<li>\n<ul>" not in html, name


def test_a_damaged_session_is_named_and_left_out(on_disk, folder, path, cli):
    busy(on_disk)
    on_disk.create("sound").checkpoint(state="Fine")
    spoil(path, "stream LIKE '%/chat-42' AND topic = 'turnledger.checkpointed'")
    ran = cli("notes", folder)
    assert ran.status == 4 and "chat-42 is damaged" in ran.err
    assert sorted(tree(folder)) == ["index.md", "sessions/2026-03-01-untitled-sound.md"]


def test_the_daily_log_goes_by_when_things_were_said_and_lists_a_file_once(on_disk, folder):
    edit = assistant(tool_calls=[ToolCall("c", "edit", '{"path":"/a.py"}')]), result("c")
    said = user("Long ago", sent_at=datetime(2020, 1, 2, tzinfo=UTC))
    on_disk.create(history=[said, *edit, *edit]).archive()
    on_disk.notes(folder)
    assert "> Long ago" in (folder / "daily/2020-01-02.md").read_text()
    assert (folder / "daily/2026-03-01.md").read_text().count("/a.py") == 1


def test_a_page_that_a_killed_run_left_half_written_is_removed(on_disk, folder, monkeypatch):
    busy(on_disk)
    with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
        killed.setattr("pathlib.Path.replace", lambda *_: 1 / 0)
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        on_disk.notes(folder)
    assert tree(folder)
    on_disk.erase(user="alice")
    assert on_disk.notes(folder).ok and list(tree(folder)) == ["index.md"]


def test_the_notes_of_a_handoff_name_each_other_and_the_index_tells_them_apart(on_disk, folder):
    session = on_disk.create("old", title="Job")
    session.checkpoint(state="Going")
    session.handoff("new")
    on_disk.notes(folder)
    assert "to session new" in (folder / "sessions/2026-03-01-job-old.md").read_text()
    assert "from session old" in (folder / "sessions/2026-03-01-job-new.md").read_text()
    assert "): sessions/2026-03-01-job-new.md" in (folder / "index.md").read_text()


def test_a_long_title_is_cut_between_words(on_disk, folder):
    title = "Never drop a table. Move billing to the new cluster."
    on_disk.create("s", title=title).checkpoint(state="Begun")
    name = "sessions/2026-03-01-never-drop-a-table-move-billing-to-the-s.md"
    assert name in on_disk.notes(folder).written


def test_a_work_and_an_area_and_a_session_get_their_file_names_by_one_rule(on_disk, folder):
    for name in ("rate-limits", "rate limits", "con", "名" * 256):
        on_disk.work(name).draft("scope", "All of it")
        session = on_disk.create(name, title="名" * 100)
        session.checkpoint(state="Begun")
        session.remember(name, area=name.upper())
        written = on_disk.notes(folder).written
        stem = page_name(name)
        assert {f"drafts/{stem}.md", f"memory/{stem}.md"} <= set(written)
        assert any(
            path.startswith("sessions/") and path.endswith(f"-{stem}.md") for path in written
        )
    assert page_name("rate-limits") == "rate-limits"
    assert page_name("Rate limits").startswith("rate-limits_")


@pytest.mark.parametrize(("one", "other"), [("a", "a-b"), ("™", "tm-b"), ("Maße", "Masse b")])
def test_titles_and_ids_that_run_together_get_their_own_pages_even_if_case_is_ignored(
    on_disk, folder, one, other
):
    on_disk.create("b-c", title=one).checkpoint(state="One")
    on_disk.create("c", title=other).checkpoint(state="Two")
    written = on_disk.notes(folder).written
    assert len({path.casefold() for path in written if path.startswith("sessions/")}) == 2
