"""A conversation to text and target spans, by one template for one tokenizer."""

import datetime
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents.chat.control_tokens import REASONING_TAGS, ControlTokens, any_of
from thdpack.pipelines.documents.chat.dialect import Dialect
from thdpack.pipelines.documents.chat.messages import Conversation
from thdpack.pipelines.documents.chat.probes import marker, probe
from thdpack.pipelines.documents.chat.targets import TargetFinder
from thdpack.pipelines.documents.chat.template import Rendering, Template
from thdpack.pipelines.documents.masks import Span
from thdpack.pipelines.documents.tokenizer.engine import load
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec
from thdpack.pipelines.rows import RowError

_SETTINGS_KEPT = 64
_BRACKETED = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True, kw_only=True, slots=True)
class Rendered:
    """An `escaped` text holds placeholders. It is `complete` if the template omits no message."""

    text: str
    spans: list[Span]
    escaped: bool
    complete: bool


class Renderer:
    def __init__(self, source: str, tokenizer: TokenizerSpec, today: datetime.date) -> None:
        self._template = Template(source, tokenizer.special_tokens, today)
        self._dialect = Dialect.of(self._template)
        self._finders: dict[str, TargetFinder] = {}
        loaded = load(tokenizer)
        added = [token for token in loaded.reference.added.values() if token.content.strip()]
        self._added = re.compile(rf"\s*(?:{any_of(token.content for token in added).pattern})")
        exchange = self._template.render(self._dialect.adapt(probe("user", "assistant")), {}).text
        before, _, after = exchange.partition(marker(0))
        structure = {*_BRACKETED.findall(before)[-1:], *_BRACKETED.findall(after)} - {
            *REASONING_TAGS
        }
        control = [token.content for token in added if token.special or token.content in structure]
        self.control_tokens = ControlTokens(loaded, control)

    def check(self) -> None:
        """Stop if no conversation at all could be given a mask."""
        try:
            self._finder({})
        except RowError as error:
            raise ThdpackError(error.message) from error

    def render(self, conversation: Conversation, *, everything: bool) -> Rendered:
        """With `everything`, the whole text is the target."""
        self._dialect.adapt(conversation.messages)
        escaped = self.control_tokens.escape(conversation)
        conversation, rendering = self._render(escaped or conversation)
        complete, spans = True, [(0, len(rendering.text))]
        if not everything:
            finder = self._finder(conversation.variables)
            complete = finder.prove(conversation)
            spans = finder.spans(conversation, rendering)
        return Rendered(text=rendering.text, spans=spans, escaped=bool(escaped), complete=complete)

    def _render(self, conversation: Conversation) -> tuple[Conversation, Rendering]:
        try:
            return conversation, self._template.render(
                conversation.messages, conversation.variables
            )
        except Exception as error:  # a template can raise anything
            if all("content" in message for message in conversation.messages):
                raise RowError(
                    "template_error",
                    f"The chat template refuses this conversation ({type(error).__name__}: "
                    f"{str(error)[:300]}). Correct the row, or give another --chat-template.",
                ) from error
        filled = self._dialect.adapt(
            [{"content": ""} | message for message in conversation.messages]
        )
        return self._render(replace(conversation, messages=filled))

    def _finder(self, variables: dict[str, Any]) -> TargetFinder:
        settings = {
            name: value for name, value in variables.items() if name not in ("tools", "documents")
        }
        key = json.dumps(settings) if settings else ""
        if key not in self._finders:
            if len(self._finders) == _SETTINGS_KEPT:
                self._finders.clear()
            known = (self._template, self._dialect, settings, self._added)
            try:
                self._finders[key] = TargetFinder(*known, by_prefixes=False)
            except RowError:
                self._finders[key] = TargetFinder(*known, by_prefixes=True)
        return self._finders[key]
