"""Made-up conversations, whose renderings show what a template does with real ones.

Their contents are markers: words that no template trims, escapes or writes by itself.
"""

import re
from typing import Any

from thdpack.pipelines.documents.chat.messages import Message
from thdpack.pipelines.documents.chat.template import Rendering, Template

MARKER = re.compile(r"Qz(\d+)zQ")


def marker(number: int) -> str:
    return f"Qz{number}zQ"


def probe(*roles: str, parts: bool = False, arguments: Any = None) -> list[Message]:
    """Message `i` says `marker(i)`. The role "call" is an assistant that calls a tool."""
    messages = []
    for number, role in enumerate(roles):
        message: Message = {"role": role, "content": marker(number)}
        if role == "call":
            call = {
                "id": "call00001",
                "type": "function",
                "function": {"name": "f", "arguments": arguments},
            }
            message = {"role": "assistant", "content": "", "tool_calls": [call]}
        elif role == "tool":
            message |= {"name": "f", "tool_call_id": "call00001"}
        if parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        messages.append(message)
    return messages


def attempt(
    template: Template, messages: list[Message], variables: dict[str, Any], *, prompt: bool = False
) -> Rendering | None:
    """The rendering, or None if the template will not have these messages."""
    try:
        return template.render(messages, variables, prompt=prompt)
    except Exception:  # a template can raise anything
        return None
