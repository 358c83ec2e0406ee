"""File names that are safe whatever text they come from, and distinct even if case is ignored."""

import re
import unicodedata
from datetime import datetime
from hashlib import sha256

_PLAIN_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,63}")
_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)[0-9]")  # Windows has no files of these names.
_LONGEST_SLUG = 40


class PageNames:
    """Ask in a fixed order: of two that would share a name, the later gets a digest added."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def dated(self, folder: str, time: datetime, title: str, id: str) -> str:
        safe_id = id if _PLAIN_ID.fullmatch(id) else f"{_slug(id)}_{_digest(id)}"
        return self._claim(folder, f"{time:%Y-%m-%d}-{_slug(title)}-{safe_id}", id)

    def plain(self, folder: str, name: str) -> str:
        return self._claim(folder, _slug(name), name)

    def _claim(self, folder: str, stem: str, unique: str) -> str:
        if f"{folder}/{stem}".casefold() in self._taken or _DEVICES.fullmatch(stem):
            stem += f"_{_digest(unique)}"
        self._taken.add(f"{folder}/{stem}".casefold())
        return f"{folder}/{stem}.md"


def _slug(text: str) -> str:
    # Some file systems store accents apart from their letters, and would report another name.
    letters = unicodedata.normalize("NFKD", text[: _LONGEST_SLUG * 8].lower())
    bare = unicodedata.normalize("NFC", "".join(c for c in letters if not unicodedata.combining(c)))
    slug = "-".join(re.findall(r"[^\W_]+", bare))
    if len(slug) > _LONGEST_SLUG:  # Cut at a word's end, if there is one.
        slug = slug[: _LONGEST_SLUG + 1].rpartition("-")[0] or slug[:_LONGEST_SLUG]
    return slug.encode()[:120].decode(errors="ignore").strip("-") or "untitled"


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:12]
