"""How close is the token estimate? Estimate over actual count, by kind of text and tokenizer.

Needs the `tokenizers` package, and `tiktoken` for names such as o200k_base.
"""

import argparse
import base64
import gettext
import json
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from random import Random
from uuid import UUID

from turnledger import Ledger, LedgerError
from turnledger_domain.tokens import TokenCounter, estimate_tokens

ROOT = Path(__file__).parent.parent
DEFAULT_TOKENIZERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
LANGUAGES = {
    "de": "German", "fr": "French", "ru": "Russian", "el": "Greek", "ar": "Arabic",
    "hi": "Hindi", "zh_CN": "Chinese", "ja": "Japanese", "ko": "Korean",
}  # fmt: skip
CHUNK, MOST_CHUNKS = 2000, 100


def counter(name: str) -> TokenCounter:
    if name.endswith("_base"):
        encoding = import_module("tiktoken").get_encoding(name)
        return lambda text: len(encoding.encode_ordinary(text))
    kind = import_module("tokenizers").Tokenizer
    tokenizer = kind.from_file(name) if name.endswith(".json") else kind.from_pretrained(name)
    if hasattr(tokenizer, "compile"):  # Since 1.0, only a compiled tokenizer encodes.
        tokenizer = tokenizer.compile()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)


def generated() -> Iterator[tuple[str, Iterable[str]]]:
    random = Random(0)
    rows = [{"id": n, "price": round(random.random() * 99, 2), "open": n < 9} for n in range(500)]
    yield "Markdown", (path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    library = Path(sysconfig.get_path("stdlib"))
    yield "Python", (path.read_text() for path in sorted(library.glob("[s-z]*.py")))
    yield "JSON", [json.dumps(rows, separators=(",", ":"))]
    yield "indented JSON", [json.dumps(rows, indent=2)]
    yield "digits", (str(random.getrandbits(60)) for _ in range(1000))
    yield "hex", (random.randbytes(32).hex() for _ in range(300))
    yield "UUIDs", (str(UUID(bytes=random.randbytes(16))) for _ in range(500))
    yield "base64", [base64.b64encode(random.randbytes(15_000)).decode()]
    yield "emoji", ["".join(chr(random.randint(0x1F400, 0x1F64F)) for _ in range(4000))]
    yield "whitespace", ("cell" + random.choice(" \t\n") * random.randrange(60) for _ in range(500))


def translated() -> Iterator[tuple[str, Iterable[str]]]:
    """Other languages, from whatever translations the system's own programs have."""
    for code, language in LANGUAGES.items():
        texts: list[str] = []
        for path in sorted(Path("/usr/share/locale", code).glob("LC_MESSAGES/*.mo")):
            with path.open("rb") as file, suppress(OSError, ValueError, IndexError):
                catalog = vars(gettext.GNUTranslations(file))["_catalog"]
                texts += [] if path.name.startswith("iso") else catalog.values()
        yield language, (text for text in texts if text and not set(text) & set("%-"))


def conversations(folder: Path) -> Iterator[tuple[str, Iterable[str]]]:
    with Ledger("memory://") as ledger:
        for path in sorted(folder.rglob("*.json*")):
            with suppress(LedgerError):
                ledger.import_file(path)
        sessions = [ledger.session(row.id) for row in ledger.sessions(limit=1000)]
        messages = sorted((m for s in sessions for m in s.history()), key=lambda m: m.text)
    for role in ("user", "assistant", "tool"):
        yield f"{role} messages", [m.text for m in messages if m.role == role]
    yield "tool arguments", sorted(call.arguments for m in messages for call in m.tool_calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="*", default=DEFAULT_TOKENIZERS, help="names or files")
    parser.add_argument("--samples", type=Path, help="a folder of transcripts to measure too")
    options = parser.parse_args()
    counters = [counter(name) for name in options.tokenizers]
    real = conversations(options.samples) if options.samples else ()

    print(" " * 20, *(f"{Path(name).name[:12]:>12}" for name in options.tokenizers))
    for source in (real, generated(), translated()):
        for kind, texts in source:
            text = "\n".join(texts)
            chunks = [text[start : start + CHUNK] for start in range(0, len(text), CHUNK)]
            if chunks := chunks[:: len(chunks) // MOST_CHUNKS + 1]:
                estimate = sum(map(estimate_tokens, chunks))
                ratios = (estimate / sum(map(count, chunks)) for count in counters)
                print(f"{kind:20}", *(f"{ratio:12.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
