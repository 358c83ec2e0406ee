import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from support.conversation import calls, sql, turns, user
from support.guarding import Scripted, ask, too_long
from support.viewer import links, versions, visitor, words
from turnledger import ContextGuard, Message, SessionQuarantined, Text, create_viewer
from turnledger_infrastructure.record.mapper import RecordMapper


def test_every_link_leads_to_a_page_and_no_visit_writes(demo, client):
    fork = demo.session("demo-inquiry").fork("retry", version=20)
    fork.retract([20], reason="asked twice")
    fork.rewrite([user("Start again")], reason="a fresh start")
    fork.commit(lambda batch: batch.place([2, 5]))
    demo.erase(session_id="demo-inquiry", versions=[14])
    head, kinds, queue = demo.health().head, set(), ["/", "/search?q=recall"]
    while queue:
        response = client.get(url := queue.pop())
        assert response.status_code == 200, url
        for link in (link.partition("#")[0] for link in links(response)):
            if link and (kind := re.sub(r"\d+", "N", link)) not in kinds:
                kinds.add(kind)
                queue.append(link)
    assert len(kinds) > 30 and demo.health().head == head
    assert client.post("/").status_code == client.delete("/sessions/retry").status_code == 405


def test_every_version_is_a_moment(demo, client):
    demo.erase(session_id="demo-inquiry", versions=[1, 7, 14])
    for version in range(1, demo.info("demo-inquiry").version + 1):
        assert (
            f"Version {version}:" in client.get(f"/sessions/demo-inquiry/at/{version}?part=1").text
        )


def test_the_list_filters_and_pages(memory, client):
    for number in range(52):
        memory.create(f"s{number}", user="alice", labels={"tier": "gold"})
    memory.create("other", user="bob").archive()
    first = client.get("/?user=alice&label=tier=gold&status=&prefix=")
    assert len(links(first, "s51")) == 1 and "other" not in words(first)
    older = client.get(*links(first, "Older"))
    assert re.findall(r'/sessions/(\w+)"', older.text) == ["s1", "s0"]
    assert re.findall(r'/sessions/(\w+)"', client.get("/?status=archived").text) == ["other"]


@pytest.mark.parametrize("id", ["..", "%2F~2F", "a/\0\n?#é😀", "/" * 256])
def test_any_id_has_an_address_under_any_prefix(memory, id):
    memory.create(id, title="Odd").append(user("needle"))
    host = Starlette(routes=[Mount("/my audit", create_viewer(memory, hosts=["localhost"]))])
    client = TestClient(host, base_url="http://localhost")
    [url] = links(client.get("/my audit/"), "Odd")
    assert url.startswith("/my%20audit/") and "needle" in words(client.get(url))


def test_paging_either_way_shows_each_message_once(memory, client):
    memory.create("s").append(*turns(60))
    for start, step in (("/sessions/s", "Earlier"), ("/sessions/s?after=0", "Later")):
        seen, urls = [], [start]
        while urls:
            seen += versions(page := client.get(urls[0]))
            urls = links(page, step)
        assert sorted(seen) == list(range(2, 122))
    assert {59, 60, 61} <= set(versions(client.get("/sessions/s?around=60")))


def test_a_compaction_shows_all_that_it_replaced_a_page_at_a_time(memory, client):
    session = memory.create("s")
    session.append(*turns(40))
    session.pin(10)
    session.compact(keep_turns=1)
    shown, urls = [], links(client.get("/sessions/s"), "Show them")
    while urls:
        page = client.get(urls[0])
        shown += map(int, re.findall(r">v(\d+)</a>", page.text))
        urls = links(page, "Show more")
    assert tuple(shown) == memory.transcript("s")[-1].replaced


def test_opening_a_session_reads_no_more_for_a_longer_history(memory, client, monkeypatch):
    for id, count in (("long", 300), ("longer", 900)):
        memory.create(id).append(*turns(count), user("Pay"), calls("c1"))
        client.get(f"/sessions/{id}")
    read, open_record = [], RecordMapper.open
    monkeypatch.setattr(RecordMapper, "open", lambda *a: read.append(1) or open_record(*a))

    def cost(url):
        read.clear()
        assert "Held" in words(client.get(url))
        return len(read)

    for query in ("", "?around=300", "?after=0"):
        assert 0 < cost(f"/sessions/longer{query}") == cost(f"/sessions/long{query}") < 200


def test_a_chart_of_a_long_session_goes_by_stretches_or_is_thinned(memory, client):
    memory.create("s").append(*turns(1100))
    latest = client.get("/sessions/s/calls")
    assert "from version 202 to 2201" in latest.text
    earlier = client.get(*links(latest, "Earlier"))
    assert "from version 1 to 201" in earlier.text
    assert "from version 202 to 2201" in client.get(*links(earlier, "Later")).text
    whole = client.get(*links(latest, "Read and chart the whole session")).text
    assert "from version 1 to 2201" in whole
    assert re.search(r'class="size" d="([^"]*)', whole)[1].count("V") <= 1002


def test_what_is_not_plain_speech_is_marked(demo, client):
    demo.erase(session_id="demo-inquiry", versions=[demo.transcript("demo-inquiry")[-1].version])
    said = words(client.get("/sessions/demo-inquiry"))
    for mark in ("Injected context", "Clipped at v", "Compaction", "Reasoning", "Erased"):
        assert mark in said
    for fact in ("Threshold 2,800", "Verified", "Archived", "Handed off to Send the recall", "T2"):
        assert fact in said


def test_a_long_message_is_cut_short_and_whole_one_link_away(memory, client):
    memory.create("s").append(user("word " * 4000 + "**ending** \u202e"))
    page = client.get("/sessions/s")
    assert "**ending**" not in page.text
    assert "**ending** \\u202e" in words(client.get(*links(page, "Read all 20,012 characters")))


@pytest.mark.parametrize(
    ("id", "command"),
    [("my chat", "resolve 'my chat' c1 --result TEXT"), ("-x", "resolve --result TEXT -- -x c1")],
)
def test_a_held_session_gives_the_command_that_resolves_it(memory, id, command):
    acme = memory.for_tenant("acme")
    acme.create(id, title="Pay").append(user("Pay"), calls("c1"))
    client = visitor(acme)
    said = words(client.get(*links(client.get("/"), "Pay")))
    assert "it may have run" in said and f"turnledger --tenant acme {command}" in said


@pytest.mark.parametrize(("count", "bad"), [(3, 1), (3, 4), (300, 590)])
def test_a_quarantined_session_shows_only_what_precedes_the_damage(on_disk, path, count, bad):
    session = on_disk.create("s")
    session.append(*turns(count))
    session.compact(keep_turns=0)
    session.retitle("Later")
    on_disk.project()
    sql(path, "UPDATE turnledger_events SET body = x'7b7d' WHERE version = ?", bad)
    client = visitor(on_disk)
    page = client.get("/sessions/s")
    assert f"Quarantined at version {bad}" in words(page) and "turnledger recover s" in page.text
    assert versions(page)[-1:] == ([bad - 1] if bad > 2 else [])
    for tab in ("calls", "knowledge", "integrity"):
        assert f"Damaged at version {bad}" in words(client.get(f"/sessions/s/{tab}"))
    for version in (bad, session.version):
        assert client.get(f"/sessions/s/at/{version}").status_code == 409
    assert client.get("/sessions/s/at").status_code == (200 if bad > 1 else 409)
    with pytest.raises(SessionQuarantined):
        on_disk.html("s")


def test_an_erased_session_says_so_and_shows_nothing_of_itself(memory, client):
    memory.create("s", title="Secret").append(user("Secret"))
    memory.acting_as("privacy").erase(session_id="s", reason="ticket 881")
    for url in ("/sessions/s", "/sessions/s/at/2", "/sessions/s/messages/2"):
        page = client.get(url)
        assert page.status_code == 410 and "Secret" not in page.text
        assert "By privacy Reason ticket 881 Hash chain Verified" in words(page)


def test_a_failed_attempt_is_shown_and_an_erased_request_is_not(memory, client):
    session = memory.create("s")
    session.append(*turns(8), user("Secret"))
    send = Scripted(too_long())
    ContextGuard(window=9000).call(session, send, format="anthropic", model="m", max_tokens=50)
    assert "Model call 1 overflow" in words(client.get("/sessions/s"))
    assert client.get("/sessions/s/calls/2/json").json() == send.requests[1]
    memory.erase(session_id="s", versions=[18])
    page = client.get("/sessions/s/calls/2")
    assert "cannot be replayed" in page.text and "Secret" not in page.text
    assert client.get("/sessions/s/calls/2/json").status_code == 410


def test_relatives_link_both_ways(memory, client):
    session = memory.create("s", title="s")
    session.append(*turns(1))
    session.fork("fork")
    memory.create("child", labels={"parent": "s"})
    session.handoff("next")
    for other, relation in (("fork", "Forked from"), ("next", "off from"), ("child", "Child of")):
        assert f"/sessions/{other}" in links(client.get("/sessions/s"))
        assert f"{relation} s " in words(client.get(f"/sessions/{other}"))


def test_knowledge_links_to_its_sources_and_work_shows_its_progress(demo, client):
    [decision] = demo.knowledge(kind="decision")
    page = client.get("/knowledge?kind=decision")
    assert decision.text in page.text and "too cold" not in page.text
    cited = decision.cites[0]
    assert links(page, f"v{cited}") == [f"/sessions/demo-inquiry?around={cited}#v{cited}"]
    assert "2 of 3 done" in words(client.get("/works"))
    assert "Delegated to writer" in words(client.get("/works/demo-recall"))


def test_another_tenants_or_users_sessions_are_not_found(demo):
    for ledger in (demo.for_tenant("other"), demo.for_user("other")):
        client = visitor(ledger)
        for url in ("", "/at/2", "/calls", "/calls/1/json", "/messages/2", "/integrity"):
            assert client.get(f"/sessions/demo-inquiry{url}").status_code == 404
        assert client.get("/works/demo-recall").status_code == 404
        for url in ("/", "/works", "/knowledge", "/search?q=recall+brittle"):
            assert "recall" not in words(client.get(url)).lower()


def test_a_request_that_makes_no_sense_gets_a_page_that_says_why(demo, client):
    ends = ["?around=x", "/at/999", "/at/" + "9" * 30, "/calls/99", "/messages/1", "/replaced/0"]
    for url in ("/?status=x", "/?cursor=x", *(f"/sessions/demo-inquiry{end}" for end in ends)):
        page = client.get(url)
        assert (page.status_code, "cannot be shown" in page.text) == (400, True), url
    for url in ("/nowhere", "/sessions/~FF", "/works/none"):
        assert client.get(url).status_code == 404
    for end in ("?around=0", "?before=0", "?after=999", "/calls?before=1", "/at/5?skip=99"):
        assert client.get(f"/sessions/demo-inquiry{end}").status_code == 200


@pytest.mark.every_store
def test_the_viewer_reads_any_store(ledger):
    ledger.create("a/\0", title="Odd").append(*turns(2))
    client = visitor(ledger)
    page = client.get(*links(client.get("/"), "Odd"))
    assert versions(page) == [2, 3, 4, 5] and "Verified" in page.text


def test_a_request_from_after_the_damage_is_not_served(on_disk, path):
    session = on_disk.create("s")
    session.append(*turns(3))
    session.compact(keep_turns=0)
    session.append(user("Go on"))
    ask(ContextGuard(window=9000), session, Scripted())
    sql(path, "UPDATE turnledger_events SET body = x'7b7d' WHERE version = 3")
    for url in ("/sessions/s/calls/1/json", "/sessions/s/calls/1"):
        assert visitor(on_disk).get(url).status_code == 409


def test_a_log_that_was_set_back_is_not_simply_called_verified(on_disk, path):
    session = on_disk.create("s")
    session.append(*turns(1))
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        session.append(*turns(1))
        on_disk.project()
        backup.backup(live)
    for page in (visitor(on_disk).get("/sessions/s").text, on_disk.html("s")):
        assert "Verified, with a warning" in page and "restored from a backup" in page


def test_many_parts_or_a_long_injection_are_cut_short_too(memory, client):
    session = memory.create("s")
    session.append(Message("user", (*[Text("part")] * 99, Text("ending"))))
    session.inject("word " * 4000 + "postscript")
    for url, link, end in (
        ("/sessions/s", "Show all 100 parts", "ending"),
        ("/sessions/s/at/3", "Read all 20,010 characters", "postscript"),
    ):
        page = client.get(url)
        assert end not in page.text and end in client.get(*links(page, link)).text


def test_a_shared_fact_does_not_name_the_user_or_session_that_it_came_from(memory):
    session = memory.create("private-id", user="alice")
    session.append(user("Hello"))
    session.remember("The sky is blue", shared=True)
    bob = memory.for_user("bob")
    briefed = bob.create("briefed").inject(bob.briefing()).version
    for url in ("/knowledge", "/search?q=sky", f"/sessions/briefed/at/{briefed}"):
        page = visitor(bob).get(url)
        assert "is blue" in page.text and not re.search("alice|private-id", page.text)


def test_a_fork_shows_the_knowledge_that_it_inherits(memory, client):
    session = memory.create("s")
    session.append(*turns(1))
    session.remember("Known before")
    session.fork("fork").fork("twice")
    session.remember("Learned afterwards")
    for page in (client.get("/sessions/twice/knowledge").text, memory.html("twice")):
        assert "Known before" in page and "Learned afterwards" not in page


@pytest.mark.parametrize("id", ["a~b", "é 1"])
def test_an_address_that_is_typed_the_usual_way_works(memory, client, id):
    memory.create(id)
    assert client.get(f"/sessions/{quote(id)}").status_code == 200
    assert id in words(client.get("/sessions"))


def test_a_page_of_a_longer_history_says_which_part_it_is(memory, client):
    memory.create("s").append(*turns(60))
    assert "Versions 72 to 121 of 121" in words(client.get("/sessions/s"))
    assert "120 messages · 50 shown" in words(client.get("/sessions/s/at/121"))


def test_a_fork_that_has_its_parents_title_is_told_apart_by_its_id(memory, client):
    memory.create("s", title="Same").fork("retry")
    assert "Forks Same retry · at version 1" in words(client.get("/sessions/s"))


def test_a_message_gives_the_time_recorded_beside_the_time_that_it_claims(memory, client):
    memory.create("s").append(user("Hello", sent_at=datetime(2001, 2, 3, tzinfo=UTC)))
    said = words(client.get("/sessions/s/messages/2"))
    assert f"Recorded at {memory.event('s', 2).time:%Y-%m-%d}" in said
    assert "sent at 2001-02-03" in said


def test_a_moment_links_to_all_that_was_compacted_and_calls_no_question_interrupted(memory, client):
    session = memory.create("s")
    session.append(*turns(5))
    session.compact(keep_turns=0)
    page = client.get("/sessions/s/at/12")
    assert links(page, "and 4 more removed") == ["/sessions/s/replaced/12"]
    said = words(client.get("/sessions/s/at/2"))
    assert "a reply is due" in said and "interrupted" not in said
