"""What an auditor must be able to see, and to follow."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support.conversation import assistant, calls, mend, result, spoil, turns, user
from support.guarding import Scripted, ask, prose, too_long
from support.viewer import links, visitor, words
from turnledger import ContextGuard, Ledger, Message, ToolCall, Usage
from turnledger.extend import Caption, Event, Feature, Link

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "claude-code"


def test_only_a_models_words_are_styled_and_their_stored_text_is_beside_them(memory, client):
    memory.create("s").append(user("**mine**"), calls("c"), result("c", "**its**"))
    memory.session("s").append(assistant("**styled**"), user("?"), assistant("2*3*4"))
    for page in (client.get("/sessions/s").text, memory.html("s")):
        assert re.findall("<strong>(.*?)<", page) == ["styled"]
        assert re.findall(r"Stored text</summary><[^>]*>([^<]*)", page)[-1] == "**styled**"
        assert all(f">{text}</div>" in page for text in ("**mine**", "**its**", "2*3*4"))


@pytest.fixture
def clipped(on_disk):
    """Its first call is sent whole, its second overflows with a clip, and its third follows."""
    session, guard = on_disk.create("s"), ContextGuard(window=9000, max_result_tokens=200)
    session.append(*turns(8), user("Look"))
    ask(guard, session, Scripted())
    session.append(user("Again"), calls("c"), result("c", f"{prose(900)} MIDDLE {prose(900)}"))
    ask(guard, session, Scripted(too_long()))
    [clip, *_] = on_disk.events(type="clipped")
    return clip


def test_a_clip_shows_what_it_cut_in_python_the_commands_and_the_pages(on_disk, clipped, cli):
    version, whole = clipped.version, on_disk.event("s", clipped.data.version).data.message
    found = on_disk.diff(*(on_disk.replay("s", version=v) for v in (version - 1, version)))
    [clip] = found.clipped
    [(gone, put), (_, note)] = clip.cuts
    assert found and whole.text.replace(gone, put) + note == clip.after.text and "MIDDLE" in gone
    assert found.kept == len(on_disk.replay("s", version=version).context()) - 1
    asked = ("diff", "s", "--from", version - 1, "--to", version)
    assert "MIDDLE" in cli(*asked).out and "0 added, 1 clipped" in cli(*asked).out
    assert cli(*asked, "--json").json["clipped"][0]["cuts"] == [[gone, put], ["", note]]
    moment = visitor(on_disk).get(f"/sessions/s/at/{version}").text
    assert "did not change" not in moment
    for page in (moment, on_disk.html("s")):
        assert re.search('cut removed">[^<]*MIDDLE', page)


def test_calls_that_were_sent_a_clip_or_followed_an_overflow_are_marked(on_disk, clipped, cli):
    made, cut = [call for call in on_disk.calls("s") if call.number], (clipped.data.version,)
    marks = [(call.clipped, call.after_overflow) for call in made]
    assert marks == [((), False), (cut, False), (cut, True)]
    assert [on_disk.call("s", number) for number in (1, 2, 3)] == made
    assert f"after an overflow; sent clipped: {cut[0]}" in cli("calls", "s").out
    client = visitor(on_disk)
    for url in ("/sessions/s", "/sessions/s/calls"):
        said = words(client.get(url))
        assert (said.count("Sent clipped content"), said.count("After an overflow")) == (2, 1)
    assert f"{made[1].tokens:,} expected" in said and "After an overflow" in on_disk.html("s")


def test_a_hosts_own_request_is_marked_only_if_it_holds_the_clip(on_disk, clipped):
    session = on_disk.session("s")
    context = session.render("openai-chat")["messages"]
    for sent in (context, context[-3:], [{"role": "user", "content": "Only this"}]):
        session.commit(lambda b, sent=sent: b.begin_model_call("openai-chat", {"messages": sent}))
    assert [bool(call.clipped) for call in on_disk.calls("s")[-3:]] == [True, True, False]


def test_the_list_and_search_show_damage_and_a_repair_clears_it(on_disk, path):
    on_disk.create("s").append(*turns(2))
    on_disk.project()
    client = visitor(on_disk)
    assert "No verification is on record" in words(client.get("/"))
    spoil(path, "version = 4")
    found = client.get("/search?q=q1")
    assert "1 damaged session left out" in words(found) and links(found, "s") == ["/sessions/s"]
    assert "/sessions/s" in links(client.get("/?status=damaged"))
    on_disk.verify()
    assert re.search("Last verified at .* UTC: 1 problem", words(client.get("/")))
    mend(path, "version = 4")
    assert "badge damaged" not in client.get("/sessions/s").text + client.get("/").text


def spawn(id, prompt):
    return assistant(tool_calls=[ToolCall(id, "Task", json.dumps({"prompt": prompt}))])


def test_a_sub_agent_is_linked_from_the_call_that_started_it_and_back(memory, client):
    parent = memory.create("p", user="alice")
    parent.append(user("Go"))
    for id, prompt, labels in [
        ("first", "Count the rows", {}),
        ("retry", "Count the rows", {}),
        ("named", "Reworded by the host", {"parent_call": "named"}),
    ]:
        version = parent.append(spawn(id, "Count the rows")).version
        memory.create(id, user="alice", title=id, labels={"parent": "p"} | labels).append(
            user(prompt)
        )
        parent.append(result(id))
        page, back = client.get(f"/sessions/{id}"), f"/sessions/p?around={version}#v{version}"
        assert links(page, f"Started by Task at v{version}") == [back]
        assert (
            client.get(f"/sessions/{id}/origin", follow_redirects=False).headers["location"] == back
        )
    started = re.findall(
        r"Call (\w+) Started the sub-agent (\w+)", words(client.get("/sessions/p"))
    )
    assert started == [(id, id) for id in ("first", "retry", "named")]

    memory.create("bobs", user="bob", labels={"parent": "p"}).append(user("Count the rows"))
    assert "bobs" not in visitor(memory.for_user("alice")).get("/sessions/p").text
    bob = visitor(memory.for_user("bob"))
    assert "Task" not in bob.get("/sessions/bobs").text
    assert "around" not in str(bob.get("/sessions/bobs/origin").url)


@pytest.mark.skipif(not SAMPLES.exists(), reason="The samples are absent.")
def test_imported_sub_agents_are_linked_to_their_calls(memory, client):
    main, *children = memory.import_file(SAMPLES / "v1.0.108-inline-sidechains.jsonl")
    assert children and memory.html(main.id).count("Started the sub-agent") == len(children)
    for child in children:
        assert "Started by Task" in words(client.get(f"/sessions/{child.id}"))


def test_an_erased_relative_is_called_erased_even_if_its_id_is_used_again(memory, client):
    memory.create("s").append(*turns(1))
    memory.session("s").fork("fork")
    memory.create("child", labels={"parent": "s"})
    memory.erase(session_id="s")
    assert "Child of s erased" in words(client.get("/sessions/child"))
    for _ in range(2):
        assert "Forked from s at version 3 · erased" in words(client.get("/sessions/fork"))
        memory.session("s", create=True)
    assert "Forks" not in words(client.get("/sessions/s"))


@pytest.mark.parametrize(("lease", "said"), [(60, "Its lease ended"), (86_400, "Its lease runs")])
def test_a_held_call_shows_its_arguments_its_reason_and_its_lease(lease, said):
    times = [datetime(2020, 1, 1, tzinfo=UTC)]
    with Ledger("memory://", clock=lambda: times[-1]) as ledger:
        session = ledger.create("s")
        session.append(user("Pay"), calls("a", "b"))
        session.start_call("a", lease=lease)
        session.request_approval("b", reason="over the limit")
        times.append(times[0] + timedelta(hours=1))
        page = visitor(ledger).get("/sessions/s/hold")
        assert links(page, "See the call at v3") == ["/sessions/s?around=3#v3"] * 2
        assert words(page).count('{"order":17}') == 2
        for text in (page.text, ledger.html("s")):
            assert said in text and "over the limit" in text and "decide s b --approve" in text


class Escalated(Event, frozen=True):
    event_type = "acme.escalated"
    to: str


class Escalation(Feature):
    events = (Escalated,)

    def caption(self, event):
        return Caption("escalated to ", Link(f"<{event.data.to}>", session_id=event.data.to))


def test_a_teams_caption_can_link():
    with Ledger("memory://", features=[Escalation()]) as ledger:
        ledger.create("s").commit(lambda batch: batch.record(Escalated("a/b")))
        assert ledger.caption(ledger.event("s", 2)) == "escalated to <a/b>"
        page = visitor(ledger).get("/sessions/s/at/2")
        assert links(page, "&lt;a/b&gt;") == ["/sessions/a~2Fb"]


def test_knowledge_has_each_repeats_evidence_and_links_to_its_rivals(memory, client):
    for id, name in (("a", "alice"), ("b", "bob")):
        session = memory.create(f"{id}-session", user=name)
        session.append(user("It is blue"))
        blue = session.remember("Blue", key="sky", shared=True, cites=2)
    alice = memory.session("a-session")
    red = alice.remember("Alice's red", key="sky", supersedes=alice.remember("Alice's pink"))
    page = client.get(f"/knowledge?id={blue.id}")
    assert links(page, "v2") == [f"/sessions/{id}-session?around=2#v2" for id in "ab"]
    assert links(page, "Alice&#39;s red") == [f"/knowledge?id={red.id}"]
    assert "Replaces Alice's pink Conflicts with Blue" in words(
        client.get(f"/knowledge?id={red.id}")
    )
    assert "Replaced by Alice's red" in words(client.get("/sessions/a-session/knowledge"))

    bob = visitor(memory.for_user("bob"))
    urls = ("/knowledge", f"/knowledge?id={blue.id}", "/sessions/b-session/knowledge")
    for text in (*(bob.get(url).text for url in urls), memory.html("b-session")):
        assert "Blue" in text and "b-session at v3" in text
        assert not re.search("alice|a-session", text, re.IGNORECASE)
    assert "Alice" not in bob.get(f"/knowledge?id={red.id}").text


def test_a_hit_deep_in_a_message_is_on_the_page_that_it_opens(memory, client):
    text = f"a policy {prose(4000)} our refunding policies changed {prose(500)}"
    memory.create("s").append(Message.assistant(text))
    [url] = [url for url in links(client.get("/search?q=policy+changes")) if "#hit" in url]
    assert '<mark id="hit">policies</mark> <mark>changed</mark>' in client.get(url).text


def test_a_result_keeps_its_tools_name_when_its_call_is_on_another_page(memory, client):
    ids = [f"c{n}" for n in range(70)]
    memory.create("s").append(user("Go"), calls(*ids), *map(result, ids))
    for url, count in (("", 50), ("/at/73", 50), ("/messages/73", 1)):
        assert client.get(f"/sessions/s{url}").text.count("Result from refund") == count


def test_the_chart_draws_the_drop_of_a_compaction_that_is_the_last_event(memory, client):
    session = memory.create("s")
    session.append(*[user(prose(300, n)) for n in range(12)])
    session.compact(lambda request: "Short", keep_turns=0)
    line = re.search(r'class="size" d="([^"]*)', client.get("/sessions/s").text)[1]
    peak, x, low = map(float, re.search(r"V([\d.]+)H([\d.]+)V([\d.]+)H100$", line).groups())
    assert x < 98 and low > peak + 30


def test_two_requests_are_compared_within_what_the_visitor_may_see(memory, client):
    guard = ContextGuard(window=9000)
    for id, word, temperature in (("a", "red", 0), ("b", "blue", 1)):
        session = memory.create(id, user=id)
        session.append(*turns(1), user(f"Paint it {word}"), assistant("Done"), user(f"{word}?"))
        ask(guard, session, Scripted(), temperature=temperature)
    session.append(user("Again"))
    ask(guard, session, Scripted(), temperature=1)
    said = words(client.get(*links(client.get("/sessions/b/calls/2"), "What changed since call 1")))
    assert "5 messages the same Added 6" in said and "Again" in said and "temperature" not in said
    across = "/sessions/b/calls/1/diff?session=a&from=1"
    said = words(client.get(across))
    for piece in ("First difference: message 3", '+ "blue?"', "temperature - 0 + 1"):
        assert piece in said
    assert "requests are the same" in words(client.get("/sessions/b/calls/1/diff"))
    assert visitor(memory.for_user("b")).get(across).status_code == 404
    memory.erase(session_id="a", versions=[4])
    assert client.get(across).status_code == 410


def test_usage_and_tool_calls_have_pages_that_keep_to_their_scope(memory, client):
    for name, tokens in (("alice", 1000), ("bob", 20)):
        session = memory.create(f"{name}-chat", user=name)
        paid = assistant("Done", model=f"<{name}'s>", usage=Usage(tokens, 3))
        session.append(user("Pay"), calls("c", name=f"{name}_pay"), result("c"), paid)
    assert "Model calls 2 Input 1,020" in words(client.get("/usage"))
    assert "&lt;bob" in client.get("/usage").text
    assert links(client.get("/usage?by=session"), "bob-chat") == ["/sessions/bob-chat/calls"]
    assert "No model calls" in words(client.get("/usage?until=2001-01-01"))
    page = client.get("/tool-calls?name=bob_pay")
    assert links(page, "bob_pay") == ["/sessions/bob-chat?around=3#v3"] and "alice" not in page.text
    for url in ("/usage?by=colour", "/usage?since=soon", "/tool-calls?cursor=x"):
        assert client.get(url).status_code == 400
    for url in ("/usage", "/usage?by=user,session", "/tool-calls"):
        own = visitor(memory.for_user("bob")).get(url).text
        assert "bob" in own and not re.search("alice|1,0", own)
        assert "bob" not in visitor(memory.for_tenant("other")).get(url).text


@pytest.mark.parametrize("is_built", [False, True])
def test_damage_that_only_an_anchor_shows_stays_marked_until_a_rebuild(on_disk, path, is_built):
    with Ledger("memory://") as honest:
        honest.create("sound").append(user("Pay 5"))
        honest.copy_to(on_disk)
        for id in ("s", "gone"):
            honest.create(id).append(user("Pay 10"))
        anchor = honest.verify(save_anchor=True).anchor
    on_disk.create("s").append(user("Pay 1000"))
    if is_built:
        on_disk.project()
    assert not on_disk.verify(anchor=anchor).ok

    with Ledger(f"sqlite:///{path}") as other:
        client = visitor(other)
        assert "s" in [info.id for info in other.sessions(status="damaged")]
        page = words(client.get("/sessions/s"))
        assert "an anchor that was checked earlier" in page and "Verified" not in page
        assert "any version may have been rewritten" in page and "are sound" not in page
        assert "none of its events is in the log" in words(client.get("/sessions/gone"))
        assert "/sessions/s" in links(client.get("/?status=damaged"))
        assert [hit.session_id for hit in other.search("pay")] == ["sound"]
        report = other.verify()
        assert report.ok and [doubt.session_id for doubt in report.doubts] == ["gone", "s"]
        assert len(report.warnings) == 2
        assert other.verify(session_id="sound").ok and other.for_tenant("acme").verify().ok
        other.rebuild()
        assert not other.verify().warnings and not other.sessions(status="damaged")


def test_the_right_anchor_undoes_what_a_wrong_one_marked(on_disk):
    with Ledger("memory://") as staging:
        staging.create("s").append(user("Pay 10"))
        wrong = staging.verify(save_anchor=True).anchor
    on_disk.create("s").append(user("Pay 20"))
    right = on_disk.verify(save_anchor=True).anchor
    assert not on_disk.verify(anchor=wrong).ok and not on_disk.search("pay")

    assert on_disk.verify(anchor=right).ok
    assert on_disk.search("pay") and not on_disk.verify().warnings
