"""`turnledger chat`: a small agent, written against the public API as any host would be."""

from turnledger.cli.chat.command import chat

__all__ = ["chat"]
