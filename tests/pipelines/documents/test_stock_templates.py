"""Every template that TRL ships, against transformers' ids and the masks of TRL's tagged twins."""

import copy
import json
import random
import re
from unittest import mock

import pytest
from encoding_helpers import (
    STOCK_TEMPLATES,
    TRL_TEMPLATES,
    auto_tokenizer,
    document,
    documents,
    encode,
    runs,
    template,
    template_tokenizer,
    turns,
)

from thdpack.pipelines.documents.chat.stencil import Stencils

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}
SYSTEM = {"role": "system", "content": "OTHER rules"}
ROWS = {
    "one turn": {"messages": turns("OTHER café", "MINE naïve 中文")},
    "quotes": {"messages": turns("OTHER: say MINE", "MINE", "MINE", "MINE ", "OTHER", "MINE\n")},
    "system": {"messages": [SYSTEM, *turns("OTHER", "MINE", "OTHER", "MINE")]},
    "reasoning": {
        "messages": [
            message | {"reasoning_content": "hmm"} if message["role"] == "assistant" else message
            for message in turns("OTHER", "MINE", "OTHER", "MINE")
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "OTHER"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "OTHER"},
            *turns("", "MINE", "OTHER", "MINE")[1:],
        ],
    },
    "no thinking": {
        "messages": turns("OTHER", "MINE", "OTHER", "MINE"),
        "chat_template_kwargs": {"enable_thinking": False},
    },
}


def by_transformers(folder, source, row):
    """Ids and the tags' mask, for the first form of the row that the template renders in full."""
    for form in ("as given", "string arguments", "parts"):
        messages = copy.deepcopy(row["messages"])
        for message in messages:
            if form == "parts":
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if form == "string arguments" else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            result = auto_tokenizer(folder).apply_chat_template(
                messages,
                tools=row.get("tools"),
                chat_template=source,
                return_assistant_tokens_mask="endgeneration" in source,
                **row.get("chat_template_kwargs", {}),
            )
        except Exception:
            continue
        if "MINE" in auto_tokenizer(folder).decode(result["input_ids"]):
            return result["input_ids"], result.get("assistant_masks")
    return None


def squeezed(found):
    """The targets' text without blanks: twins also train on the newline that follows a turn."""
    return re.sub(r"\s", "", "".join(found))


def skips_thinking(folder, source):
    """Whether the default prompt closes the reasoning. A twin then counts reasoning as prompt."""
    prompt = auto_tokenizer(folder).apply_chat_template(
        turns("OTHER"), chat_template=source, add_generation_prompt=True, tokenize=False
    )
    return prompt.rstrip().endswith("</think>")


def test_the_main_families_are_covered():
    main = "qwen3 qwen2_5 llama3 llama3_1 gemma3 phi3 phi4 smollm2 deepseekv3 glm4moe cohere"
    assert {f"{name}_training" for name in [*main.split(), "olmo3_instruct"]} <= set(NAMES)


@pytest.mark.parametrize("name", STOCK_TEMPLATES)
def test_ids_and_masks(name):
    folder = template_tokenizer()
    reference, source = auto_tokenizer(folder), template(name)
    twin = template(f"{name}_training") if f"{name}_training" in NAMES else None
    checked = 0
    for case, row in ROWS.items():
        expected = by_transformers(folder, source, row)
        if expected is None:
            continue
        ids, mask = document(row, folder, chat_template=source)
        assert ids == expected[0], case
        targets = "".join(runs(reference, ids, mask))
        replies = [m for m in row["messages"] if m["role"] == "assistant" and m["content"]]
        assert targets.count("MINE") == len(replies), case
        assert "OTHER" not in targets, case
        checked += 1

        tagged = by_transformers(folder, twin, row) if twin else None
        if tagged is None:
            continue
        hidden = "hmm" in targets and "hmm" not in "".join(runs(reference, *tagged))
        if hidden and skips_thinking(folder, source):
            continue
        if tagged[0] != ids:  # the twin writes other text: compare it with itself, untagged
            untagged = re.sub(r"(?<=[-%\s])(end)?generation(?=\s*-?%\})", r"\1with", twin)
            ids, mask = document(row, folder, chat_template=untagged)
            if "tools" not in row:
                assert ids == tagged[0], case
            elif ids != tagged[0]:
                continue
        theirs = runs(reference, *tagged)
        if case == "tools" and "Oslo" not in reference.decode(ids) and "MINE" not in theirs[0]:
            del theirs[0]  # the template left the reply with the call empty
        assert squeezed(runs(reference, ids, mask)) == squeezed(theirs), case
    assert checked >= 3
    check_stencils(source, random.Random(name))


def test_a_preamble_is_no_target_when_the_assistant_speaks_first():
    row, folder = {"messages": turns("", "MINE", "OTHER", "MINE")[1:]}, template_tokenizer()
    ids, mask = document(row, folder, chat_template=template("deepseekv4_1_flash"))
    assert "Reasoning Effort" in auto_tokenizer(folder).decode(ids)
    assert runs(auto_tokenizer(folder), ids, mask)[0] == "MINE<｜end▁of▁sentence｜>"


def check_stencils(source, rng):
    """Texts made of the template's own strings give the same, whether or not stencils are used."""
    own = [found[1] for found in re.findall(r"""(['"])(.{1,40}?)\1""", source)]

    def text():
        words = rng.choices(["a", "é 中", '"q"', "\\n", "x\n\ny", "<b>", "{}"], k=rng.randint(1, 3))
        if rng.random() < 0.2:
            words.insert(rng.randint(0, len(words)), rng.choice([*own, "<think>", "</think>"]))
        return "".join(words) + ("\n" if rng.random() < 0.05 else "")

    rows = []
    for _ in range(40):
        system = [{"role": "system", "content": text()}] * rng.randint(0, 1)
        rows.append({"messages": system + turns(*(text() for _ in range(rng.choice([2, 4]))))})

    def outcome():
        encoded = encode(rows, template_tokenizer(), chat_template=source)
        return documents(encoded), encoded.remarks, list(encoded.errors)

    with mock.patch.object(Stencils, "fill", return_value=None):
        expected = outcome()
    assert outcome() == expected
