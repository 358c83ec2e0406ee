"""Where the store is when none is named, and what keeps it out of version control."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from turnledger_infrastructure.private_files import make_folder, replacing
from turnledger_infrastructure.urls import path_in

_FOLDER, _FILE = ".turnledger", "ledger.db"

DEFAULT_STORE = f"sqlite:///{_FOLDER}/{_FILE}"
PER_USER = "per-user"
"""It stands for the URL of the store in this account's data folder."""


def url_for(store: str) -> str:
    if store != PER_USER:
        return store
    path = (_per_user_folder() / _FILE).as_posix()
    return f"sqlite:///{path.replace('%', '%25').replace('?', '%3F')}"


def exists(store: str) -> bool:
    with suppress(OSError):
        return path_in(url_for(store)).exists()
    return False


def keep_out_of_git(url: str, *, create: bool) -> None:
    """It goes by the folder, because a hook's settings name a default store by its full path."""
    if not url.startswith(("sqlite:", "jsonl:")):
        return
    folder = path_in(url).parent
    if folder.name != _FOLDER and folder != _per_user_folder():
        return
    # A folder that cannot be written may still be read, and the store reports any other fault.
    with suppress(OSError):
        if create:
            make_folder(folder)
        if not (ignore := folder / ".gitignore").exists():
            with replacing(ignore) as file:
                file.write(b"# This folder holds conversations.\n*\n")


def _per_user_folder() -> Path:
    usual = {"darwin": "~/Library/Application Support", "win32": "~/AppData/Local"}
    chosen = Path(os.environ.get("XDG_DATA_HOME", ""))
    # Path.expanduser raises for an account that has no home.
    data = os.path.expanduser(usual.get(sys.platform, "~/.local/share"))  # noqa: PTH111
    return (chosen if chosen.is_absolute() else Path(data)) / "turnledger"
