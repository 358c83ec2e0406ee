"""A user's export as JSON that a person can read, with no hashes, salts or others' words."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from typing import Any

from turnledger.text.escape import UNPRINTABLE
from turnledger_domain.session.events import Appended
from turnledger_domain.streams import StreamId


def readable(record: Iterable[bytes], tenant: str, user: str, now: datetime) -> Iterator[bytes]:
    """One document, an event at a time. It is made from the record, so the two cannot disagree."""
    opening = _json({"tenant": tenant, "user": user, "exported_at": now.isoformat()})
    yield f'{opening[:-2]},\n  "streams": ['.encode()
    lines = (line for line in map(json.loads, record) if _is_theirs(line, user))
    for count, (name, events) in enumerate(groupby(lines, lambda line: line["header"]["stream"])):
        stream = StreamId.parse(name)
        assert stream is not None
        about = _json({"kind": stream.kind.removeprefix("turnledger."), "id": stream.id})
        yield f'{"," * bool(count)}\n{_shifted(about[:-2], 4)},\n      "events": ['.encode()
        for number, line in enumerate(events):
            yield f"{',' * bool(number)}\n{_shifted(_json(_event(line)), 8)}".encode()
        yield b"\n      ]\n    }"
    yield b"\n  ]\n}\n"


def _is_theirs(line: dict[str, Any], user: str) -> bool:
    """An excerpt that only quotes them, such as another user's summary, is that other user's."""
    if "header" not in line:
        return False
    return not line.get("excerpt") or (line.get("body") or {}).get("actor") == user


def _event(line: dict[str, Any]) -> dict[str, Any]:
    header, body = line["header"], line.get("body")
    event = {name: header[name] for name in ("version", "time", "type")}
    if body is None:
        return event | {"erased": True}
    facts = {} if header["type"] == Appended.event_type else header.get("facts", {})
    # Sources may name another user's session, which sharing a fact does not reveal.
    data = {name: value for name, value in (facts | body["data"]).items() if name != "made_from"}
    return event | ({"actor": body["actor"]} if "actor" in body else {}) | {"data": data}


def _json(value: object) -> str:
    """Every script stays as it is written, and only what a terminal would act on is escaped."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], text).replace(
        "\x7f", "\\u007f"
    )


def _shifted(text: str, columns: int) -> str:
    return "\n".join(" " * columns + line for line in text.split("\n"))
