"""Looks for text in what a store leaves on disk."""

import subprocess

from sqlalchemy import make_url

from support.postgres import program

SECRET = "xyzzyplugh"


def stored_bytes(url, folder):
    """Every file of the store and its views, or for PostgreSQL a dump."""
    if not url.startswith("postgresql"):
        return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    server = make_url(url)
    plain = server.set(drivername="postgresql", query={}).render_as_string(hide_password=False)
    command = [program("pg_dump"), f'--schema="{server.query["schema"]}"', plain]
    return subprocess.run(command, capture_output=True, check=True).stdout


def traces(url, folder, text=SECRET):
    stored = stored_bytes(url, folder)
    return stored.count(text.encode()) + stored.count(text.encode().hex().encode())
