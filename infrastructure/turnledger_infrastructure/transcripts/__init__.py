"""Reads other programs' transcript files as conversations. Order and pairing are not judged."""

from turnledger_infrastructure.transcripts.conversation import Conversation
from turnledger_infrastructure.transcripts.reader import read_conversations

__all__ = ["Conversation", "read_conversations"]
