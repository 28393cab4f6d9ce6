"""Keeping a message's text from becoming a control token.

A user who types `<|im_end|>` must not end the turn. A conversation that spells such a token takes
three extra steps:

- Before rendering, each spelling is replaced by a placeholder. Every control token in the
  rendering then comes from the template.
- Those control tokens are renamed, and the placeholders are replaced by the original text.
- The result goes to a copy of the tokenizer that knows only the new names.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from thdpack.pipelines.documents.chat.messages import Conversation, Message
from thdpack.pipelines.documents.masks import Mask, Span, Weights, mask_by_offsets
from thdpack.pipelines.documents.tokenizer.engine import LoadedTokenizer
from thdpack.pipelines.documents.tokenizer.reference import Ids, ReferenceEngine

REASONING_TAGS = ("<think>", "</think>")
_ESCAPE = "Zq7control"  # letters and digits, which no filter of a template alters
_PLACEHOLDER = re.compile(rf"{_ESCAPE}(\d+)Z")
_NEW_NAMES = 0x100000  # the start of a Unicode plane for private use

as_json = json.JSONEncoder(ensure_ascii=False).encode


def pattern_for(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of these tokens and prefers the longest, as tokenizers do."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


@lru_cache(maxsize=64)
def search_for(strings: frozenset[str]) -> Callable[[str], bool]:
    """A function that says whether any of these strings is in a text.

    It has a pattern for each first character, since a search is far faster if that is fixed.
    """
    groups = [
        (first, pattern_for(group)) for first, group in groupby(sorted(strings), itemgetter(0))
    ]

    def search(text: str) -> bool:
        for first, pattern in groups:  # noqa: SIM110, as `any` takes twice as long
            if first in text and pattern.search(text):
                return True
        return False

    return search


class ControlTokens:
    """Escapes one tokenizer's control tokens in messages, and tokenizes the escaped result."""

    def __init__(self, loaded: LoadedTokenizer, tokens: list[str]) -> None:
        self._loaded = loaded
        self._spellings = [*tokens, _ESCAPE]
        self._numbers = {token: number for number, token in enumerate(self._spellings)}
        self._spelling = pattern_for(self._spellings)
        self._control = pattern_for(tokens)
        self._is_spelled_in = search_for(frozenset(self._spellings))
        self._is_in_json = search_for(frozenset(as_json(each)[1:-1] for each in self._spellings))
        # Names of the same length keep every span where it is.
        self._new_names = {token: chr(_NEW_NAMES + n) + token[1:] for n, token in enumerate(tokens)}

    @property
    def spellings(self) -> list[str]:
        """The strings that make a text need escaping."""
        return self._spellings

    def escape(self, conversation: Conversation) -> Conversation | None:
        """A copy of the conversation with placeholders, or None if it spells no control token."""
        messages = [self._escaped_message(message) for message in conversation.messages]
        variables = conversation.variables
        if variables and self._is_in_json(as_json(variables)):  # faster than a walk
            variables = self._escaped(variables, ())
        if messages == conversation.messages and variables == conversation.variables:
            return None
        return replace(conversation, messages=messages, variables=variables)

    def _escaped_message(self, message: Message) -> Message:
        content = message.get("content")
        if type(content) is str and len(message) == 2:
            if not self._is_spelled_in(content):
                return message
        elif type(content) is not list and not self._is_in_json(as_json(message)):
            return message
        allowed = REASONING_TAGS if message["role"] == "assistant" else ()
        if type(content) is list:  # a spelling may run from one part into the next
            whole = "".join(part["text"] for part in content)
            if self._escaped(whole, allowed) != whole:
                message = message | {"content": [{"type": "text", "text": whole}]}
        return {**self._escaped(message, allowed), "role": message["role"]}

    def _escaped(self, value: Any, allowed: tuple[str, ...]) -> Any:
        """A JSON value with placeholders for all control tokens but the `allowed` ones."""
        if type(value) is str:
            if not self._is_spelled_in(value):
                return value
            return self._spelling.sub(
                lambda found: (
                    found[0] if found[0] in allowed else f"{_ESCAPE}{self._numbers[found[0]]}Z"
                ),
                value,
            )
        if type(value) is dict:
            return {
                self._escaped(key, allowed): self._escaped(item, allowed)
                for key, item in value.items()
            }
        return [self._escaped(item, allowed) for item in value] if type(value) is list else value

    def encode(
        self, text: str, spans: list[Span], weights: Weights | None = None
    ) -> tuple[Ids, Mask]:
        """Tokenize the rendering of an escaped conversation."""
        text = self._control.sub(lambda found: self._new_names[found[0]], text)
        found = list(_PLACEHOLDER.finditer(text))
        ends = [each.end() for each in found]
        growth = [0, *accumulate(len(self._restored(each)) - len(each[0]) for each in found)]
        spans = [
            (start + growth[bisect_right(ends, start)], stop + growth[bisect_right(ends, stop)])
            for start, stop in spans
        ]
        reference, original_ids = self._renamed
        ids, mask = mask_by_offsets(
            reference, _PLACEHOLDER.sub(self._restored, text), spans, weights
        )
        return original_ids[ids], mask

    def _restored(self, placeholder: re.Match[str]) -> str:
        return self._spellings[int(placeholder[1])]

    @cached_property
    def _renamed(self) -> tuple[ReferenceEngine, Ids]:
        """The tokenizer with renamed control tokens, and the original id for each of its ids."""
        definition = json.loads(self._loaded.definition)
        for token in definition["added_tokens"]:
            token["content"] = self._new_names.get(token["content"], token["content"])
        renamed = ReferenceEngine(json.dumps(definition))
        original = np.arange(max(renamed.tokenizer.get_vocab().values()) + 1, dtype=np.uint32)
        for token in definition["added_tokens"]:
            original[renamed.tokenizer.token_to_id(token["content"])] = token["id"]
        return renamed, original
