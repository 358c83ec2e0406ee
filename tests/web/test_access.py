import re

import pytest

from support.viewer import TOKEN, visitor
from turnledger import AsyncLedger, InvalidArgument, create_viewer

ELSEWHERE = "https://audit.example"


def test_a_viewer_that_nothing_would_guard_is_refused(memory):
    with pytest.raises(InvalidArgument, match="every account"):
        create_viewer(memory)


@pytest.mark.parametrize("host", ["localhost.example", "", "localhost:80@audit.example"])
def test_a_host_is_matched_whole(client, host):
    assert client.get("/", headers={"Host": "LOCALHOST:8470"}).status_code == 200
    assert client.get("/", headers={"Host": host}).status_code == 403


def test_named_hosts_are_the_only_ones_answered(memory):
    client = visitor(memory, ELSEWHERE, hosts=["Audit.example"])
    assert client.get("/").status_code == 200
    assert client.get("/", headers={"Host": "localhost"}).status_code == 403


def test_nothing_stored_is_shown_without_the_token(memory):
    memory.create("demo-inquiry")
    client = visitor(memory, ELSEWHERE, token=TOKEN)
    wrong = [{}, {"Authorization": "Bearer x"}, {"Cookie": b"turnledger_pass=\xe9"}]
    for url in (
        "/",
        "/?token=",
        f"/~{'0' * 24}/",
        "/sessions/demo-inquiry/calls/1/json",
        "/nowhere",
    ):
        for headers in wrong:
            page = client.get(url, headers=headers)
            assert page.status_code == 401 and "demo" not in page.text
    for form in ({}, {"token": "é"}, {"token": TOKEN, "more": "x" * 5000}):
        assert client.post("/", data=form).status_code == 401
    assert client.get("/", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200


def test_signing_in_leaves_a_cookie_that_is_not_the_token(memory):
    client = visitor(memory, ELSEWHERE, token=TOKEN)
    answer = client.post("/search?q=x", data={"token": TOKEN}, follow_redirects=False)
    cookie = answer.headers["set-cookie"]
    assert answer.headers["location"] == "/search?q=x"
    assert TOKEN not in cookie and "HttpOnly" in cookie and "Secure" in cookie
    assert client.get("/").status_code == 200


@pytest.mark.parametrize("path", ["/", "//elsewhere.example/", "/%5Celsewhere.example"])
@pytest.mark.parametrize("accept", ["text/html", "*/*"])
def test_an_address_with_the_token_leads_to_one_without_it_on_this_host(memory, path, accept):
    client = visitor(memory, token=TOKEN)
    address, headers = f"http://localhost{path}?token={TOKEN}&q=x", {"Accept": accept}
    answer = client.get(address, headers=headers, follow_redirects=False)
    assert answer.status_code == 303 and TOKEN not in str(answer.headers)
    assert re.fullmatch(r"/(?![/\\]).*\?q=x", answer.headers["location"])
    assert client.get(answer.headers["location"]).status_code == (200 if path == "/" else 404)


@pytest.mark.parametrize("token", ["", "short"])
def test_a_weak_token_is_refused(memory, token):
    with pytest.raises(InvalidArgument, match="16 characters"):
        create_viewer(memory, token=token)


def test_the_viewer_needs_a_sync_ledger():
    with pytest.raises(InvalidArgument, match="takes a Ledger"):
        create_viewer(AsyncLedger("memory://"), token=TOKEN)


def test_every_answer_has_the_content_policy_and_is_not_cached(client):
    for answer in (client.get("/"), client.get("/x"), client.get("/", headers={"Host": "x"})):
        policy = answer.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
        assert answer.headers["cache-control"] == "no-store"


def test_a_named_host_may_have_a_port_and_one_that_could_never_match_is_refused(memory):
    client = visitor(memory, ELSEWHERE, hosts=["audit.example:8443", "::1"])
    for host in ("audit.example:8443", "[::1]"):
        assert client.get("/", headers={"Host": host}).status_code == 200
    for host in ("", "*", "*.example", ELSEWHERE):
        with pytest.raises(InvalidArgument, match="in full"):
            create_viewer(memory, hosts=[host])
