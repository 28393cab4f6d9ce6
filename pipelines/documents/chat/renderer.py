"""Rendering a conversation with one template: its text, its targets, and what was left out."""

import datetime
import json
import re
import sys
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents.chat.control_tokens import (
    REASONING_TAGS,
    ControlTokens,
    pattern_for,
)
from thdpack.pipelines.documents.chat.dialect import Dialect
from thdpack.pipelines.documents.chat.inventory import Inventory
from thdpack.pipelines.documents.chat.limits import LimitError
from thdpack.pipelines.documents.chat.messages import Conversation, ConversationWeights
from thdpack.pipelines.documents.chat.omissions import Coverage, Omissions, find_omissions
from thdpack.pipelines.documents.chat.probes import marker, probe, try_render
from thdpack.pipelines.documents.chat.stencil import Stencil, Stencils
from thdpack.pipelines.documents.chat.targets import MERGES_REPLIES, TargetFinder, uncertain
from thdpack.pipelines.documents.chat.template import Rendering, Template
from thdpack.pipelines.documents.chat.untrained import locate, locate_weighted, untrained_spans
from thdpack.pipelines.documents.chat.watcher import strings_sought
from thdpack.pipelines.documents.masks import Span, Weights, without
from thdpack.pipelines.documents.tokenizer.engine import load
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec
from thdpack.pipelines.documents.weights import WeightedSpan, weigh
from thdpack.pipelines.rows import RowError

_SETTINGS_KEPT = 64
_OUTLINES_KEPT = 1 << 11
_LONGEST_OUTLINE_KEPT = 256  # texts
_BRACKETED = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class RenderedConversation(NamedTuple):
    """A conversation's text, and the spans of it that are targets.

    If the text holds placeholders for control tokens, it must be tokenized by `escaped_by`.
    `omissions` is what the template left out, if anything, and `weights` are the spans', if any.
    """

    text: str
    spans: list[Span]
    escaped_by: ControlTokens | None = None
    omissions: Omissions | None = None
    weights: Weights | None = None


class _Plan(NamedTuple):
    """What holds for all conversations with one outline and the same loss flags.

    `finder` finds the spans of the `chosen` replies, or without those of the conversation's own
    targets. Under `--targets all`, the chosen replies are the ones that are not trained. `merged`
    pairs the replies that the template writes in one turn; it is found only if there are weights.
    """

    coverage: Coverage
    finder: TargetFinder | None
    chosen: list[bool] | None
    merged: Collection[tuple[int, int]] = ()


class Renderer:
    """Renders conversations with one template, for one tokenizer, and finds their targets.

    With `all_targets`, all text is a target but what the row switches off and empty replies.
    """

    def __init__(
        self, source: str, tokenizer: TokenizerSpec, today: datetime.date, *, all_targets: bool
    ) -> None:
        self._all_targets = all_targets
        self._template = Template(source, tokenizer.special_tokens, today)
        self._dialect = Dialect.of(self._template)
        self._finders: dict[str, TargetFinder] = {}
        self._plans: dict[Hashable, _Plan] = {}
        self._stencils = Stencils(self._new_stencil)
        loaded = load(tokenizer)
        added = [token for token in loaded.reference.added.values() if token.content.strip()]
        self._added = re.compile(rf"\s*(?:{pattern_for(token.content for token in added).pattern})")
        # Some tokenizers do not mark the tokens between turns as special, so look for them too.
        exchange = self._template.render(self._dialect.adapt(probe("user", "assistant")), {}).text
        before, _, after = exchange.partition(marker(0))
        turn_tokens = {*_BRACKETED.findall(before)[-1:], *_BRACKETED.findall(after)} - {
            *REASONING_TAGS
        }
        control = [
            token.content for token in added if token.special or token.content in turn_tokens
        ]
        self._control_tokens = ControlTokens(loaded, control)

    def check_maskable(self) -> None:
        """Stop the build if this template's targets cannot be found in any conversation."""
        try:
            self._finder({})
        except RowError as error:
            raise ThdpackError(error.message) from error

    def render(self, conversation: Conversation) -> RenderedConversation:
        """Render a conversation, and find its targets and what the template left out."""
        if weights := conversation.weights:
            if (weight := self._sole_weight(conversation, weights)) is not None:
                plain = self.render(replace(conversation, weights=None))
                return _with_weights(plain, [(0, len(plain.text), weight)])
        elif filled := self._stencils.fill(conversation):
            return RenderedConversation(*filled)
        return self._by_template(conversation)

    def _sole_weight(
        self, conversation: Conversation, weights: ConversationWeights
    ) -> float | None:
        """The weight of all targets if they have the same, since a stencil may then find them."""
        if weights.texts or (self._all_targets and weights.messages):
            return None
        places = (place for place, want in enumerate(conversation.is_target) if want)
        own = {weights.messages.get(place, 1.0) for place in places} or {1.0}
        return (weights.row or 1.0) * own.pop() if len(own) == 1 else None

    def render_prompt(self, conversation: Conversation) -> RenderedConversation:
        """The text after which the model would write the next reply. None of it is a target."""
        prepared = self.prepared(conversation)
        escaped_by = None if prepared is conversation else self._control_tokens
        return RenderedConversation(self._render(prepared, prompt=True)[1].text, [], escaped_by)

    def prepared(self, conversation: Conversation) -> Conversation:
        """A conversation as the template is given it: in its dialect, and with placeholders."""
        self._dialect.adapt(conversation.messages)
        return self._control_tokens.escape(conversation) or conversation

    def text(self, prepared: Conversation) -> str:
        """The text alone, of a conversation that is `prepared`."""
        return self._render(prepared)[1].text

    def lacks_ending(self, rendered: RenderedConversation) -> bool:
        """Whether a text that ends with a target has no token by which the model would stop."""
        return (
            not self._finder({}).has_ending
            and bool(rendered.spans)
            and not rendered.text.rstrip().endswith(tuple(self._control_tokens.spellings))
        )

    def _by_template(self, conversation: Conversation) -> RenderedConversation:
        all_targets = self._all_targets
        prepared = self.prepared(conversation)
        shown, rendering = self._render(prepared)
        inventory = Inventory(shown)
        plan = self._plan(shown, inventory)
        spans = []
        if plan.finder:
            chosen = replace(shown, is_target=plan.chosen) if plan.chosen else shown
            spans = plan.finder.spans(chosen, rendering, plan.coverage.empty_replies)
        if all_targets:
            spans = without([(0, len(rendering.text))], spans)
        if conversation.untrained or (all_targets and conversation.switched_off):
            untrained = untrained_spans(conversation, all_targets=all_targets)
            spans = without(spans, locate(conversation, untrained, rendering.text, self._text_of))
        rendered = RenderedConversation(
            text=rendering.text,
            spans=spans,
            escaped_by=None if prepared is conversation else self._control_tokens,
            omissions=find_omissions(inventory, plan.coverage, rendering.text),
        )
        if not conversation.weights:
            return rendered
        return _with_weights(rendered, self._weighted_spans(conversation, shown, rendering, plan))

    def _text_of(self, conversation: Conversation) -> str:
        return self.text(self.prepared(conversation))

    def _weighted_spans(
        self, conversation: Conversation, shown: Conversation, rendering: Rendering, plan: _Plan
    ) -> list[WeightedSpan]:
        """Where the weights apply. A reply's covers its turn, and another message's its text."""
        assert conversation.weights is not None
        of_row, of_messages, of_texts = conversation.weights
        spans = [(0, len(rendering.text), of_row)] if of_row else []
        trained = {at for at, want in enumerate(shown.is_target) if want or self._all_targets}
        texts = {place: own for place, own in of_texts.items() if place in trained}
        of_replies = {}
        for place in trained.intersection(of_messages):
            if shown.messages[place]["role"] == "assistant":
                of_replies[place] = of_messages[place]
            else:
                texts[place] = [*texts.get(place, ()), (0, sys.maxsize, of_messages[place])]
        if of_replies:
            if any(of_replies.get(one) != of_replies.get(other) for one, other in plan.merged):
                raise uncertain(MERGES_REPLIES)
            finder = self._finder(shown.variables)
            by_reply = finder.spans_by_reply(shown, rendering, plan.coverage.empty_replies)
            for place, weight in sorted(of_replies.items()):
                spans += [(*span, weight) for span in by_reply.get(place, ())]
        return spans + locate_weighted(conversation, texts, rendering.text, self._text_of)

    def _new_stencil(self, marked: Conversation) -> Stencil | None:
        """The stencil of a conversation of markers, if any texts would be rendered as they are."""
        if self._all_targets and marked.switched_off:  # finding those takes markers of its own
            return None
        self._dialect.adapt(marked.messages)
        sought = strings_sought(self._template, marked.messages, marked.variables)
        if sought is None:
            return None
        try:
            text, spans, escaped_by, omissions, _ = self._by_template(marked)
        except RowError:
            return None
        if escaped_by or omissions:
            return None
        if not self._all_targets:
            sought |= self._finder(marked.variables).header_words(marked, self._render(marked)[1])
        return Stencil(text, spans, [*sought, *self._control_tokens.spellings])

    def _render(
        self, conversation: Conversation, *, prompt: bool = False
    ) -> tuple[Conversation, Rendering]:
        """Run the template. If it fails on messages that lack content, give them an empty one."""
        try:
            return conversation, self._template.render(
                conversation.messages, conversation.variables, prompt=prompt
            )
        except LimitError:
            raise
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
        return self._render(replace(conversation, messages=filled), prompt=prompt)

    def _plan(self, conversation: Conversation, inventory: Inventory) -> _Plan:
        """The plan for this conversation's outline, which is made once if the outline is short."""
        if len(inventory.texts) > _LONGEST_OUTLINE_KEPT:
            return self._new_plan(conversation, inventory)
        flags = (*conversation.is_target, *conversation.switched_off)
        key = (
            inventory.outline,
            flags,
            _settings_key(conversation.variables),
            _weighs_replies(conversation),
        )
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) == _OUTLINES_KEPT:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(conversation, inventory)
        return plan

    def _new_plan(self, conversation: Conversation, inventory: Inventory) -> _Plan:
        """Render the marked copy, to see what is left out and to check the targets."""
        messages, variables, items = inventory.marked()
        rendering = try_render(self._template, self._dialect.adapt(messages), variables)
        coverage = Coverage.of(messages, items, rendering)
        empty = coverage.empty_replies
        merged: Collection[tuple[int, int]] = ()
        if _weighs_replies(conversation):
            replies = [
                m["role"] == "assistant" and at not in empty for at, m in enumerate(messages)
            ]
            marked, finder = Conversation(messages, replies, variables), self._finder(variables)
            if self._all_targets or rendering is None:  # others are verified below
                finder.verify(marked, rendering, items, empty)
            assert rendering is not None
            merged = finder.merged_replies(marked, rendering, items, empty)
        if self._all_targets:
            off = {*conversation.switched_off, *empty}
            chosen = [m["role"] == "assistant" and at in off for at, m in enumerate(messages)]
            if not any(chosen):
                return _Plan(coverage, None, None, merged)
        else:
            chosen = [want and at not in empty for at, want in enumerate(conversation.is_target)]
        finder = self._finder(variables)
        finder.verify(Conversation(messages, chosen, variables), rendering, items, empty)
        return _Plan(coverage, finder, chosen if self._all_targets or empty else None, merged)

    def _finder(self, variables: dict[str, Any]) -> TargetFinder:
        """The target finder for these variables, which can change how a turn is written."""
        key = _settings_key(variables)
        finder = self._finders.get(key)
        if finder is None:
            if len(self._finders) == _SETTINGS_KEPT:
                self._finders.clear()
            known = (self._template, self._dialect, _settings(variables), self._added)
            try:
                finder = TargetFinder(*known, by_prefixes=False)
            except RowError:
                finder = TargetFinder(*known, by_prefixes=True)
            self._finders[key] = finder
        return finder


def _with_weights(
    rendered: RenderedConversation, weighted: list[WeightedSpan]
) -> RenderedConversation:
    if not weighted:
        return rendered
    spans, weights = weigh(rendered.spans, weighted)
    return rendered._replace(spans=spans, weights=weights)


def _weighs_replies(conversation: Conversation) -> bool:
    places = conversation.weights.messages if conversation.weights else ()
    roles = (message["role"] for at, message in enumerate(conversation.messages) if at in places)
    return bool(places) and "assistant" in roles


def _settings(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if name not in ("tools", "documents")}


def _settings_key(variables: dict[str, Any]) -> str:
    return json.dumps(settings) if variables and (settings := _settings(variables)) else ""
