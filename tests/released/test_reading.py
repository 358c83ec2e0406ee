"""A store from any release gives the answers that it gave then. If not, mend the source."""

import json

import pytest

from released import answers, stores
from released.stories.erasures import SECRET
from turnledger import Ledger
from turnledger_infrastructure.formats import REVISION


def as_first_counted(answer):
    """The first release left tokens out of a session's row, and plain replies out of its calls."""
    if isinstance(answer, list):
        calls = [a for a in answer if isinstance(a, dict) and a.get("$") == "ModelCall"]
        return [a for a in answer if a not in calls or "number" in a or "versions" not in a]
    if isinstance(answer, dict) and answer.get("$") == "SessionInfo":
        return {name: value for name, value in answer.items() if not name.endswith("tokens")}
    return answer


def assert_as_recorded(recorded, ask, ledger):
    then, now = recorded[ask.__name__], answers.as_json(dict(ask(ledger)), recorded["fields"])
    for question, answer in then.items():
        # A new revision may render a context anew. Old requests must replay all the same.
        if ": rendering for " not in question or recorded["rendering"]["revision"] == REVISION:
            assert as_first_counted(now[question]) == as_first_counted(answer), question


def test_it_verifies_against_its_anchor_and_is_followed_from_its_cursor(
    old, release, kind, recorded
):
    reports = [old.verify(anchor=release / kind / "anchor.json"), old.for_tenant("globex").verify()]
    assert [(report.problems, report.warnings) for report in reports] == [([], [])] * 2
    assert old.health().ok
    followed = old.follow(after=recorded["follow"]["cursor"], timeout=0)
    assert [event.hash.hex() for event in followed] == recorded["follow"]["then"]


@pytest.mark.long
def test_its_sessions_read_as_they_did_and_its_model_calls_replay(old, recorded):
    assert_as_recorded(recorded, answers.from_the_log, old)


@pytest.mark.long
def test_its_views_answer_as_they_did_when_found_and_when_rebuilt(old, recorded):
    assert_as_recorded(recorded, answers.from_the_views, old)
    assert not any(view.error for view in old.rebuild())
    assert_as_recorded(recorded, answers.from_the_views, old)


def test_its_usage_is_counted_and_every_figure_agrees(old):
    rows = {row.session: row for row in old.usage(by="session", imports=True)}
    assert (rows["calls-anthropic"].total, rows["calls-anthropic"].output_tokens) == (294, 34)
    for info in old.sessions(limit=None):
        own = [call for call in old.calls(info.id) if call.session_id == info.id]
        tokens = sum(call.usage.total for call in own if call.usage)
        row = rows.get(info.id)
        assert (row.total if row else 0) == info.tokens == tokens, info.id
    by_purpose = old.usage(by=("session", "purpose"), imports=True)
    assert {r.purpose for r in by_purpose if r.session == "claude-code"} == {"import"}
    assert "claude-code" not in {r.session for r in old.usage(by="session")}


def test_each_adapter_gives_back_what_it_did(old, recorded):
    assert_as_recorded(recorded, answers.from_the_adapters, old)


def test_it_copies_to_a_new_store_with_its_hashes(old, release, kind, url):
    with Ledger(url, tenant="acme") as new:
        assert old.copy_to(new, all_tenants=True).ok
        assert new.verify(anchor=release / kind / "anchor.json").ok
        assert SECRET not in repr(list(new.follow(all_tenants=True, timeout=0)))


@pytest.mark.parametrize("id", ["retry-again", "redacted"])
def test_an_export_is_restored_with_its_hashes(release, url, id):
    file, recorded = release / "exports" / f"{id}.jsonl", stores.recorded(release, "sqlite")
    with stores.open_later(url) as new:
        assert id in [imported.id for imported in new.import_file(file)]
        assert new.verify().ok
        now = answers.as_json(dict(answers.of_a_session(new, id)), recorded["fields"])
        for question in ("facts", "history", "context", "model calls"):
            then = recorded["from_the_log"][f"acme/{id}: {question}"]
            assert as_first_counted(now[question]) == as_first_counted(then)
        heads = json.loads(file.read_bytes().partition(b"\n")[0])["heads"]
        again = json.loads(next(new.export(session_id=id)))["heads"]
        # A fork's parents stop at the fork, where the first release gave them whole.
        own = f"acme/session/{id}"
        assert (again.keys(), again[own]) == (heads.keys(), heads[own])
