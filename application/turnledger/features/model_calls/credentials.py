"""Finds the credentials in a call's parameters, so that they are left out of its record.

Replay never uses these rules, so changing them cannot break a call that is already stored.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

REDACTED = "[redacted]"

# A name is matched as lower-case words with underscores, however it was spelled.
_NAME = re.compile(
    r"""(?:.*_)?(?:
        pass(?:word|wd|phrase)s? | pwd | secrets? | secret_(?:value|string) | credentials?(?:_json)?
      | o?auth | (?:auth|authorization|authentication)(?:_header)? | bearer | jwt | pat
      | cookies? | headers | connection_string | (?:extra|default)_query | query_params
      | (?:api|access|auth|bearer|refresh)_?tokens?
      | (?:api|access|secret|private|subscription|account|license|master|admin|signing|encryption
           |auth|app|client|service|functions?|embedding|virtual)_?keys?(?:_id)?
    )""",
    re.VERBOSE,
)
_MODEL_TOKEN = re.compile(
    r"(?:.*_)?(?:bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|image|special|per)_token"
)
_LOOKUP_KEY = re.compile(r"(?:.*_)?(?:cache|routing|idempotency|partition|public)_key")
_QUERY_NAME = re.compile(r"(?:.*_)?(?:key|sig|signature|code)")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")

_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]{0,30}://)?(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*)"
    r"(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#(?P<fragment>.*))?",
    re.DOTALL,
)
_LONE_URL = re.compile(r"\s*[A-Za-z][\w+.-]{0,30}://\S+\s*")
_BEARER = re.compile(r"Bearer \S{8,}|sk-[\w-]{20,}")
_PLAIN_WORD = re.compile(r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,4})\d{0,2}|v\d+[a-z]*\d?|\d{0,4}")

# The model reads these as they are, and the guard sends `system` from its record.
_PROMPTS = ("system", "instructions", "prediction")
_CONVERSATIONS = ("input", "messages")
# The names in these describe the caller's data. So do those in a schema.
_DESCRIPTIONS = ("input_examples", "filters", "guided_json")
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean")
# Beside a secret these only say what it is for, and an error's own words may well include them.
_LABELS = ("type", "name", "domain")
_SHORTEST_ECHO = 6


class Credentials:
    """Takes them out of parameters, and remembers them in case the provider repeats one."""

    def __init__(self) -> None:
        self._found: set[str] = set()

    def taken_from(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of those parameters without them."""
        options = {n: v for n, v in params.items() if n not in (*_PROMPTS, *_CONVERSATIONS)}
        kept = self._fields(options, is_mcp=False)
        kept |= {name: params[name] for name in _PROMPTS if name in params}
        kept |= {name: self._items(params[name]) for name in _CONVERSATIONS if name in params}
        return {name: kept[name] for name in params if name in kept}

    def masked(self, value: Any) -> Any:
        """That JSON value, with `REDACTED` for each credential that was found."""
        if isinstance(value, str):
            for secret in sorted(self._found, key=len, reverse=True):
                value = value.replace(secret, REDACTED)
        elif isinstance(value, dict):
            return {name: self.masked(item) for name, item in value.items()}
        elif isinstance(value, list):
            return [self.masked(item) for item in value]
        return value

    def _items(self, conversation: Any) -> Any:
        """What was said stays as it is, but an item may also declare tools."""
        if not isinstance(conversation, list):
            return conversation
        return [
            item | {"tools": self._value(item["tools"], "tools", is_mcp=False)}
            if isinstance(item, dict) and "tools" in item
            else item
            for item in conversation
        ]

    def _fields(self, fields: Mapping[str, Any], *, is_mcp: bool) -> dict[str, Any]:
        is_mcp = is_mcp or "mcp" in (fields.get("type"), fields.get("kind"))
        kept = {}
        for spelled, value in fields.items():
            name = _words(spelled)
            if _is_description(name, value):
                kept[spelled] = value
            elif _is_credential(name, value, fields):
                self._remember(value)
            else:
                below = is_mcp or name == "server_url" or "mcp" in name.split("_")
                kept[spelled] = self._value(value, name, is_mcp=below)
        return kept

    def _value(self, value: Any, name: str, *, is_mcp: bool) -> Any:
        if isinstance(value, Mapping):
            return self._fields(value, is_mcp=is_mcp)
        if isinstance(value, list):
            return [self._value(item, name, is_mcp=is_mcp) for item in value]
        if not isinstance(value, str):
            return value
        if _LONE_URL.fullmatch(value) or (is_mcp and name.endswith("url")):
            return self._url(value, is_mcp=is_mcp)
        if _BEARER.fullmatch(value):
            self._remember(value)
            return REDACTED
        return value

    def _url(self, url: str, *, is_mcp: bool) -> str:
        """An MCP server may take its key under any name, or as a part of its path."""
        parts = _URL.fullmatch(url.strip())
        assert parts is not None
        secrets = parts["user"].split(":") if parts["user"] else []
        segments = parts["path"].split("/")
        for place, before in enumerate(segments[:-1] if is_mcp else (), 1):
            is_named = _words(before) in ("key", "api_key", "apikey", "token", "secret")
            if segments[place] and (is_named or _looks_secret(segments[place])):
                secrets.append(segments[place])
                segments[place] = REDACTED
        cleaned = f"{parts['scheme'] or ''}{parts['host']}{'/'.join(segments)}"
        for mark, pairs in (("?", parts["query"]), ("#", parts["fragment"])):
            kept = []
            for pair in pairs.split("&") if pairs else ():
                name, _, value = pair.partition("=")
                name = _words(unquote(name))
                if is_mcp or _QUERY_NAME.fullmatch(name) or _names_credential(name):
                    secrets.append(value or pair)
                else:
                    kept.append(pair)
            cleaned += mark + "&".join(kept) if kept else ""
        self._remember([*secrets, *map(unquote, secrets)])
        return cleaned if secrets else url

    def _remember(self, value: object) -> None:
        # The last word of "Bearer abc" is what a server would quote.
        texts = (
            part for text in _texts(value, _LABELS) for part in (text, text.rpartition(" ")[2])
        )
        self._found.update(text for text in texts if len(text) >= _SHORTEST_ECHO)


def _is_description(name: str, value: object) -> bool:
    if name in _DESCRIPTIONS or name.endswith("schema"):
        return True
    if not isinstance(value, Mapping):
        return False
    # Not every `parameters` is a schema: a data source's holds its key.
    if name == "parameters" and "properties" in value:
        return True
    has_type = _words(value.get("type")) in _JSON_TYPES and "value" not in value
    return has_type or any(keyword in value for keyword in ("$schema", "$defs", "$ref", "anyOf"))


def _is_credential(name: str, value: object, siblings: Mapping[str, Any]) -> bool:
    if not any(_texts(value)):  # A count, a switch, or the settings of a tool named `get_secret`.
        return type(value) is int and name.endswith(("password", "secret", "api_key"))
    if name == "env":
        return isinstance(value, Mapping)
    if name == "key" and (
        "endpoint" in siblings or _names_credential(_words(siblings.get("type")))
    ):
        return True
    if name == "value":
        return any(_names_credential(_words(siblings.get(label))) for label in ("name", "key"))
    if _names_credential(name):
        return True
    may_be_one = name.rpartition("_")[2] == "key" and not _LOOKUP_KEY.fullmatch(name)
    return may_be_one and isinstance(value, str) and _looks_secret(value)


def _names_credential(name: str) -> bool:
    is_token = name.rpartition("_")[2] == "token" and not _MODEL_TOKEN.fullmatch(name)
    return is_token or bool(_NAME.fullmatch(name))


def _looks_secret(text: str) -> bool:
    """Whether it is anything but a short name, or ordinary words and version numbers."""
    words = re.split(r"[-_.@ ]", text)
    is_plain = len(text) < 8 or all(map(_PLAIN_WORD.fullmatch, words))
    return text.startswith("sk-") or not is_plain


def _words(name: object) -> str:
    return _WORD_BREAK.sub("_", name).lower().strip("_") if isinstance(name, str) else ""


def _texts(value: object, but: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if name not in but]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, but)
