"""Reads lines from a person or a pipe. Replies go to stdout, and all else to stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.text import Text

from turnledger import ContextSize
from turnledger.text.escape import printable

_PROMPT = "> "
_GAUGE_WIDTH = 20


class Terminal:
    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._notes = Console(stderr=True, soft_wrap=True)
        # readline draws its prompt on stdout, so it is used only when that is the screen.
        self._edits_lines = self.is_interactive and sys.stdout.isatty()
        if self._edits_lines:
            with suppress(ImportError):
                import readline

                if "GNU" in (readline.__doc__ or ""):
                    # A pasted text is then one message, not one for each of its lines.
                    readline.parse_and_bind("set enable-bracketed-paste on")

    def read(self) -> str | None:
        """None at the end of the input."""
        if not self.is_interactive:
            line = sys.stdin.buffer.readline()
            return line.decode("utf-8-sig", "replace").rstrip("\r\n") if line else None
        while True:
            try:
                print("\n" if self._edits_lines else f"\n{_PROMPT}", end="", file=sys.stderr)
                sys.stderr.flush()
                return input(_PROMPT if self._edits_lines else "")
            except EOFError:
                self.tell("")
                return None
            except KeyboardInterrupt:
                self.tell("\nTo leave, type /quit or press Ctrl-D.")
            except UnicodeDecodeError:
                self.warn("That line is not in the terminal's encoding, so it was not sent.")

    @contextmanager
    def reply(self) -> Iterator[Callable[[str], None]]:
        """Gives a function that shows each piece as it comes. The last line is always ended."""
        held, last = "", "\n"

        def show(text: str) -> None:
            nonlocal last
            last = text[-1:] or last
            joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            print(printable(joined), end="", flush=True)

        def write(piece: str) -> None:
            # Half of a CR LF or of a surrogate pair waits for its other half.
            nonlocal held
            text = held + piece
            held = text[-1] if text.endswith("\r") or "\ud800" <= text[-1:] <= "\udbff" else ""
            show(text.removesuffix(held))

        try:
            yield write
        finally:
            show(held)
            show("" if last == "\n" else "\n")

    def tell(self, text: str) -> None:
        self._notes.print(Text(printable(text), "dim"))

    def warn(self, text: str) -> None:
        self._notes.print(Text(printable(text), "red"))

    def gauge(self, size: ContextSize) -> None:
        bar = "#" * min(round(size.share * _GAUGE_WIDTH), _GAUGE_WIDTH)
        self.tell(
            f"[{bar:.<{_GAUGE_WIDTH}}] {size.share:.0%} of {size.window:,} tokens: "
            f"{size.tokens:,} used, {size.reserved:,} for the reply"
        )
