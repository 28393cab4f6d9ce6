"""A tokenizer as plain data, which the driver sends to its workers."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenizerSpec:
    """Everything needed to tokenize, with no file and no network.

    `json` is a tokenizer.json with the changes that transformers makes on loading, or None for
    `bytes`. `hash` covers all that decides ids except the templates. `special_tokens` holds what
    templates see, such as `bos_token`. `tool_template` replaces `chat_template` in conversations
    that have tools.
    """

    name: str
    json: str | None = field(repr=False)
    hash: str
    vocab_size: int
    eos_id: int
    pad_id: int
    special_tokens: dict[str, str]
    chat_template: str | None = field(default=None, repr=False)
    tool_template: str | None = field(default=None, repr=False)
