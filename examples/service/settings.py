"""Builds the service from the environment. gunicorn's name for it is `…settings:build()`."""

import os

from fastapi import FastAPI

from turnledger import AsyncLedger

from . import scripted
from .agent import Agent
from .app import create_app
from .identity import Tokens


def build() -> FastAPI:
    tokens = Tokens(os.environ.get("SERVICE_SECRET", ""))
    ledger = AsyncLedger(os.environ.get("SERVICE_STORE") or "sqlite:///.turnledger/service.db")
    agent = Agent(scripted.send, "scripted", scripted.TOOLS)
    if model := os.environ.get("SERVICE_MODEL"):
        import anthropic

        agent = Agent(anthropic.AsyncAnthropic().messages.create, model, scripted.TOOLS)
    hosts = os.environ.get("SERVICE_HOSTS", "127.0.0.1 localhost").split()
    return create_app(ledger, agent, tokens, hosts)
