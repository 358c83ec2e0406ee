"""Conversations that were recorded elsewhere."""
