"""The routes. A worker keeps nothing between requests, so any worker can take any of them."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBearer

from turnledger import (
    AsyncLedger,
    AsyncSessionHandle,
    InvalidArgument,
    LedgerError,
    Message,
    SessionBusy,
    SessionNotFound,
    create_viewer,
    to_public,
)
from turnledger.integrations.starlette import EventStream, TurnStream, error_response

from .agent import Agent
from .identity import Caller, Tokens

Json = dict[str, Any]
Text = Annotated[str, Body(embed=True, min_length=1, max_length=20_000)]
Limit = Annotated[int, Query(ge=1, le=200)]


def create_app(ledger: AsyncLedger, agent: Agent, tokens: Tokens, hosts: Iterable[str]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with ledger:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, max_body_size=2**18)
    app.add_exception_handler(LedgerError, error_response)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        """FastAPI's own answer repeats the input, and fails on any that is not Unicode."""
        text = " ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors())
        return JSONResponse({**to_public(InvalidArgument()), "text": text}, 400)

    async def caller(
        sent: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
    ) -> Caller:
        return tokens.verify(sent.credentials)

    Who = Annotated[Caller, Depends(caller)]

    # Scoping a ledger opens nothing, so each request gets its own.
    def own(who: Caller) -> AsyncLedger:
        return ledger.for_tenant(who.tenant).for_user(who.user).acting_as(who.user)

    def whole_tenant(who: Caller) -> AsyncLedger:
        if not who.is_staff:
            raise HTTPException(403, "That is for staff.")
        return ledger.for_tenant(who.tenant).acting_as(who.user)

    @app.post("/chats", status_code=201)
    async def create_chat(who: Who) -> Json:
        # If callers chose ids, they could find out which ones others have.
        return {"id": (await own(who).create()).id}

    @app.get("/chats")
    async def list_chats(who: Who, limit: Limit = 50, cursor: str | None = None) -> Json:
        page = await own(who).sessions(limit=limit, cursor=cursor)
        chats = [{"id": chat.id, "title": chat.title, "status": chat.status} for chat in page]
        return {"chats": chats, "cursor": page.cursor}

    @app.post("/chats/{id}/turns")
    async def take_turn(
        who: Who, id: str, text: Text, idempotency_key: Annotated[str, Header()]
    ) -> Response:
        chat = await own(who).session(id)
        return TurnStream(agent.turn(who.tenant, chat, Message.user(text), key=idempotency_key))

    @app.get("/chats/{id}/messages")
    async def messages(who: Who, id: str, last: Limit = 50, cursor: str | None = None) -> Json:
        page = await own(who).transcript(id, last=last, cursor=cursor)
        return {"messages": list(filter(None, map(to_public, page))), "cursor": page.cursor}

    @app.get("/chats/{id}/events")
    async def events(
        who: Who,
        id: str,
        after: Annotated[int, Query(ge=0)] = 0,
        last_event_id: Annotated[int | None, Header(ge=0)] = None,
    ) -> Response:
        chat = await own(who).session(id)
        return EventStream(chat.follow(after=after if last_event_id is None else last_event_id))

    @app.delete("/chats/{id}", status_code=204)
    async def erase_chat(who: Who, id: str) -> None:
        await own(who).erase(session_id=id, reason="the user asked")

    @app.delete("/me", status_code=204)
    async def erase_user(who: Who) -> None:
        await own(who).erase(user=who.user, reason="the user asked")

    @app.get("/usage")
    async def usage(who: Who, since: datetime | None = None, until: datetime | None = None) -> Any:
        seen = whole_tenant(who) if who.is_staff else own(who)
        return msgspec.to_builtins(await seen.usage(since=since, until=until, by=("day", "model")))

    @app.get("/calls")
    async def calls_for_staff(who: Who, limit: Limit = 50, cursor: str | None = None) -> Json:
        tenant = whole_tenant(who)
        page = await tenant.sessions(status=("waiting", "held"), limit=limit, cursor=cursor)
        calls: list[Json] = []
        for info in page:
            with suppress(SessionNotFound):  # It has just been erased.
                for call in (await tenant.session(info.id)).open_calls:
                    details = {"chat": info.id, "user": info.user, "arguments": call.arguments}
                    calls.append(to_public(call) | details)
        return {"calls": calls, "cursor": page.cursor}

    async def for_review(who: Caller, id: str) -> AsyncSessionHandle:
        chat = await whole_tenant(who).session(id)
        if chat.user == who.user:
            raise HTTPException(403, "Another member of staff must review your own chat.")
        return chat

    async def go_on(tenant: str, id: str) -> Response:
        """What the agent does next is not recorded as the reviewer's act."""
        return TurnStream(agent.turn(tenant, await ledger.for_tenant(tenant).session(id)))

    @app.post("/chats/{id}/calls/{key}/decision")
    async def decide(
        who: Who, id: str, key: str, approved: Annotated[bool, Body(embed=True, strict=True)]
    ) -> Response:
        chat = await for_review(who, id)
        await chat.decide(key, approved=approved)
        return await go_on(who.tenant, id)

    @app.post("/chats/{id}/calls/{key}/result")
    async def resolve(who: Who, id: str, key: str, result: Text) -> Response:
        chat = await for_review(who, id)
        if chat.status == "running":
            raise SessionBusy("The tool may still be running.")
        await chat.resolve(key, result=result)
        return await go_on(who.tenant, id)

    async def visitor(request: Request) -> AsyncLedger:
        """A browser asks for a name and a password. The password is the token."""
        sent = await HTTPBasic()(request)
        return whole_tenant(tokens.verify(sent.password if sent else "", scheme="Basic"))

    app.mount("/viewer", create_viewer(visitor, hosts=hosts))
    return app
