"""Tells what kind of complaint an error makes, in words that no list has met.

An overflow says three things in one sentence: that the *input* is *too much*, by a measure of
*length*. Its look-alikes say two of them, or add a period, money, or another part of the request.
"""

import re
from collections.abc import Iterable, Iterator

# A complaint comes first. What follows may be a quotation of the request.
_OPENING = 600


def _any(*phrases: str) -> re.Pattern[str]:
    return re.compile("|".join(phrases))


_INPUT = _any(
    r"\b(?:inputs?|prompts?|context|ctx|messages|conversation|history|sequence|seq)\b",
    r"\b(?:requested|total|request|combined) (?:\w+ ){0,2}(?:tokens?|length)\b",
    r"\btokens? (?:count|in (?:the )?request)\b|\bnumber of tokens\b",
    r"\b(?:request|message|text|query)\b.*\b(?:tokens|model)\b",
    r"\bmodel(?:'s)? (?:\w+ ){0,2}(?:token limit|len(?:gth)?)\b",
    r"\btoo many tokens\b.*\d",
    r"输入|上下文|提示词|对话|消息|请求.{0,6}tokens?|入力|コンテキスト|プロンプト",
)
_TOO_MUCH = _any(
    r"exceed|overflow|surpass|\btoo (?:long|large|big|many)\b",
    r"\bbeyond\b|\bout of (?:range|context)",
    r"\b(?:longer|larger|greater|bigger|more|higher) than\b",
    r"\b(?:over|above) (?:the |its )?(?:\w+ )?(?:limit|max)",
    r"\b(?:is|are) (?:over|above) (?:\S+ ){0,4}(?:limit|max|window)",
    r"\d.*\b(?:supports?|accepts?|allows?) (?:only|up to|at most) \d|\d ?> ?max",
    r"\b(?:must|should) (?:be|have) (?:<|\[|less|fewer|shorter|smaller|at most|under|within|in )",
    r"(?:not|n't|unable to) fit\b|\b(?:is|was) full\b",
    r"\b(?:limit|length|window) (?:\w+ ){0,2}reached",
    r"\breached (?:\w+ ){0,3}(?:limit|length|window)\b",
    r"\d\)? ?(?:tokens )?>=? ?\(?\d|\bcan only handle\b",
    r"\d.*\b(?:but|while|however)\b.*\b(?:max|limit|context|only|window).*\d|\bvalid range\b",
    r"超过|超出|超长|过长|太长|超限|超え|長すぎ",
)
_LENGTH = _any(
    r"token|\blen(?:gth)?\b|\blong(?:er)?\b|\b(?:context|ctx|window)\b",
    r"\b(?:prompt|conversation|history|input) (?:is )?too (?:large|big)\b",
    r"长|上下文|長|トークン",
)

_PERIOD = _any(
    r"(?:\bper[ -]|/ ?|\b(?:each|every|a|this|last) )(?:\d+ ?)?"
    r"(?:sec|second|min|minute|hour|day|week|month)s?\b",
    r"\b(?:[io]?tpm|tpd|tph|rpm|rpd|qps|qpm|hourly|daily|weekly|monthly|quotas?|allowance)\b",
    r"\brate[ -]?limit|throttl|too many requests|concurren|\bretry (?:after|in)\b|\btry again in\b",
    r"\busage (?:limit|cap)|\bresets? (?:at|in|on)\b|限流|频率|每分钟|每[天日]|并发|配额",
)
_MONEY = _any(
    r"\b(?:credits?|balance|billing|payment|afford|funds|spend(?:ing)?|arrearage)\b",
    r"\binsufficient quota\b",
    r"\b(?:subscription|(?:free|trial) (?:tier|plan|account)|paid account)\b",
    r"\b(?:team|org|organi[sz]ation|account|project)\b.{0,30}\bbudget\b",
    r"\bbudget\b.{0,30}\b(?:team|org|organi[sz]ation|account|project)\b",
    r"\bbudget has been\b|\b(?:exceeded|max) budget\b|余额|欠费|额度",
)
_OUTPUT = _any(
    r"\bmax(?:imum)? (?:new|output|completion|gen) (?:tokens?|len(?:gth)?)\b|\boutput limit\b",
    r"\b(?:output|completion|generation|response) (?:tokens?|length)\b",
    r"\bn predict\b|\bmax-tokens\b",
    r"\bmax(?:imum)? tokens (?:value|param|must|should|cannot|is too|exceeds|\(\d)",
    r"\brequested max",
    r"\bbudget tokens\b|输出",
)
# With the output named, only the input's own size makes it a matter of the two together.
_TOGETHER = _any(r"\b(?:inputs?|prompts?|messages|conversation|history)\b|输入")
_SOMETHING_ELSE = _any(
    r"\bdeadline\b|\bcancell?ed\b|\btime ?out\b|\btimed out\b|\bmemory\b|\bretries\b|\brecursion\b",
    r"\b(?:access|auth|api|bearer|refresh|session) (?:token|key)\b|\bheaders?\b|\bur[li]\b",
    r"\b(?:name|id|description|schema|stop|metadata|key|array|batch|enum|grammar|pattern|nesting)\b",
    r"\b(?:pages|pixels|bytes|[kmg]i?b|cache control|temperature)\b",
    r"^(?!.*\btokens\b).*\b(?:images?|audio|video|files?|pdf)\b",
)
# A sentence that only states the limit belongs to the one before it.
_SENTENCE_END = re.compile(
    r"(?<=[a-z)\]\d])\.\s(?!(?:the )?(?:max(?:imum)? |limit))|[\n。{}]|\", ?\"|', ?'"
)

# Validators call any value the "input", and JSON calls any complaint the "message".
_BOILERPLATE = _any(
    r"`|\brequest ?id\b|\binput (?=should be (?:less|greater|a )|validation)",
    r"\bprompt tokens=\d+(?=.*\bcompletion tokens=)",  # A reply's usage, quoted.
    r"\b(?:invalid|malformed) (?:input|request)\b|[\"'](?:message|input)[\"']:",
)


def is_about_a_period(texts: Iterable[str]) -> bool:
    return any(_PERIOD.search(_plain(text)) for text in texts)


def is_about_money(texts: Iterable[str]) -> bool:
    return any(_MONEY.search(_plain(text)) for text in texts)


def is_too_much_input(texts: Iterable[str]) -> bool:
    return any(
        _INPUT.search(said)
        and _TOO_MUCH.search(said)
        and _LENGTH.search(said)
        and not _SOMETHING_ELSE.search(said)
        and (_TOGETHER.search(said) or not _OUTPUT.search(said))
        for said in _sentences(texts)
    )


def is_too_much_output(texts: Iterable[str]) -> bool:
    return any(
        _OUTPUT.search(said) and _TOO_MUCH.search(said) and not _TOGETHER.search(said)
        for said in _sentences(texts)
    )


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from _SENTENCE_END.split(_plain(text))


def _plain(text: str) -> str:
    """Codes and the names of fields become words. `max_tokens` is kept apart from "max tokens"."""
    text = re.sub(r"\bmax(?:_t|T)okens\b", "max-tokens", text[:_OPENING])
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_", " ", text).lower()
    return _BOILERPLATE.sub("", text)
