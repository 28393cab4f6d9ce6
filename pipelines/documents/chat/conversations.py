"""Encoding rows through a chat template. The template alone supplies the special tokens."""

import datetime
from collections import Counter
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from thdpack.pipelines.documents import fields
from thdpack.pipelines.documents.chat.each_turn import document_ends, up_to
from thdpack.pipelines.documents.chat.limits import LimitError
from thdpack.pipelines.documents.chat.messages import Conversation, read_conversation
from thdpack.pipelines.documents.chat.omissions import Omissions, count_omissions
from thdpack.pipelines.documents.chat.renderer import RenderedConversation, Renderer
from thdpack.pipelines.documents.chat.sides import read_sides
from thdpack.pipelines.documents.encoded import SPELLS_CONTROL_TOKEN, Encoded
from thdpack.pipelines.documents.fields import DetectedFormat
from thdpack.pipelines.documents.masks import Masked, encode_with_masks
from thdpack.pipelines.documents.tokenizer.engine import Engine
from thdpack.pipelines.options import Targets
from thdpack.pipelines.remarks import Remarks
from thdpack.pipelines.rows import FatalRowError, Row, RowError

_Notes = dict[str, int]  # how often each code is counted
_EMPTY = RenderedConversation("", [])
_renderers: dict[tuple[str, str, datetime.date, bool], Renderer] = {}


class ConversationEncoder:
    """Renders each row with the chat template, and tokenizes it with a mask of its targets.

    A preference row gives three documents, which `preference_pairs` makes a pair of.
    """

    def __init__(self, row_format: DetectedFormat, engine: Engine, today: datetime.date) -> None:
        self._format, self._engine, self._today = row_format, engine, today
        self._all_targets = row_format.targets == Targets.ALL or bool(row_format.preference)
        self._each_turn = row_format.targets == Targets.EACH

    @cached_property
    def _default(self) -> Renderer:
        """Made for the first row, so that there is a row to name if the template never ends."""
        assert self._format.template is not None
        renderer = self._renderer(self._format.template)
        if not self._all_targets:
            renderer.check_maskable()
        return renderer

    def _renderer(self, source: str) -> Renderer:
        """This process's renderer for a template's text. The four made last are kept."""
        key = (source, self._engine.spec.hash, self._today, self._all_targets)
        if key not in _renderers:
            if len(_renderers) == 4:
                del _renderers[next(iter(_renderers))]
            _renderers[key] = Renderer(
                source, self._engine.spec, self._today, all_targets=self._all_targets
            )
        return _renderers[key]

    def encode(self, rows: list[Row]) -> Encoded:
        by_row = [[_EMPTY]] * len(rows)
        errors: dict[int, RowError] = {}
        remarks = Remarks()
        for number, row in enumerate(rows):
            try:
                if self._format.preference:
                    sides, conversation = read_sides(row, self._format)
                    by_row[number], notes = self._render_sides(sides, conversation)
                elif (conversation := read_conversation(row, self._format)).messages:
                    by_row[number], notes = self._render(conversation)
                else:
                    continue
            except RowError as error:
                errors[number] = error
                continue
            except LimitError as error:  # if it could be skipped, a slower machine would skip more
                errors[number] = FatalRowError("template_limit", str(error))
                break
            for code in conversation.notes:
                remarks.notes.add(code, number)
            for path in conversation.ignored:
                remarks.ignored.add(path, number)
            if conversation.speakers:
                for path in _unwritten_names(conversation, by_row[number]):
                    remarks.ignored.add(path, number)
            for code, count in notes.items():
                remarks.notes.add(code, number, count)
        ids, mask, lengths = self._tokenize(list(chain.from_iterable(by_row)))
        counts = np.array(list(map(len, by_row)), np.int64) if len(lengths) > len(rows) else None
        return Encoded(
            ids=ids,
            lengths=lengths,
            documents_per_row=counts,
            errors=errors,
            remarks=remarks,
        ).with_targets(mask)

    def _render(self, conversation: Conversation) -> tuple[list[RenderedConversation], _Notes]:
        """A conversation's documents, and the notes on them."""
        renderer = self._renderer_for(conversation)
        if self._each_turn:
            return self._render_each_turn(renderer, conversation)
        rendered = self._checked(renderer.render(conversation))
        if rendered.omissions or rendered.escaped_by:
            return [rendered], _notes_on([conversation], [rendered])
        return [rendered], {}

    def _renderer_for(self, conversation: Conversation) -> Renderer:
        renderer = self._default
        if self._format.tool_template and "tools" in conversation.variables:
            return self._renderer(self._format.tool_template)
        return renderer

    def _render_sides(
        self, sides: list[Conversation], prompt: Conversation
    ) -> tuple[list[RenderedConversation], _Notes]:
        documents, notes = [], Counter[str]()
        for own, own_notes in map(self._render, sides):
            documents += own
            notes.update(own_notes)
        return [*documents, self._checked(self._renderer_for(prompt).render_prompt(prompt))], notes

    def _render_each_turn(
        self, renderer: Renderer, conversation: Conversation
    ) -> tuple[list[RenderedConversation], _Notes]:
        ends = document_ends(renderer.prepared(conversation), renderer.text, self._engine)
        turns = [up_to(conversation, end, start) for start, end in pairwise([0, *ends])]
        documents = [self._checked(renderer.render(turn)) for turn in turns]
        return documents, _notes_on(turns, documents) | {
            "several_documents": int(len(documents) > 1),
            "after_last_target": len(conversation.messages) - ends[-1],
            "reply_without_ending": sum(map(renderer.lacks_ending, documents)),
        }

    def _checked(self, rendered: RenderedConversation) -> RenderedConversation:
        """Raise the RowError that tokenizing the text would."""
        if not rendered.text.isascii():
            fields.utf8(rendered.text)
        self._engine.check_breaks(rendered.text)
        return rendered

    def _tokenize(self, documents: list[RenderedConversation]) -> Masked:
        texts = [(each.text, each.spans) for each in documents]
        escaped, weighted = {}, {}
        for number, (text, spans, escaped_by, _, weights) in enumerate(documents):
            if escaped_by:
                self._engine.record_use("tokenizers")
                texts[number], escaped[number] = ("", []), escaped_by.encode(text, spans, weights)
            elif weights is not None:
                weighted[number] = weights
        return encode_with_masks(self._engine, texts, weighted).replacing(escaped)


def _unwritten_names(conversation: Conversation, documents: list[RenderedConversation]) -> set[str]:
    """The paths of the speakers' names that are in none of a conversation's documents."""
    return {
        path
        for path, name in conversation.speakers
        if not any(name in document.text for document in documents)
    }


def _notes_on(turns: list[Conversation], documents: list[RenderedConversation]) -> _Notes:
    """The notes on one conversation's documents, which are the renderings of `turns`."""
    omissions = count_omissions(
        (len(turn.messages), each.omissions or Omissions())
        for turn, each in zip(turns, documents, strict=True)
    )
    return {**omissions, SPELLS_CONTROL_TOKEN: sum(bool(each.escaped_by) for each in documents)}
