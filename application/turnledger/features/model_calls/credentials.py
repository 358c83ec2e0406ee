"""Finds the credentials in a call's parameters, so that they are left out of its record.

Replay never uses these rules, so changing them cannot break a call that is already stored.

Left out, at any depth:
- A field that is named like a credential, in any spelling, and a mapping under `env`. Counts such
  as `max_tokens` stay.
- Another field whose name ends in `key`, unless its value is ordinary words or it is a key for
  looking things up, such as a cache or idempotency key.
- A URL's user, password and credential parameters. An MCP server's URL loses its whole query.

These read `[redacted]`:
- The value of `--api-key`, `API_KEY=`, `Authorization:` and the like, in a command or a header.
- A value such as `Bearer …` or `sk-…`, and a segment of an MCP server's path that looks like a key.
- Any of a call's credentials that the provider repeats in an error.

Messages, the system prompt, `prompt.variables`, JSON schemas and a tool's examples stay whole.
Digests are made from what is left, so none can confirm a guess at a credential.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

REDACTED = "[redacted]"

# A name is matched as lower-case words with underscores, however it was spelled.
_NAME = re.compile(
    r""".*(?:pass(?:word|wd|phrase)|secret|apikey)s? | (?:.*_)?(?:
        pwds? | secret_(?:value|string)s? | credentials?(?:_json)?
      | o?auth | (?:auth|authorization|authentication)(?:_header)? | bearer | jwts? | pats?
      | cookies? | headers | connection_strings? | (?:extra|default)_query | query_params
      | (?:api|access|auth|bearer|refresh)_?tokens?
      | (?:api|access|secret|private|subscription|account|license|master|admin|signing|encryption
           |auth|app|client|service|functions?|embedding|virtual|open_?ai)_?keys?(?:_id)?
    )""",
    re.VERBOSE,
)
_MODEL_TOKEN = re.compile(
    r"""(?:.*_)?(?:
        (?:bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|image|special|per)_?tokens?
      | (?:max|min|num|n)_(?:.*_)?tokens
      | (?:max|budget|input|output|prompt|completion|reasoning|thinking|total|cached|context
           |banned|bad|suppress|added)_?tokens
    )""",
    re.VERBOSE,
)
_LOOKUP_KEY = re.compile(
    r"(?:.*_)?(?:cache|routing|idempotency|partition|public|issue|ticket|sort|object|foreign)_keys?"
)
_TRACKER_KEY = re.compile(r"[A-Z]{2,10}(?:-\d{1,7})?")
_QUERY_NAME = re.compile(r"(?:.*_)?(?:key|sig|signature|code)")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[^A-Za-z0-9]+")

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"(?P<name>[\w.-]+)(?:=|:(?!//)\s*)(?P<value>\S.*)", re.DOTALL)
_COMMAND_LINES = ("args", "argv", "arguments", "command", "cmd", "flags", "commands", "script")
# Every setting that these give is private, whatever it is called.
_PRIVATE_SETTINGS = {"header": ":", "env": "="}
_PRIVATE_FLAGS = {"header": "header", "h": "header", "env": "env", "e": "env"}

_URL = re.compile(
    r"""(?P<scheme>(?P<web>(?i:https?|wss?)://) | (?:jdbc:)?[A-Za-z][\w+.-]{0,30}://)?
    (?:(?P<user>
        # A password is often not escaped, so it may hold what would otherwise end the host.
        (?(web)(?!)|[^/?\#:\[]*:[^?]*)
      | [^/?\#]*
      | [^/?\#:\[]*:(?!\d+(?:/|$)).*
    )@)?
    (?P<host>[^/?\#]*) (?P<path>[^?\#]*) (?:\?(?P<query>[^\#]*))? (?:\#(?P<fragment>.*))?""",
    re.DOTALL | re.VERBOSE,
)
_LONE_URL = re.compile(r"\s*(?:jdbc:)?[A-Za-z][\w+.-]{0,30}://\S+\s*")
_BEARER = re.compile(r"Bearer \S{8,}|sk-[\w-]{20,}")
_WITHIN = re.compile(
    r"""(?<![\w-])(?:
        (?:jdbc:)?[A-Za-z][\w+.-]{0,30}://[^\s"'<>]+ | Bearer\ [\w.~+/=-]{8,} | sk-[\w-]{20,}
    )""",
    re.VERBOSE,
)
_PAIR = re.compile(
    r"""(?P<lead>(?<![^\s;,{"'])(?P<name>[\w.-]{1,64})(?:=["']?|":\s{0,8}(?P<json>")))
    (?P<value>(?(json)(?:[^"\\]|\\.)+|(?:(?<=")[^"]+|(?<=')[^']+|[^\s;"']+)))""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""'[^']*'|(?<!\\)"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SHELL_WORD = re.compile(rf"((?:{_QUOTED.pattern}|[^\s;&|]|(?<=\S)&(?=\w))+)", re.DOTALL)
_PLAIN_WORD = re.compile(r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,4})\d{0,2}|v\d+[a-z]*\d?|\d{0,4}")

# The model reads these as they are, and the guard sends `system` from its record.
_PROMPTS = ("system", "instructions", "prediction")
_PROSE = (
    *("description", "server_description", "instructions", "prompt", "text", "content"),
    *("stop", "stop_sequences", "definition", "grammar", "guided_grammar", "guided_regex"),
)
_CONVERSATIONS = ("input", "messages")
# The names in these describe the caller's data. So do those in a schema.
_DESCRIPTIONS = ("input_examples", "filters", "guided_json", "parameter_definitions")
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SCHEMA_MARKS = {"$schema", "$ref", "anyOf", "oneOf", "allOf", *_NAMED_SCHEMAS}
_SAMPLES = {"default", "const", "enum", "example", "examples"}
_ANNOTATIONS = {
    *("type", "title", "description", "format", "pattern", "required", "dependentRequired"),
    *("dependencies", "discriminator", "$schema", "$id", "$ref", "$comment"),
}
_SUBSCHEMAS = {
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "items", "prefixItems", "contains"),
    *("additionalProperties", "propertyNames", *_NAMED_SCHEMAS),
}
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

    def _fields(
        self, fields: Mapping[str, Any], *, is_mcp: bool, under: str = "", is_schema: bool = False
    ) -> dict[str, Any]:
        """Only a schema's keywords are trusted: any mapping can say `"type": "object"`."""
        is_mcp = is_mcp or "mcp" in (fields.get("type"), fields.get("kind"))
        is_schema = is_schema or _is_schema(fields)
        kept = {}
        for spelled, value in fields.items():
            name = _words(spelled)
            if under in _NAMED_SCHEMAS and (_is_schema(value) or _has_only_keywords(value)):
                kept[spelled] = self._fields(value, is_mcp=False, is_schema=True)
            elif _is_description(under, name) or (is_schema and spelled in _SAMPLES | _ANNOTATIONS):
                kept[spelled] = value
            elif is_schema and spelled in _SUBSCHEMAS:
                kept[spelled] = self._value(value, spelled, is_mcp=is_mcp)
            elif _is_credential(name, value, fields) and not _only_declares(value):
                self._remember(value)
            else:
                below = is_mcp or name == "server_url" or "mcp" in name.split("_")
                kept[spelled] = self._value(value, name, is_mcp=below)
        return kept

    def _value(self, value: Any, name: str, *, is_mcp: bool) -> Any:
        if isinstance(value, Mapping):
            is_schema = name in _SUBSCHEMAS - _NAMED_SCHEMAS and _has_only_keywords(value)
            return self._fields(value, is_mcp=is_mcp, under=name, is_schema=is_schema)
        if isinstance(value, list):
            return [
                self._argument(item, _words(before), is_mcp=is_mcp)
                if _is_flag(before) and isinstance(item, str) and not item.startswith("--")
                else self._value(item, name, is_mcp=is_mcp)
                for before, item in pairwise([None, *value])
            ]
        if not isinstance(value, str):
            return value
        if _LONE_URL.fullmatch(value) or (is_mcp and name.endswith("url")):
            return self._url(value, is_mcp=is_mcp)
        if _BEARER.fullmatch(value):
            return self._redacted(value)
        if (kept := self._setting(value, name, is_mcp=is_mcp)) != value or name in _PROSE:
            return kept
        if name in _COMMAND_LINES and len(value.split(maxsplit=1)) > 1:
            value = self._command(value, is_mcp=is_mcp)
        value = _PAIR.sub(self._pair, value)
        return _WITHIN.sub(lambda found: self._within(found[0], is_mcp=is_mcp), value)

    def _command(self, line: str, *, is_mcp: bool) -> str:
        """A whole command line is read as its list of arguments, and keeps its spacing."""
        parts = _SHELL_WORD.split(line)
        words = [_QUOTED.sub(lambda found: found[0][1:-1], word) for word in parts[1::2]]
        for place, kept in enumerate(self._value(words, "args", is_mcp=is_mcp)):
            if kept != words[place]:
                parts[2 * place + 1] = (
                    shlex.quote(kept) if _QUOTED.search(parts[2 * place + 1]) else kept
                )
        return "".join(parts)

    def _pair(self, found: re.Match[str]) -> str:
        """As in a connection string, or in JSON that is given as text."""
        is_secret = _names_credential(_words(found["name"])) and not found["value"].isdigit()
        return found["lead"] + self._redacted(found["value"]) if is_secret else found[0]

    def _within(self, text: str, *, is_mcp: bool) -> str:
        if "://" in text:
            return self._url(text, is_mcp=is_mcp)
        return self._redacted(text) if _looks_secret(text.removeprefix("Bearer ")) else text

    def _argument(self, text: str, name: str, *, is_mcp: bool) -> Any:
        """What a flag or a setting with this name is given."""
        if not name.startswith("no_") and _is_credential(name, text, {}):
            return self._redacted(text)
        return self._value(text, _PRIVATE_FLAGS.get(name, "args"), is_mcp=is_mcp)

    def _setting(self, text: str, under: str, *, is_mcp: bool) -> str:
        """`--name=value`, `NAME=value` or `Name: value`, where it cannot be prose."""
        if not (setting := _SETTING.fullmatch(text)):
            return text
        name, value, lead = _words(setting["name"]), setting["value"], text[: setting.start(2)]
        if _PRIVATE_SETTINGS.get(under) == text[setting.end("name")] or name.endswith(
            "authorization"
        ):
            return lead + self._redacted(value)
        if not (under in _COMMAND_LINES or _is_flag(setting["name"])):
            return text
        if _is_credential(name, value, {}):
            return lead + self._redacted(value)
        below = "" if under in _PRIVATE_SETTINGS else _PRIVATE_FLAGS.get(name, "")
        nests = below or _LONE_URL.fullmatch(value) or _BEARER.fullmatch(value)
        return lead + str(self._value(value, below, is_mcp=is_mcp)) if nests else text

    def _redacted(self, secret: str) -> str:
        self._remember(secret)
        return REDACTED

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


def _is_description(under: str, name: str) -> bool:
    is_prompt = (under, name) == ("prompt", "variables")
    return is_prompt or name in _DESCRIPTIONS or name.endswith("schema")


def _is_schema(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    types = value["type"] if isinstance(value.get("type"), list) else [value.get("type")]
    return any(_words(each) in _JSON_TYPES for each in types) or not _SCHEMA_MARKS.isdisjoint(value)


def _has_only_keywords(value: object, *, samples: bool = True) -> bool:
    """Those that hold no text, such as `minLength`, need no list."""
    keywords = _ANNOTATIONS | _SUBSCHEMAS | (_SAMPLES if samples else set())
    return isinstance(value, Mapping) and all(
        name in keywords or not any(_texts(item)) for name, item in value.items()
    )


def _only_declares(value: object) -> bool:
    return _is_schema(value) and _has_only_keywords(value, samples=False)


def _is_flag(value: object) -> bool:
    return isinstance(value, str) and bool(_FLAG.fullmatch(value))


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
    if name.endswith("tokens") and all(text.isdigit() for text in _texts(value)):
        return False
    if _names_credential(name):
        return True
    last = name.rpartition("_")[2]
    may_be_one = last == "keys" or (last == "key" and isinstance(value, str))
    return (
        may_be_one
        and not _LOOKUP_KEY.fullmatch(name)
        and any(_looks_secret(text) and not _TRACKER_KEY.fullmatch(text) for text in _texts(value))
    )


def _names_credential(name: str) -> bool:
    is_token = name.endswith(("token", "tokens")) and not _MODEL_TOKEN.fullmatch(name)
    return is_token or bool(_NAME.fullmatch(name))


def _looks_secret(text: str) -> bool:
    """Whether it is anything but a short name, or ordinary words and version numbers."""
    words = re.split(r"[-_.@ ]", text)
    is_plain = len(text) < 8 or all(map(_PLAIN_WORD.fullmatch, words))
    return text.startswith("sk-") or not is_plain


def _words(name: object) -> str:
    """Without the number that tells one of several apart, as in `api_key_2` or `tokenV2`."""
    words = _WORD_BREAK.sub("_", name).lower() if isinstance(name, str) else ""
    return words.rstrip("_0123456789").removesuffix("_v").lstrip("_")


def _texts(value: object, but: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if name not in but]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, but)
