"""Ledger messages, as the `system` and `messages` of an Anthropic request."""

import re
from collections.abc import Sequence

from turnledger_domain.blocks import Text
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import notices
from turnledger_infrastructure.formats.anthropic.blocks import write_block, write_result
from turnledger_infrastructure.formats.anthropic.cache_marks import keep_last_cache_marks
from turnledger_infrastructure.formats.anthropic.reader import FORMAT
from turnledger_infrastructure.formats.anthropic.thinking import is_signed
from turnledger_infrastructure.formats.arrangement import Round, arrange
from turnledger_infrastructure.formats.call_ids import CallIds
from turnledger_infrastructure.formats.portable import as_text, headed, stray_as_user_text
from turnledger_infrastructure.formats.spelling import Json, bare_text, is_blank, noted, with_extra

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


def write(messages: Sequence[Message]) -> Json:
    ids = CallIds(_CALL_ID, reusable=False)
    request = _Request(ids)
    for step in arrange(FORMAT, messages, ids, is_signed):
        if isinstance(step, Round):
            request.add_round(step)
        elif step.role == "system":
            request.add_system(step)
        elif step.result:
            request.add(stray_as_user_text(step, step.result))
        else:
            request.add(step)
    return request.finish()


class _Request:
    def __init__(self, ids: CallIds) -> None:
        self._ids = ids
        self._server_ids: dict[str, str] = {}
        self._system: list[Json] = []
        self._system_is_list = False
        self._messages: list[Json] = []
        # Whether a later system message may keep its role depends on what comes next.
        self._unplaced: list[Message] = []

    def add(self, message: Message) -> None:
        if blocks := self._blocks(message):
            self._place_system(legal=message.role == "assistant")
            if noted(message, "joined") and message.role == "user" and self._ends_on("tool_result"):
                self._messages[-1]["content"] += blocks
            else:
                self._append(message, blocks)

    def add_round(self, step: Round) -> None:
        if all(message.origin for message in step.response):
            for message in step.response:
                self.add(message)
        else:
            content = tuple(block for message in step.response for block in message.content)
            self.add(Message("assistant", content))
        for index, answer in enumerate(step.answers):
            if index == 0 or noted(answer.message, "apart"):
                self._messages.append({"role": "user", "content": []})
            self._messages[-1]["content"].append(write_result(answer))
            with_extra(self._messages[-1], answer.message.extra)

    def add_system(self, message: Message) -> None:
        if self._messages:
            self._unplaced.append(message)
            return
        self._system_is_list |= noted(message, "content") == "list"
        self._system += self._blocks(Message("system", _words(message)))

    def finish(self) -> Json:
        self._place_system(legal=True)
        if self._messages and self._messages[-1]["role"] == "assistant":
            _trim_prefill(self._messages[-1])
        keep_last_cache_marks(self._system, self._messages)
        if not self._system:
            return {"messages": self._messages}
        system = None if self._system_is_list else bare_text(self._system)
        return {"system": system or self._system, "messages": self._messages}

    def _blocks(self, message: Message) -> list[Json]:
        written = (write_block(block, message.role) for block in message.content)
        return [block for block in written if block and self._pair_server_tool(block)]

    def _pair_server_tool(self, block: Json) -> bool:
        """Keep a server tool's id unique too. False for a result whose call is gone."""
        if block["type"].endswith("_tool_use"):
            wanted = str(block.get("id"))
            block["id"] = self._server_ids[wanted] = self._ids.claim(wanted, native=True)
        elif block["type"].endswith("_tool_result"):
            block["tool_use_id"] = self._server_ids.get(str(block.get("tool_use_id")))
            return block["tool_use_id"] is not None
        return True

    def _append(self, message: Message, blocks: list[Json]) -> None:
        if not self._messages and message.role != "user":
            self._messages.append({"role": "user", "content": notices.OPENING})
        usual = "list" if message.role == "assistant" and message.origin else "text"
        form = noted(message, "content") or usual
        content = (bare_text(blocks) if form == "text" else None) or blocks
        written: Json = {"role": message.role}
        if blocks or form != "absent":
            written["content"] = content
        self._messages.append(with_extra(written, message.extra))

    def _place_system(self, *, legal: bool) -> None:
        if not self._unplaced:
            return
        unplaced, self._unplaced = self._unplaced, []
        last_foreign = max((i for i, m in enumerate(unplaced) if not m.origin), default=-1)
        for index, message in enumerate(unplaced):
            blocks = self._blocks(message)
            may_follow = self._messages[-1]["role"] != "assistant" or self._ends_on("_tool_result")
            if legal and may_follow and index > last_foreign:
                if blocks or (message.extra or {}).get("output_config"):
                    self._append(message, blocks)
            elif words := _words(message):
                marked = Message("user", headed(notices.SYSTEM, words))
                self._append(marked, self._blocks(marked))

    def _ends_on(self, kind: str) -> bool:
        content = self._messages[-1].get("content") if self._messages else None
        return isinstance(content, list) and bool(content) and content[-1]["type"].endswith(kind)


def _words(message: Message) -> tuple[Text, ...]:
    texts = (b if isinstance(b, Text) else Text(as_text(b)) for b in message.content)
    return tuple(text for text in texts if not is_blank(text.text))


def _trim_prefill(message: Json) -> None:
    content = message["content"]
    if isinstance(content, str):
        message["content"] = content.rstrip()
    elif content[-1]["type"] == "text":
        content[-1]["text"] = content[-1]["text"].rstrip()
