"""Turnledger: an event-sourced session framework for AI agents."""
