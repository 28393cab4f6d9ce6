"""The forms of content and of tool arguments that a template can render.

Data comes in either form, and a template that is given the wrong one may fail, print a Python
list, quote JSON twice or write nothing. A form that the template handles is left as it is.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents.chat.messages import Message
from thdpack.pipelines.documents.chat.probes import attempt, marker, probe
from thdpack.pipelines.documents.chat.template import Template


@dataclass(frozen=True, kw_only=True, slots=True)
class Dialect:
    strings: bool  # whether content can be a string
    parts: frozenset[str]  # the roles whose content can be a list of text parts
    object_arguments: bool
    string_arguments: bool

    @classmethod
    def of(cls, template: Template) -> Self:
        def text(*roles: str, parts: bool, arguments: Any = None) -> str:
            rendering = attempt(template, probe(*roles, parts=parts, arguments=arguments), {})
            return rendering.text if rendering else ""

        def says_all(rendered: str) -> bool:
            return marker(0) in rendered and marker(1) in rendered

        strings = says_all(text("user", "assistant", parts=False))
        if not strings and not says_all(text("user", "assistant", parts=True)):
            raise ThdpackError(_failure(template))
        as_object, as_string = (
            text("user", "call", parts=not strings, arguments=arguments)
            for arguments in ({marker(9): 1}, json.dumps({marker(9): 1}))
        )
        arguments = {} if as_object else "{}"
        parts: set[str] = set()
        for roles in (("user", "assistant"), ("system", "user"), ("user", "call", "tool")):
            plain, listed = (
                text(*roles, parts=form, arguments=arguments) for form in (False, True)
            )
            if plain and plain == listed:
                parts.update(roles)
        return cls(
            strings=strings,
            parts=frozenset(parts),
            object_arguments=marker(9) in as_object,
            string_arguments=marker(9) in as_string and f'\\"{marker(9)}' not in as_string,
        )

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Changes the messages in place."""
        for message in messages:
            content = message.get("content")
            if not self.strings:
                if isinstance(content, str):
                    message["content"] = [{"type": "text", "text": content}]
            elif isinstance(content, list) and message["role"] not in self.parts:
                message["content"] = "".join(part["text"] for part in content)
            for call in message.get("tool_calls", ()):
                self._adapt_arguments(call.get("function", call))
        return messages

    def _adapt_arguments(self, function: dict[str, Any]) -> None:
        arguments = function.get("arguments")
        if isinstance(arguments, str) and self.object_arguments and not self.string_arguments:
            with suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(arguments or "{}")
        elif isinstance(arguments, dict) and self.string_arguments and not self.object_arguments:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)


def _failure(template: Template) -> str:
    try:
        template.render(probe("user", "assistant"), {})
        cause = "it leaves out what they say"
    except Exception as error:  # a template can raise anything
        cause = f"{type(error).__name__}: {error}"
    return (
        f"The chat template cannot render a user's message and an assistant's reply ({cause}). "
        "Give another with --chat-template FILE."
    )
