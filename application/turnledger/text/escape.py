"""Users' text, made safe for a terminal or for the name of a file."""

import re
import unicodedata
from hashlib import sha256

# Control characters but tab and newline, line separators, the marks that reverse text, and the
# invisible characters in which a model can be told what a person cannot see.
UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
    "\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180e\u200b\u200e\u200f\u2060-\u2065\u206a-\u206f\u3164"
    "\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e00ff"
    "\U000e01f0-\U000e0fff]"
)

_PLAIN = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)[0-9]")  # Windows has no files of these names.
_LONGEST_PLAIN = 64
_LONGEST_SLUG = 40
_MOST_BYTES = 96  # A name may hold two slugs, and file systems allow it 255 bytes.


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on, or that would hide text."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    line = " ".join(printable(text if width is None else text[: width * 8]).split())
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def page_name(text: str) -> str:
    """A file's name, with no extension, that is safe anywhere and that no other text gives.

    Lower-case words with hyphens stay as they are. Any other text gets a digest after its words.
    """
    if _PLAIN.fullmatch(text) and len(text) <= _LONGEST_PLAIN and not _DEVICES.fullmatch(text):
        return text
    return with_digest(text)


def with_digest(text: str) -> str:
    """No plain name has an underscore, so none can match one of these."""
    return f"{slug(text)}_{sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"


def slug(text: str) -> str:
    # Some file systems store accents apart from their letters, and would report another name.
    letters = unicodedata.normalize("NFKD", text[: _LONGEST_SLUG * 8]).casefold()
    bare = unicodedata.normalize("NFC", "".join(c for c in letters if not unicodedata.combining(c)))
    words = "-".join(re.findall(r"[^\W_]+", bare))
    if len(words) > _LONGEST_SLUG:  # Cut at a word's end, if there is one.
        words = words[: _LONGEST_SLUG + 1].rpartition("-")[0] or words[:_LONGEST_SLUG]
    return words.encode()[:_MOST_BYTES].decode(errors="ignore").strip("-") or "untitled"
