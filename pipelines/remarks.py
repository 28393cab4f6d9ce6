"""Remarks: what readers and encoders have to say about rows that they kept.

An ignored field is a key whose value affects neither tokens nor mask. A note is anything else
that a user should know, such as reasoning that the template left out. Both are counted, with the
place of the first, and end up in the manifest and the reports.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Note:
    """The wording of one kind of note: "3 {replies} {lost their reasoning}. {remedy}".

    The reports put the place of the first example after the problem.
    """

    counts: str  # the noun for what is counted, in the singular
    problem: str  # true of one or of many
    remedy: str
    warns: bool = True  # False if it is only information


# A note is counted under its source's `files` in the manifest, which the fingerprint leaves out.
# Format 1 has these in the ledger too. Another there would give the same data a new fingerprint.
LEDGER_NOTES = ("spells_control_token", "template_omits_content")

# By the code under which the manifest counts each.
NOTES = {
    # The text of a row
    "spells_control_token": Note(
        "document",
        "spelled one of the tokenizer's control tokens",
        "In a conversation it stays text; in plain text it becomes that token.",
    ),
    # Token ids that another trainer prepared
    "packed_row": Note(
        "row",
        "held several documents",
        "Each document is packed by itself, and the ledger counts each.",
        warns=False,
    ),
    "shifted_targets": Note(
        "row",
        "had labels or a loss mask shifted by one token, as Automodel and NeMo store them",
        "The shift was undone, so the same tokens are targets.",
        warns=False,
    ),
    "positions_skip": Note(
        "row",
        "had position ids that do not rise by 1 within a document",
        "Training counts each document's positions from 0. If a jump starts a document, give "
        "'seq_lengths'.",
    ),
    # What a file holds
    "lines_above_header": Note(
        "line",
        "stood above a table's header and went unread",
        "If that is data and not a title, move it below the header.",
    ),
    "repeated_header": Note(
        "line",
        "repeated a table's header and went unread",
        "Tables that were joined have such lines, and nothing needs to change.",
        warns=False,
    ),
    "cell_spans_lines": Note(
        "row",
        "had a quoted cell that spans lines, each of which could be a row of its own",
        "If the file's quotes are only text, give --csv-quoting none.",
    ),
    # The layout of a conversation
    "undesirable_reply": Note(
        "row",
        "had a false label or kto_tag, which marks a reply as undesirable, so no reply there is "
        "a target",
        "For KTO, give --keep-fields with that field's name. If it means something else, give "
        "--ignore-fields label.",
    ),
    "unjudged_replies": Note(
        "row",
        "had a true label or kto_tag, which judges only the answer to the last user's message, so "
        "earlier replies there are no targets",
        "To train on those too, remove any false rows and give --ignore-fields label,kto_tag.",
    ),
    "row_switched_off": Note(
        "row",
        "had a field such as weight or train that is 0 or false, so nothing there is a target",
        "If the field means something else, name it with --ignore-fields.",
    ),
    "parts_as_text": Note(
        "row",
        'had a content that is the text of a list of parts, such as [{"type": "text", ...}], '
        "which was kept as text",
        "If they are meant as parts, store that content as a list. In a table, store the whole "
        "conversation as one JSON text.",
    ),
    "weight_not_applied": Note(
        "row",
        "had a loss weight other than 0 or 1, which was read as 1",
        "Give it as 'loss_weight', since 'loss' and 'train' only switch. A reply's reasoning and "
        "tool calls can only have one weight together.",
    ),
    "weighted_row": Note(
        "row",
        "had loss weights other than 0 and 1",
        "Each target's loss is multiplied by its weight.",
        warns=False,
    ),
    "flag_trains_other_role": Note(
        "row",
        "asked to train on a message that is not the assistant's, which was not done",
        "Give --targets all to train on every message that is not switched off.",
    ),
    "reply_switched_off_whole": Note(
        "row",
        "switched off a reply's reasoning or one of its tool calls, so that whole reply is "
        "no target",
        "To train on the rest, put it in a message of its own.",
    ),
    "null_arguments": Note(
        "row",
        "had nulls among a tool's arguments or parameters, which were kept",
        "If Dataset.to_json added them, build from the Parquet files or the dataset itself.",
    ),
    "no_system_field": Note(
        "row", "had nothing in the field that --system-field names", "Check the field's name."
    ),
    # Preference pairs and kept fields
    "identical_sides": Note(
        "pair",
        "had the same tokens on both sides",
        "Such a pair is kept, but teaches no preference. Remove its row.",
    ),
    "empty_side": Note(
        "pair",
        "had a side whose reply is empty",
        "That side's targets only end the text. If its reply is missing, remove the row.",
    ),
    "pair_without_prompt": Note(
        "pair",
        "had no prompt, so all of each side is a target",
        "If the prompt is in a field of another name, rename that to 'prompt'.",
    ),
    "kept_list_one_short": Note(
        "row",
        "had a kept list with one value fewer than it has tokens, which was read as one for each "
        "token but the first",
        "That suits log-probabilities. If it is the added EOS that lacks a value, append one.",
    ),
    "kept_value_changed": Note(
        "row",
        "had a kept value that float32 changes: a whole number above 16,777,216, or one so small "
        "that it becomes 0",
        "If it is an id or a count, number it from 0. Otherwise scale it.",
    ),
    # --targets each
    "several_documents": Note(
        "conversation",
        "became several documents, as the chat template rewrites a reply once others follow",
        "Each document repeats the history, and the ledger counts each.",
        warns=False,
    ),
    "after_last_target": Note(
        "message",
        "followed the last reply that is trained on, and got left out",
        "With --targets each, a document ends with a reply.",
        warns=False,
    ),
    "reply_without_ending": Note(
        "reply",
        "ended a document with no token by which the model would learn to stop",
        "Give a --chat-template that writes one after the last reply, such as GLM's <|user|>, or "
        "<|observation|> after a tool call.",
    ),
    # What a template leaves out
    "template_omits_content": Note(
        "conversation",
        "had a message or a tool call that the chat template left out",
        "Give a --chat-template that writes it.",
        warns=False,  # the next two say which
    ),
    "template_omits_message": Note(
        "message",
        "had text that the chat template left out",
        "Give a --chat-template that writes every role and every part of a message, or move the "
        "text to a message that this one writes.",
    ),
    "template_omits_call": Note(
        "tool call",
        "got left out by the chat template, or lost arguments to it",
        "Give a --chat-template that writes tool calls. If it writes only a reply's first, give "
        "each call a reply of its own.",
    ),
    "template_omits_reasoning": Note(
        "reply",
        "had reasoning that the chat template left out",
        "If the template keeps only the latest reasoning, give --targets each to train on all. "
        "If it reads no reasoning field, put the reasoning in the content, between <think> and "
        "</think>. Or give a --chat-template that keeps reasoning.",
    ),
    "template_omits_tool": Note(
        "tool definition",
        "got left out by the chat template, in whole or in part",
        "Give a --chat-template that writes all of `tools`, or describe them in a system message.",
    ),
    "template_omits_document": Note(
        "item",
        "of `documents` got left out by the chat template, in whole or in part",
        "Give a --chat-template that writes `documents`, or put their text in a message.",
    ),
    "template_empties_reply": Note(
        "reply",
        "came out of the chat template empty, and so became no target",
        "Give a --chat-template that writes tool calls and reasoning.",
    ),
}


@dataclass
class Tally:
    """How often each key was met, and the first row in which it was."""

    counts: dict[str, int] = field(default_factory=dict)
    first_rows: dict[str, int] = field(default_factory=dict)

    def add(self, key: str, row: int, count: int = 1) -> None:
        if count:
            self.counts[key] = self.counts.get(key, 0) + count
            self.first_rows[key] = min(row, self.first_rows.get(key, row))

    def merge(self, other: "Tally", renumber: Callable[[int], int]) -> None:
        for key, count in other.counts.items():
            self.add(key, renumber(other.first_rows[key]), count)


@dataclass
class Remarks:
    """The remarks on a batch, whose rows are numbered from 0.

    `notes` is keyed by a code in NOTES. `ignored` is keyed by a field's path, such as `reward`,
    `messages[].author` or `messages[].content[].cache_control`.
    """

    notes: Tally = field(default_factory=Tally)
    ignored: Tally = field(default_factory=Tally)

    def merge(self, other: "Remarks", renumber: Callable[[int], int]) -> None:
        self.notes.merge(other.notes, renumber)
        self.ignored.merge(other.ignored, renumber)
