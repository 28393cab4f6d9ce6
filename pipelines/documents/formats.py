"""What the user says about the rows, and what was concluded about them."""

from dataclasses import dataclass

from thdpack.packing.errors import ThdpackError

FORMATS = ("text", "tokens", "chat", "pairs", "alpaca")
TARGETS = ("assistant", "last", "all")


@dataclass(frozen=True, kw_only=True, slots=True)
class RowOptions:
    """Overrides for detection. `chat_template` is the template's text."""

    text_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    messages_field: str | None = None
    format: str | None = None
    chat_template: str | None = None
    targets: str = "assistant"

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise ThdpackError(f"--format is {self.format!r}. Choose from {', '.join(FORMATS)}.")
        if self.targets not in TARGETS:
            raise ThdpackError(f"--targets is {self.targets!r}. Choose from {', '.join(TARGETS)}.")
        if (self.prompt_field is None) != (self.completion_field is None):
            raise ThdpackError("--prompt-field and --completion-field go together. Give both.")
        named = (self.text_field, self.prompt_field, self.messages_field)
        if sum(name is not None for name in named) > 1:
            raise ThdpackError(
                "--text-field, --messages-field and --prompt-field each choose a format. Give one."
            )

    @property
    def named_fields(self) -> tuple[str, ...]:
        names = (self.text_field, self.messages_field, self.prompt_field, self.completion_field)
        return tuple(name for name in names if name is not None)


@dataclass(frozen=True, kw_only=True, slots=True)
class RowFormat:
    """How a source's rows become documents.

    `kind` is text, tokens, chat or pairs, and `shape` is the entry of FORMATS that the fields
    follow. `fields` starts with those that every row needs and goes on with optional ones.
    Rows are rendered by `template` if there is one.
    """

    kind: str
    shape: str
    fields: tuple[str, ...]
    description: str
    masked: bool = False
    targets: str = "assistant"
    template: str | None = None
    tool_template: str | None = None
    template_hash: str | None = None
    uses_date: bool = False
