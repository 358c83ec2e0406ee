"""The reference service as its test runs it: the test is its model, its shop and its clock."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anthropic
import httpx2
from examples.service.agent import Agent
from examples.service.app import create_app
from examples.service.identity import Tokens

from turnledger import AsyncLedger
from turnledger.integrations.starlette import EventStream

OUTSIDE, FOLDER = os.environ["OUTSIDE"], Path(os.environ["FOLDER"])
http = httpx2.AsyncClient(trust_env=False, timeout=120)
client = anthropic.AsyncAnthropic(base_url=OUTSIDE, api_key="-", max_retries=0, http_client=http)


def clock():
    """A lease ends only when the test says so. A worker that tries for a turn asks the time."""
    (FOLDER / f"asked-{os.getpid()}").touch()
    minutes = (FOLDER / "minutes").stat().st_size
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(minutes=minutes)


async def tool(job):
    return (await http.post(f"{OUTSIDE}/tool", json=vars(job))).text


EventStream.__init__.__kwdefaults__["seconds"] = 120  # However slow the machine, none ends early.
agent = Agent(client.messages.create, "test-model", {"track": tool, "refund": tool}, wait=120)
ledger = AsyncLedger(os.environ["STORE"], clock=clock)
app = create_app(ledger, agent, Tokens(os.environ["SECRET"]), ["127.0.0.1"])


@app.get("/worker")
async def worker() -> int:
    return os.getpid()
