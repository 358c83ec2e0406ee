"""Hypothesis strategies for messages: hand-built, or parsed from any provider.

Ids come from a small pool, so that lists of these messages pair up, repeat and go astray by chance.
"""

import json

from hypothesis import strategies as st

from turnledger_domain.blocks import Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import FORMATS, parse

one = st.sampled_from


def _object(optional=None, **fields):
    """A dict with these fields, each given as a strategy or as its one value."""

    def drawn(values):
        return {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in values.items()}

    return st.fixed_dictionaries(drawn(fields), optional=drawn(optional or {}))


def _few(elements, least=0):
    return st.lists(elements, min_size=least, max_size=3)


texts = one(["hello", "", " \n", "ends in a space ", "nul\x00", "half \ud83d", "日本語"]) | st.text(
    max_size=8
)
call_ids = one(["a", "a", "a", "b", "b", "a_2", "", " ", "fn.get:0", "x" * 50, "y" * 70])
tool_names = one(["search", "files.read", ""])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | texts,
    lambda inner: _few(inner) | st.dictionaries(one(["q", "type", "text"]), inner, max_size=2),
    max_leaves=4,
)
arguments = json_values.map(json.dumps) | one(
    ["{}", '{"q": 1}', "", "{", '{"n": NaN}', '{"n": 1e999}', '{"q": "\\ud83d"}', "[" * 5000]
)

_media = st.builds(
    Media,
    one(["image", "document", "audio"]),
    one([None, "image/png", "image/tiff", "application/pdf", "audio/wav"]),
    one([None, "", "QUJD"]),
    one([None, "https://example.com/a", "data:image/png;base64,QUJD", "file:///a"]),
    one([None, "a.pdf"]),
)
_parts = st.builds(Text, texts) | _media | st.builds(Opaque, _object(type="novel"), texts)
_reasoning = st.builds(Reasoning, texts, one([None, "sig"]), one([None, "enc"]))
_calls = st.builds(ToolCall, call_ids, tool_names, arguments)
_results = st.builds(
    ToolResult,
    call_ids,
    _few(_parts).map(tuple),
    st.booleans(),
    one([None, None, None, "unknown", "denied", "late"]),
)
_names = one([None, "alice", "Alice Smith"])
hand_built = st.one_of(
    st.builds(
        Message, one(["system", "user", "context", "summary"]), _few(_parts).map(tuple), _names
    ),
    st.builds(Message, st.just("assistant"), _few(_calls | _parts | _reasoning).map(tuple), _names),
    st.builds(Message, st.just("tool"), st.tuples(_results), _names),
)


def _anthropic():
    marked = {"cache_control": {"type": "ephemeral"}}
    text = _object(marked, type="text", text=texts)
    source = st.one_of(
        _object(type="base64", media_type=one(["image/png", "application/pdf"]), data="QUJD"),
        _object(type="url", url="https://example.com/a"),
        _object(type="file", file_id="file_1"),
        _object(type="text", media_type="text/plain", data=texts),
    )
    part = text | _object(marked, type=one(["image", "document"]), source=source)
    result = _object(
        {"content": texts | _few(part), "is_error": st.booleans(), **marked},
        type="tool_result",
        tool_use_id=call_ids,
    )
    by_model = st.one_of(
        _object(marked, type="tool_use", id=call_ids, name=tool_names, input=json_values),
        text,
        _object({"signature": one(["sig", ""])}, type="thinking", thinking=texts),
        _object(type="redacted_thinking", data="enc"),
        _object(type="server_tool_use", id=call_ids, name="web_search", input={}),
        _object(type="web_search_tool_result", tool_use_id=call_ids, content=[]),
        _object(type="compaction", content=st.none() | texts),
    )
    return st.one_of(
        _object(role="user", content=texts | _few(result | part)),
        _object(role="assistant", content=texts | _few(by_model)),
        _object(role="system", content=texts | _few(text)),
    )


def _chat():
    text = _object(type="text", text=texts)
    part = st.one_of(
        text,
        _object(type="image_url", image_url=_object(url="data:image/png;base64,QUJD")),
        _object(type="file", file=_object(file_id="file_1")),
        _object(type="input_audio", input_audio=_object(data="QUJD", format="mp3")),
        _object(type="refusal", refusal=texts),
    )
    content = texts | _few(part)
    function = _object(name=tool_names, arguments=arguments)
    call = _object(id=call_ids, type="function", function=function) | _object(
        id=call_ids, type="custom", custom=_object(name=tool_names, input=texts)
    )
    said = {"content": st.none() | content, "refusal": st.none() | texts, "thought": texts}
    return st.one_of(
        _object({"name": "alice"}, role=one(["user", "system", "developer"]), content=content),
        _object({**said, "tool_calls": _few(call)}, role="assistant"),
        _object(said, role="assistant", function_call=function),
        _object(role="tool", tool_call_id=call_ids, content=content),
        _object(role="function", name=tool_names, content=st.none() | texts),
    )


def _responses():
    item_id = {"id": one(["item_1", "item_2", "item_3", "item_4", None])}
    part = st.one_of(
        _object(type=one(["input_text", "output_text"]), text=texts),
        _object(type="output_text", text=texts, annotations=[]),
        _object(type="refusal", refusal=texts),
        _object(type="input_image", image_url="data:image/png;base64,QUJD"),
        _object(type="input_file", file_url="https://example.com/a"),
    )
    content = texts | _few(part)
    role = one(["user", "assistant", "assistant", "system", "developer"])
    summary = _few(_object(type="summary_text", text=texts))
    output = one(["function_call_output", "custom_tool_call_output"])
    built_in = one(["computer_call", "computer_call_output", "local_shell_call"])
    return st.one_of(
        _object({**item_id, "type": "message"}, role=role, content=content),
        _object({**item_id, "encrypted_content": "enc"}, type="reasoning", summary=summary),
        _object(item_id, type="function_call", call_id=call_ids, name="f", arguments=arguments),
        _object(item_id, type="custom_tool_call", call_id=call_ids, name="f", input=texts),
        _object(item_id, type=output, call_id=call_ids, output=content),
        _object(item_id, type="web_search_call", status="completed"),
        _object(item_id, type=built_in, call_id=call_ids),
    )


wire_messages = dict(zip(FORMATS, (_anthropic(), _chat(), _responses()), strict=True))
"""For each format, one well-formed message or item as its provider writes it."""


def _parsed(format):
    return _few(wire_messages[format], least=1).map(lambda wire: parse(format, wire))


_runs = st.one_of(_few(hand_built, least=1), *map(_parsed, FORMATS))

messages = _runs.map(lambda run: admit(run[-1]))
"""One admitted message of any role and origin."""

histories = st.lists(_runs, max_size=6).map(lambda runs: [admit(m) for run in runs for m in run])
"""Admitted messages of mixed origins in any order, as only a foreign history may be."""
