"""Files from other trainers, through `thdpack build`, in each way that such a file is saved.

The expected text is what transformers writes for the same conversation in OpenAI's layout.
"""

import json

import built
import pandas as pd
import pyarrow as pa
import pytest
from encoding_helpers import auto_tokenizer, runs, template, template_tokenizer, turns
from sources.source_samples import as_arrow, as_jsonl, as_parquet, save

SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Where"}}}
RAIN = {"name": "rain", "description": "Rainfall in a town", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": RAIN}]
CALL = {"name": "rain", "arguments": {"town": "Oslo"}}
SYSTEM = {"role": "system", "content": "Be kind."}
PLAIN, RETRIED = turns("Wet?", "Yes."), turns("Wet?", "No.", "Sure?", "Yes.")
CALLING = [
    PLAIN[0],
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "3 mm"},
    PLAIN[1],
]
CALLED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"


def retried(**flag):
    return {"messages": [RETRIED[0], RETRIED[1] | flag, *RETRIED[2:]]}


def in_parts(**reply):
    asked = blocks("user", text="Wet?") if isinstance(reply["content"], list) else PLAIN[0]
    return {"messages": [asked, {"role": "assistant", **reply}]}


def spoken(*pairs, keys=("from", "value")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def sharegpt_call(thought=""):
    call = ("function_call", thought + json.dumps(CALL))
    said = spoken(("human", "Wet?"), call, ("observation", "3 mm"), ("gpt", "Yes."))
    return {"conversations": said, "tools": json.dumps([RAIN])}


def blocks(role, **block):
    return {"role": role, "content": [block]}


# By name: the row, the same as OpenAI's messages, their tools, and the text of each target.
CASES = {
    **{
        f"message {name}": (retried(**{name: off}), RETRIED, None, ["Yes."])
        for name, off in (("loss", False), ("loss_scale", 0.0), ("train", False), ("loss_mask", 0))
    },
    "row mask": ({"messages": RETRIED, "loss_mask": [0, 0, 0, 1]}, RETRIED, None, ["Yes."]),
    "part flags": (
        in_parts(
            content=[
                {"type": "text", "text": "No.\n", "train": False},
                {"type": "text", "text": "Yes."},
            ]
        ),
        turns("Wet?", "No.\nYes."),
        None,
        ["Yes."],
    ),
    "ranges": (
        in_parts(
            content="No.\nYes.", train_detail=[{"begin_offset": 4, "end_offset": 7, "train": True}]
        ),
        turns("Wet?", "No.\nYes."),
        None,
        ["Yes."],
    ),
    "functions": (
        {
            "messages": [
                PLAIN[0],
                {"role": "assistant", "function_call": CALL | {"arguments": '{"town": "Oslo"}'}},
                {"role": "function", "name": "rain", "content": "3 mm"},
                PLAIN[1],
            ],
            "functions": [RAIN],
        },
        CALLING,
        TOOLS,
        [CALLED, "Yes."],
    ),
    "bare tools": (sharegpt_call(), CALLING, TOOLS, [CALLED, "Yes."]),
    "thought before a call": (
        sharegpt_call("<think>Ask.</think>"),
        [CALLING[0], CALLING[1] | {"content": "<think>Ask.</think>"}, *CALLING[2:]],
        TOOLS,
        [f"<think>Ask.</think>\n{CALLED}", "Yes."],
    ),
    "swift roles": (
        {
            "messages": spoken(
                *(("user", "Wet?"), ("tool_call", json.dumps(CALL))),
                *(("tool_response", "3 mm"), ("assistant", "Yes.")),
                keys=("role", "content"),
            ),
            "tools": json.dumps(TOOLS),
        },
        CALLING,
        TOOLS,
        [CALLED, "Yes."],
    ),
    "anthropic": (
        {
            "system": "Be kind.",
            "messages": [
                blocks("user", type="text", text="Wet?"),
                blocks("assistant", type="tool_use", id="t", name="rain", input=CALL["arguments"]),
                blocks("user", type="tool_result", tool_use_id="t", content="3 mm"),
                blocks("assistant", type="text", text="Yes."),
            ],
        },
        [SYSTEM, *CALLING],
        None,
        [CALLED, "Yes."],
    ),
    "vertex": (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "Be kind."}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Wet?"}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": {"name": "rain", "args": CALL["arguments"]}}],
                },
                {"parts": [{"functionResponse": {"name": "rain", "response": "3 mm"}}]},
                {"role": "model", "parts": [{"text": "Yes."}]},
            ],
        },
        [SYSTEM, *CALLING],
        None,
        [CALLED, "Yes."],
    ),
    "llama-factory v1": (
        {
            "messages": [
                blocks("user", type="text", value="Wet?") | {"loss_weight": 0.0},
                blocks("assistant", type="text", value="Yes.") | {"loss_weight": 1.0},
            ]
        },
        PLAIN,
        None,
        ["Yes."],
    ),
    **{
        name: (row, messages, None, ["Yes."])
        for name, row, messages in [
            ("exchanges", {"conversation": [{"human": "Wet?", "assistant": "Yes."}]}, PLAIN),
            ("system prompt", {"system_prompt": "Be kind.", "messages": PLAIN}, [SYSTEM, *PLAIN]),
            (
                "pair",
                {"system": "Be kind.", "prompt": "Wet?", "completion": "Yes."},
                [SYSTEM, *PLAIN],
            ),
            ("input alone", {"instruction": "", "input": "Wet?", "output": "Yes."}, PLAIN),
        ]
    },
}


def padded(rows):
    """The rows as `Dataset.to_json` writes them, with nulls for the keys that others have."""
    return pa.Table.from_pylist(rows).to_pylist()


def as_cells(rows):
    return [{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows]


FORMS = {
    "rows.jsonl": as_jsonl,
    "padded.jsonl": lambda rows: as_jsonl(padded(rows)),
    "rows.parquet": lambda rows: as_parquet(pa.Table.from_pylist(rows)),
    "cells.arrow": lambda rows: as_arrow(pa.Table.from_pylist(as_cells(rows))),
    "cells.csv": lambda rows: pd.DataFrame(as_cells(rows)).to_csv(index=False),
}


@pytest.fixture
def build(cli, tmp_path):
    """Save rows in each of some forms and build them together. Gives what the command printed."""

    def run(rows, *flags, forms=FORMS, name="qwen2_5"):
        files = [save(tmp_path / form, FORMS[form](rows)) for form in forms]
        chat_template = save(tmp_path / "chat.jinja", template(name))
        return cli(
            *("build", *files, "--out", tmp_path / "out", "--overwrite", "--workers", 1),
            *("--tokenizer", template_tokenizer(), "--chat-template", chat_template),
            *("--pack-size", 2048, "--backend", "torch", *flags),
        )

    return run


def texts_and_targets(folder):
    reference = auto_tokenizer(template_tokenizer())
    slots = built.slots(folder)
    return [(reference.decode(ids), runs(reference, ids, mask)) for *_, ids, mask in slots]


def expected(messages, targets, name="qwen2_5", **variables):
    text = auto_tokenizer(template_tokenizer()).apply_chat_template(
        messages, chat_template=template(name), tokenize=False, **variables
    )
    return text, [f"{target}<|im_end|>" for target in targets]


@pytest.mark.parametrize("case", CASES)
def test_a_layout_reads_the_same_however_it_is_saved(case, build, tmp_path):
    row, messages, tools, targets = CASES[case]
    result = build([row])
    assert result.exit_code == 0, result.output
    assert "Warning" not in result.output
    wanted = expected(messages, targets, tools=tools)
    assert texts_and_targets(tmp_path / "out") == [wanted] * len(FORMS)


def test_an_undesirable_reply_is_dropped_and_counted(build, tmp_path):
    rows = [{"messages": RETRIED[:2], "label": False}, {"messages": PLAIN, "label": True}]
    assert f"{len(FORMS)} rows had a false label" in build(rows).output
    assert texts_and_targets(tmp_path / "out") == [expected(PLAIN, ["Yes."])] * len(FORMS)


@pytest.mark.parametrize("form", FORMS)
def test_preference_data_says_how_to_build_the_chosen_side(form, build, tmp_path):
    good, bad = spoken(("gpt", "Yes."), ("gpt", "Never."))
    asked = spoken(("human", "Wet?"), ("gpt", "No."), ("human", "Sure?"))
    rows = [{"conversations": asked, "chosen": good, "rejected": bad}]
    pairs = build(rows, forms=[form])
    remedy = "--prompt-field conversations --completion-field chosen"
    assert pairs.exit_code == 0
    assert remedy in " ".join(pairs.output.split())
    assert len(texts_and_targets(tmp_path / "out")) == 2
    assert build(rows, *remedy.split(), "--overwrite", forms=[form]).exit_code == 0
    assert texts_and_targets(tmp_path / "out") == [expected(RETRIED, ["Yes."])]


def test_enable_thinking_reaches_the_template(build, tmp_path):
    build([{"messages": PLAIN, "enable_thinking": False}], name="qwen3")
    wanted = expected(PLAIN, ["Yes."], "qwen3", enable_thinking=False)
    assert texts_and_targets(tmp_path / "out") == [wanted] * len(FORMS)


def test_nulls_that_to_json_added_to_arguments_get_a_warning(build):
    calls = [CALL, {"name": "wind", "arguments": {"height": 10}}]
    rows = [in_parts(content="", tool_calls=[{"function": call}]) for call in calls]
    assert "2 rows had nulls" in build(rows, forms=["padded.jsonl"]).output
    assert "had nulls" not in build(rows, forms=["rows.parquet"]).output


def test_a_context_is_named_with_the_flag_that_uses_it(build, tmp_path):
    rows = [{"context": "Be kind.", "messages": PLAIN}]
    assert "--system-field" in build(rows).output
    build(rows, "--system-field", "context")
    wanted = expected([SYSTEM, *PLAIN], ["Yes."])
    assert texts_and_targets(tmp_path / "out") == [wanted] * len(FORMS)


def test_a_flag_of_another_name_is_named_with_the_flag_that_uses_it(build, tmp_path):
    assert "--loss-field" in build([retried(learn=False)]).output
    build([retried(learn=False)], "--loss-field", "learn")
    assert texts_and_targets(tmp_path / "out") == [expected(RETRIED, ["Yes."])] * len(FORMS)


def test_segments_go_through_no_template(build, tmp_path):
    segments = [{"label": False, "text": "Wet?\n"}, {"label": True, "text": "Yes.</s>"}]
    build([{"segments": segments}])
    assert texts_and_targets(tmp_path / "out") == [("Wet?\nYes.</s>", ["Yes.</s>"])] * len(FORMS)
