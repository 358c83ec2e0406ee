"""Words the ledger's errors for a client, which has tools and neither Python nor a terminal."""

from turnledger import LedgerError
from turnledger.printable import one_line

_LONGEST = 2000
# Whole phrases, so that a name or a task that the error quotes is left as it is.
_IN_TOOLS = {
    "with `turnledger list`, or create it": "with list_sessions",
    "Read it with ledger.session(), or fork it to carry on": "Leave out session_id",
    "from remember() or ledger.knowledge()": "from remember or list_knowledge",
    "Switch it on with Ledger(search_tool_output=True), or": "The server must be started with",
    "Pass the `cursor` of the previous page": "Pass the next_cursor of the last result",
    "not seen. Call refresh()": "not seen. Call read_work",
    "that claim. Call refresh()": "that claim. Call read_work",
    "this handle has": "you have",
    "This handle has": "You have",
    "Call refresh(), read": "Read",
    "with plan()": "with plan_work",
    "with revise(reason=...)": "with plan_work, giving a reason",
    "with revise()": "with plan_work, giving a reason",
    "or revise() the dependencies": "or change the dependencies with plan_work",
    "Settle them with answer()": "No tool answers them, so ask the user to",
    "from next(), or release() it": "from read_work, or release it with advance_task",
    "Call unblock() first": "Unblock it with advance_task first",
    "Claim it with start() first": "Start it with advance_task first",
}


def advice_for(error: LedgerError) -> str:
    advice = str(error)
    for in_python, in_tools in _IN_TOOLS.items():
        advice = advice.replace(in_python, in_tools)
    retry = ", worth retrying" if error.retryable else ""
    # A path in it may hold a lone surrogate, which the SDK's writer cannot send.
    return f"{one_line(advice, _LONGEST)} ({error.code}{retry})"
