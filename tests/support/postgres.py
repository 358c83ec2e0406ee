"""Fixtures for PostgreSQL."""
