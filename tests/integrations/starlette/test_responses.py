import asyncio
import json

import anyio
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from support.conversation import system, user
from turnledger import (
    AsyncLedger,
    InvalidArgument,
    LedgerError,
    SessionBusy,
    StoreError,
    create_viewer,
)
from turnledger.integrations.starlette import EventStream, TurnStream, error_response, responses


def get(response, **options):
    routes, handlers = [Route("/", lambda _: response)], {LedgerError: error_response}
    return TestClient(Starlette(routes=routes, exception_handlers=handlers), **options).get("/")


def data(body):
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: ")]


async def yielding(*items):
    for item in items:
        if isinstance(item, Exception):
            raise item
        yield item


async def never():
    await asyncio.Event().wait()


def test_an_error_before_the_first_item_has_its_status():
    answer = get(TurnStream(yielding(SessionBusy("SECRET"))))
    assert (answer.status_code, answer.headers["retry-after"]) == (409, "1")
    assert answer.json()["code"] == "session_busy" and "SECRET" not in answer.text


def test_a_later_error_is_the_last_event_and_its_cause_is_logged(caplog):
    answer = get(TurnStream(yielding({"n": 1}, StoreError("The disk is full.", retryable=True))))
    first, last = data(answer.text)
    assert (first, last["code"], last["retryable"]) == ({"n": 1}, "store_error", True)
    assert "disk" in caplog.text and "disk" not in answer.text


@pytest.mark.parametrize("stream", [TurnStream, EventStream])
def test_the_hosts_own_error_reaches_the_server_and_not_the_client(ledger, stream):
    ledger.create(history=[user("Hi")])
    items = {"n": 1} if stream is TurnStream else ledger.events()[1], KeyError("SECRET")
    sent = []

    async def send(message):
        sent.append(message.get("body", b"").decode())

    with pytest.raises(KeyError):
        asyncio.run(stream(yielding(*items))({}, never, send))
    assert data("".join(sent))[-1]["type"] == "error" and "SECRET" not in "".join(sent)


@pytest.mark.parametrize("how", ["gone", "stalled", "cancelled"])
def test_a_turn_runs_to_its_end_whatever_its_client_does(how):
    async def main():
        tried, ended = asyncio.Event(), asyncio.Event()

        async def turn():
            yield {}
            await tried.wait()
            for _ in range(100):
                yield {}
                await asyncio.sleep(0)
            ended.set()

        async def send(message):
            tried.set()
            if how == "gone":
                raise OSError
            if how == "cancelled":
                middleware.cancel()
            await ended.wait()

        async with asyncio.timeout(60):
            with anyio.CancelScope() as middleware:
                await TurnStream(turn())({}, never, send)
        return ended.is_set()

    assert asyncio.run(main())


def test_events_have_their_versions_as_ids_and_text_stays_text(ledger, monkeypatch):
    text = "a\n\nid: 99\r\ndata: {}\u2028\0"
    ledger.create(history=[system("SECRET"), user(text)])
    monkeypatch.setattr(responses, "_PING_SECONDS", 0.01)
    pinged, sent = asyncio.Event(), []

    async def events():
        await pinged.wait()
        for event in ledger.events():
            yield event

    async def send(message):
        sent.append(message.get("body", b"").decode())
        if sent[-1].startswith(":"):
            pinged.set()

    asyncio.run(EventStream(events())({}, never, send))
    body = "".join(sent)
    assert [line for line in body.splitlines() if line.startswith("id")] == ["id: 3"]
    assert [event["text"] for event in data(body)] == [text]


@pytest.mark.parametrize("by", ["leaving", "time"])
def test_following_stops_when_the_client_leaves_or_the_time_is_up(by):
    async def main():
        began, closed = asyncio.Event(), []

        async def events():
            try:
                began.set()
                yield await never()
            finally:
                closed.append(True)

        async def receive():
            await (began.wait() if by == "leaving" else never())
            return {"type": "http.disconnect"}

        async def send(message):
            assert b"error" not in message.get("body", b"")

        async with asyncio.timeout(60):
            await EventStream(events(), seconds=0.01 if by == "time" else 600)({}, receive, send)
        return closed, len(asyncio.all_tasks())

    assert asyncio.run(main()) == ([True], 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_mounted_viewer_shows_each_visitor_the_ledger_that_the_host_chooses(
    on_disk, url, is_async
):
    for tenant in ("acme", "globex"):
        on_disk.for_tenant(tenant).create("s", history=[user(f"Order of {tenant}")])
    shared = AsyncLedger(url) if is_async else on_disk

    def choose(request):
        if "tenant" not in request.query_params:
            raise HTTPException(401)
        return shared.for_tenant(request.query_params["tenant"])

    async def choose_later(request):
        return choose(request)

    viewer = create_viewer(choose_later if is_async else choose, hosts=iter(["testserver"]))
    client = TestClient(Starlette(routes=[Mount("/audit", viewer)]))
    assert client.get("/audit/sessions/s").status_code == 401
    for ours, theirs in (("acme", "globex"), ("globex", "acme")):
        page = client.get(f"/audit/sessions/s?tenant={ours}").text
        assert f"Order of {ours}" in page and theirs not in page
    assert client.get("/audit/?tenant=acme", headers={"Host": "other"}).status_code == 403
    if is_async:
        asyncio.run(shared.close())


def test_a_viewer_whose_function_chooses_nothing_shows_nothing():
    with pytest.raises(InvalidArgument, match="every account"):
        create_viewer(lambda request: None)
    with pytest.raises(InvalidArgument, match="returned NoneType"):
        TestClient(create_viewer(lambda request: None, hosts=["testserver"])).get("/")
