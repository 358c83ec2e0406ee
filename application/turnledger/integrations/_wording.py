"""What a host's model is told of a message that only the ledger has a role for."""

from turnledger import Message


def told(message: Message) -> str:
    if message.role == "summary":
        return f"[A summary of the conversation so far.]\n{message.text}"
    if message.result and message.result.outcome == "late":
        call = f"{message.name} ({message.result.call_id})"
        return f"[The outcome of the earlier call {call} is now known:]\n{message.text}"
    return message.text
