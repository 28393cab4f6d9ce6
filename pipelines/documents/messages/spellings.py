"""The table of spellings: each thing that a row can hold, and the names under which it is found.

Where a row has several names of one tuple, the first is used and the others are named as ignored.
"""

from enum import Enum, auto

# The fields of a row. Their names are matched in the form that `fields.plain_name` gives.

CONVERSATION = ("messages", "conversations", "conversation")
ALPACA = (("instruction", "output"), ("instruction", "response"))
PAIR = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
# These two are tried only if a row has no usual field, because the names have other uses.
RARER_CONVERSATION = (
    "contents",  # Vertex
    "interactions",  # mistral-finetune
    "input",  # OpenAI's Responses
    "items",  # OpenChat
)
RARER_PAIR = (
    ("query", "response"),  # ms-swift, as are the next four
    ("query", "answer"),
    ("question", "response"),
    ("problem", "solution"),
    ("prompt", "output"),
    ("input", "output"),  # NeMo, OpenAI's Responses
)
# Last of all, any question with any answer, as in ms-swift.
QUESTION = ("query", "prompt", "instruction", "question", "problem", "input")
ANSWER = ("response", "answer", "output", "completion", "solution", "target", "targets")

SYSTEM = (
    "system",
    "system_prompt",  # ms-swift, mistral-finetune
    "system_message",
    "systeminstruction",  # Vertex
    "system_instruction",
)
SYSTEM_BESIDE_INPUT = ("instructions",)  # OpenAI's Responses
ALPACA_INPUT = ("input", "context")
HISTORY = ("history",)  # LLaMA-Factory, ms-swift
TOOLS = ("tools",)
OTHER_TOOLS = (
    "functions",  # OpenAI's older format
    "available_tools",  # mistral-finetune
)
TOOL_CONFIG = ("toolconfig", "tool_config")  # Bedrock: an object that has `tools`
DOCUMENTS = ("documents",)
TEMPLATE_SETTINGS = ("chat_template_kwargs",)  # TRL, ms-swift
ENABLE_THINKING = ("enable_thinking",)  # verl
REASONING_EFFORT = ("reasoning_effort",)  # OpenAI

ROW_FLAGS = ("loss_mask", "loss_weight", "loss_scale")  # one value, or one for each message
RARER_ROW_FLAGS = ("weight", "train", "training", "trainable")  # the same, if each is 0 or 1
KTO_TAG = ("kto_tag",)  # LLaMA-Factory: whether the reply is desirable
KTO_LABEL = ("label",)  # the same in TRL and ms-swift, but the name has other uses
ONLY_LAST = ("only_last",)  # mistral-finetune
MASKED_ROLES = ("mask",)  # NeMo

CHOSEN = (
    "chosen",  # TRL, LLaMA-Factory
    "chosen_messages",  # LLaMA-Factory v1
    *("chosen_response", "chosen_completion", "chosen_answer", "response_chosen"),
    "preferred_output",  # OpenAI
)
REJECTED = (
    *("rejected", "rejected_messages", "non_preferred_output"),
    *("rejected_response", "rejected_completion", "rejected_answer", "response_rejected"),
)
RANKED = ("completions",)  # Vertex, NeMo RL: several replies, each with a score or a rank
PREFERENCE_QUESTION = ("prompt", "instruction", "question", "query", "problem", "input")

SEGMENTS = "segments"  # axolotl: texts that go through no template, each with a flag
SEGMENT_FLAG = "label"

MEDIA = ("image", "images", "audio", "audios", "video", "videos")

FOR_THE_TEMPLATE = (
    *(SYSTEM + HISTORY + TOOLS + OTHER_TOOLS + TOOL_CONFIG + DOCUMENTS),
    *(TEMPLATE_SETTINGS + ENABLE_THINKING + REASONING_EFFORT),
)
BESIDE_PREFERENCES = FOR_THE_TEMPLATE + MEDIA
BESIDE_ANY_CONVERSATION = (
    *FOR_THE_TEMPLATE,
    *(ROW_FLAGS + RARER_ROW_FLAGS + KTO_TAG + KTO_LABEL + ONLY_LAST + MASKED_ROLES),
    *(CHOSEN + REJECTED + RANKED + MEDIA),
)

# The keys of a message.

ROLE = ("role", "from", "author")
CONTENT = (
    "content",
    "value",  # ShareGPT
    "parts",  # Vertex
    "text",  # mistral-finetune
    "refusal",  # OpenAI
)
REASONING = ("reasoning_content", "thinking", "reasoning")
EXCHANGE = {  # one object that holds a question and its answer: ms-swift, XTuner
    "system": ("system",),
    "user": ("human", "user", "input"),
    "assistant": ("assistant", "gpt", "bot", "output"),
}

ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(
        ("tool", "observation", "observations", "function_response", "tool_response"), "tool"
    ),
}
OTHER_TOOL_ROLES = ("function", "ipython", "environment")  # some templates have these for "tool"
CALL_ROLES = {  # the content is a tool call; True if it continues the reply before it
    "function_call": False,  # LLaMA-Factory
    "tool_call": True,  # ms-swift
}

# Loss flags, on a message, a part or a tool call. Zero or false switches training off, and
# any other number is a weight.

FLAGS = (
    "weight",  # OpenAI, mistral-finetune, axolotl
    "loss",  # ms-swift
    "loss_scale",  # ms-swift
    "loss_weight",  # LLaMA-Factory v1
    "loss_mask",  # verl
    "step_loss_mask",  # slime
    "train",  # axolotl
    "training",  # axolotl
    "trainable",  # Tinker's cookbook
)
SWIFT_FLAGS = ("loss", "loss_scale")  # with these, replies in a row are pieces of one reply
INVERTED_FLAGS = ("masked",)  # torchtune
# These take no weight: a `loss` of 2.3, for example, was more likely measured.
SWITCHES = ("loss", "train", "training", "trainable", *INVERTED_FLAGS, SEGMENT_FLAG)
FLAGGED_RANGES = ("train_detail", "training_detail")  # axolotl

# The parts of a message's content, and the items of OpenAI's Responses.


class PartKind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()
    RESULT = auto()
    UNREADABLE = auto()


PART_KINDS = {  # by the part's `type`, or by its key if it has no type
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), PartKind.TEXT),
    **dict.fromkeys(
        ("thinking", "reasoning", "reasoning_text", "summary_text"), PartKind.REASONING
    ),
    **dict.fromkeys(("tool_use", "tool_call", "function_call", "functionCall"), PartKind.CALL),
    **dict.fromkeys(
        ("tool_result", "function_call_output", "function_response", "functionResponse"),
        PartKind.RESULT,
    ),
    "redacted_thinking": PartKind.UNREADABLE,  # Anthropic
    # Bedrock
    "reasoningContent": PartKind.REASONING,
    "toolUse": PartKind.CALL,
    "toolResult": PartKind.RESULT,
    "cachePoint": PartKind.UNREADABLE,
}
PART_TEXT = ("text", "value", "content", "thinking", "reasoning", "refusal", "summary")

# The keys of a tool call, of its result, and of a tool's definition.

CALL_ID = ("call_id", "id", "toolUseId")
ARGUMENTS = ("arguments", "input", "args", "parameters")
RESULT_ID = ("tool_call_id", "tool_use_id", "call_id", "id", "toolUseId")
RESULT = ("content", "output", "response", "value")
PARAMETERS = (
    "parameters",
    "input_schema",  # Anthropic
    "inputSchema",  # Bedrock
    *("parametersJsonSchema", "parameters_json_schema"),  # Vertex
)
DECLARATIONS = ("functionDeclarations", "function_declarations")  # Vertex: several tools in one
NOT_FOR_THE_MODEL = ("cache_control",)  # Anthropic
