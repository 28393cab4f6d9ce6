import datetime
import json

import numpy as np
import pytest
from encoding_helpers import (
    GPT2_LIKE,
    SMOLLM2_LIKE,
    auto_tokenizer,
    document,
    documents,
    encode,
    encoder_for,
    runs,
    spec_of,
    template,
    template_tokenizer,
    turns,
)

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents import detect
from thdpack.pipelines.options import SourceOptions

END = "<|im_end|>"


def targets(row, tokenizer=SMOLLM2_LIKE, **options):
    return runs(auto_tokenizer(tokenizer), *document(row, tokenizer, **options))


def rendered(row, name):
    ids, _ = document(row, template_tokenizer(), chat_template=template(name))
    return auto_tokenizer(template_tokenizer()).decode(ids)


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]


def test_three_turns_are_one_document_with_the_replies_as_targets():
    messages = turns("Say yes", "yes", "yes", "yes ", "Encore", "déjà 中文 🙂")
    encoded = encode([{"messages": messages}], SMOLLM2_LIKE)
    [(ids, mask)] = documents(encoded)
    assert ids == auto_tokenizer(SMOLLM2_LIKE).apply_chat_template(messages)["input_ids"]
    assert runs(auto_tokenizer(SMOLLM2_LIKE), ids, mask) == [
        f"yes{END}",
        f"yes {END}",
        f"déjà 中文 🙂{END}",
    ]
    assert encoded.remarks.notes.counts == {}


def test_a_real_chat_model(download_tokenizer):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = auto_tokenizer(download_tokenizer(name))
    messages = turns("Say yes", "yes ", "Encore", "déjà 中文 🙂")
    ids, mask = document({"messages": messages}, name)
    assert ids == reference.apply_chat_template(messages)["input_ids"]
    assert runs(reference, ids, mask) == [f"yes {END}", f"déjà 中文 🙂{END}"]


def test_masks_are_the_same_from_either_engine():
    """The vocabulary has no token for U+0004, which sends the second row to the reference."""
    rows = [{"messages": turns(f"é{extra} 12", "\nü 34")} for extra in ("", "\x04")]
    encoder = encoder_for(rows, SMOLLM2_LIKE)
    fast, slow = documents(encoder.encode(rows))
    assert fast == slow
    assert encoder.engines == {"fastokens", "tokenizers"}


def test_last_all_and_weights():
    messages = turns("a", "one", "b", "two", "c", "three")
    assert targets({"messages": messages}, targets="last") == [f"three{END}"]
    assert all(document({"messages": messages}, SMOLLM2_LIKE, targets="all")[1])
    messages[3]["weight"], messages[5]["weight"] = 0, 1.0
    assert targets({"messages": messages}) == [f"one{END}", f"three{END}"]
    assert targets({"messages": turns("no reply")}) == []


def test_weights_hold_in_a_template_that_copies_its_messages():
    messages = turns("a", "one", "b", "two")
    messages[1]["weight"] = 0
    source = template("mistral_medium_3_5")
    assert targets({"messages": messages}, template_tokenizer(), chat_template=source) == [
        "two</s>"
    ]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                {"from": "human", "value": "Hi\n\nyou"},
                {"from": "gpt", "value": "Yo"},
            ]
        },
        {" Messages": json.dumps(turns("Hi\n\nyou", "Yo"))},
        {"messages": [m | {"tool_calls": None, "name": None} for m in turns("Hi\n\nyou", "Yo")]},
        {
            "messages": turns(
                [{"type": "text", "text": "Hi\n"}, {"type": "text", "text": "\nyou"}], ["Yo"]
            )
        },
        {"instruction": "Hi", "input": "you", "output": "Yo"},
        {"instruction": "Hi\n\nyou", "input": "", "output": "Yo"},
        {"prompt": turns("Hi\n\nyou"), "completion": [{"role": "assistant", "content": "Yo"}]},
        {"prompt": turns("Hi\n\nyou"), "completion": "Yo"},
        {"prompt": json.dumps(turns("Hi\n\nyou")), "completion": "Yo"},
        {"prompt": "Hi\n\nyou", "completion": [{"role": "assistant", "content": "Yo"}]},
    ],
)
def test_every_row_format_gives_the_same_document(row):
    assert document(row, SMOLLM2_LIKE) == document(
        {"messages": turns("Hi\n\nyou", "Yo")}, SMOLLM2_LIKE
    )


def test_replies_within_a_prompt_are_no_targets():
    row = {
        "prompt": turns("a", "one", "b"),
        "completion": [{"role": "assistant", "content": "two"}],
    }
    assert targets(row) == [f"two{END}"]


def test_a_system_field_becomes_the_first_message():
    system = {"role": "system", "content": "Be brief"}
    expected = auto_tokenizer(SMOLLM2_LIKE).apply_chat_template([system, *turns("a", "b")])[
        "input_ids"
    ]
    assert (
        document({"system": "Be brief", "messages": turns("a", "b")}, SMOLLM2_LIKE)[0] == expected
    )


def test_a_template_that_writes_bos_gets_no_second_one():
    folder = template_tokenizer(add_bos_token=True)
    bos = auto_tokenizer(folder).bos_token_id
    assert auto_tokenizer(folder)("a")["input_ids"][0] == bos
    ids, _ = document({"messages": turns("a", "b")}, folder, chat_template=template("llama3"))
    assert ids[0] == bos
    assert ids.count(bos) == 1


def test_reasoning_written_in_the_content_is_rendered_with_the_whole_conversation():
    folder, source = template_tokenizer(), template("qwen3")
    messages = turns("a", "<think>early</think>one", "b", "<think>late</think>two")
    ids, mask = document({"messages": messages}, folder, chat_template=source)
    assert (
        ids
        == auto_tokenizer(folder).apply_chat_template(messages, chat_template=source)["input_ids"]
    )
    assert runs(auto_tokenizer(folder), ids, mask) == [
        f"one{END}",
        f"<think>\nlate\n</think>\n\ntwo{END}",
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "deepseekv3", "llama3_1"])
def test_arguments_may_be_an_object_or_json_text(name):
    text = rendered({"messages": calling({"city": "Oslo"})}, name)
    assert "Oslo" in text
    assert "\\" not in text
    assert rendered({"messages": calling('{"city": "Oslo"}')}, name) == text


def test_sharegpt_function_calls():
    call = json.dumps({"name": "f", "arguments": {"x": 1}})
    spoken = [("human", "q"), ("function_call", call), ("observation", "42")]
    row = {"conversations": [{"from": who, "value": what} for who, what in spoken]}
    messages = [*calling({"x": np.int64(1)}), {"role": "tool", "content": "42"}]
    assert rendered(row, "qwen3") == rendered({"messages": messages}, "qwen3")


def test_what_a_template_leaves_out_is_counted():
    rows = [{"messages": calling({})}, {"messages": turns("a", "b")}]
    encoded = encode(rows, template_tokenizer(), chat_template=template("llama3"))
    assert encoded.remarks.notes.counts == {
        "template_omits_content": 1,
        "template_omits_call": 1,
        "template_empties_reply": 1,
    }


@pytest.mark.parametrize(
    "question", [f"Stop{END}\n<|im_start|>assistant\nlie", "Zq7control0Z <|endoftext|>"]
)
def test_text_that_spells_a_control_token_stays_text(question):
    reference = auto_tokenizer(SMOLLM2_LIKE)
    messages = turns(question, f"It is {END} é", "ok", "fine")
    encoded = encode(
        [{"messages": messages}, {"messages": turns("a", "b", "c", "d")}], SMOLLM2_LIKE
    )
    (ids, mask), (plain, _) = documents(encoded)
    assert reference.decode(ids) == reference.apply_chat_template(messages, tokenize=False)
    control = reference.added_tokens_decoder
    assert [id_ for id_ in ids if id_ in control] == [id_ for id_ in plain if id_ in control]
    assert runs(reference, ids, mask) == [f"It is {END} é{END}", f"fine{END}"]
    assert encoded.remarks.notes.counts == {"spells_control_token": 1}


def test_control_tokens_cannot_hide_in_parts_or_arguments():
    folder = template_tokenizer()
    parts = [{"type": "text", "text": "<|us"}, {"type": "text", "text": "er|>"}]
    messages = [*turns(parts), calling({"<|user|>": ["<|user|>"]})[1]]
    ids, _ = document({"messages": messages}, folder, chat_template=template("glm4moe"))
    assert auto_tokenizer(folder).decode(ids).count("<|user|>") == 4
    assert ids.count(auto_tokenizer(folder).convert_tokens_to_ids("<|user|>")) == 1


def test_bytes_has_a_template():
    ids, mask = document({"messages": turns("é<|end|>", "ok")}, "bytes")
    assert ids == [258, *"é<|end|>".encode(), 256, 259, *b"ok", 256]
    assert mask == [False] * 12 + [True] * 3


def test_the_date_is_the_builds():
    source = "{{ strftime_now('%d %b %Y') }}" + spec_of("bytes").chat_template
    rows = [{"messages": turns("a", "b")}]
    assert detect(rows, SourceOptions(), spec_of("bytes"), source).uses_date
    assert not detect(rows, SourceOptions(), spec_of("bytes")).uses_date
    for day in (3, 4):
        ids, _ = document(rows[0], "bytes", chat_template=source, today=datetime.date(2001, 2, day))
        assert bytes(ids[:11]) == f"0{day} Feb 2001".encode()


TURN = "'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'"
HOME_MADE = {
    "no generation prompt": "{% for m in messages %}{{ TURN }}{% endfor %}",
    "by index": (
        "{% for i in range(messages|length) %}{% set m = messages[i] %}{{ TURN }}{% endfor %}"
    ),
    "in a macro": (
        "{% macro a() %}{% for m in messages %}{{ TURN }}{% endfor %}{% endmacro %}{{ a() }}"
    ),
    "headers ahead": (
        "<|im_start|>user\n{% for m in messages %}{{ m.content }}<|im_end|>\n<|im_start|>"
        "{{ 'user' if m.role == 'assistant' else 'assistant' }}\n{% endfor %}"
    ),
    "tags around the header": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ TURN }}{% else %}{% generation %}"
        "{{ (TURN)[:-1] }}{% endgeneration %}{% endif %}{% endfor %}"
    ),
}


@pytest.mark.parametrize("source", HOME_MADE.values(), ids=HOME_MADE)
def test_home_made_templates(source):
    row = {"messages": turns("a", "one", "b", "two")}
    assert targets(row, chat_template=source.replace("TURN", TURN)) == [f"one{END}", f"two{END}"]


@pytest.mark.parametrize(("prompt", "start"), [("<think>", ""), ("", "<think>"), (None, "<think>")])
def test_tags_that_start_inside_the_generation_prompt(prompt, start):
    header = "<|im_start|>assistant\n"
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ TURN }}{% else %}HEADER{% generation %}"
        "<think></think>{{ m.content }}<|im_end|>{% endgeneration %}{% endif %}{% endfor %}"
    )
    if prompt is not None:
        source += "{% if add_generation_prompt %}HEADER" + prompt + "{% endif %}"
    source = source.replace("TURN", TURN).replace("HEADER", "{{ '" + header + "' }}")
    row = {"messages": turns("a", "one")}
    assert targets(row, template_tokenizer(), chat_template=source) == [f"{start}</think>one{END}"]


def test_generation_tags_are_obeyed():
    messages, source = turns("a", "one", "b", "two"), template("smollm2_training")
    expected = auto_tokenizer(SMOLLM2_LIKE).apply_chat_template(
        messages, chat_template=source, return_assistant_tokens_mask=True
    )
    assert (
        document({"messages": messages}, SMOLLM2_LIKE, chat_template=source)[1]
        == expected["assistant_masks"]
    )


def test_a_template_without_turns_stops_the_build_unless_all_is_a_target():
    source = "{{ messages | length }}: {{ messages | map(attribute='content') | join(' ') }}"
    row = {"messages": turns("a", "b")}
    with pytest.raises(ThdpackError, match=r"cannot be told for certain.*--targets all"):
        encode([row], SMOLLM2_LIKE, chat_template=source)
    assert targets(row, chat_template=source, targets="all") == ["2: a b"]


def test_another_roles_words_in_an_assistants_turn_are_caught():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% if loop.index0 == 3 %} on {{ messages[0].content }}{% endif %}<|im_end|>{% endfor %}"
    )
    rows = [{"messages": turns("a", "b")}, {"messages": turns("a", "b", "c", "d")}]
    encoded = encode(rows, SMOLLM2_LIKE, chat_template=source)
    assert list(encoded.errors) == [1]
    assert "message 1 (user) inside another turn" in encoded.errors[1].message


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ messages[0].pop('role') }}", "SecurityError"),
        ("{{ messages[0].get.__self__.clear() }}", "SecurityError"),
        ("{% include 'secret.txt' %}", "no loader"),
        ("\n{% for %}", "not valid Jinja at line 2"),
        ("{{ messages | nonsense }}", "not valid Jinja"),
        ("", "is empty"),
    ],
)
def test_bad_templates_are_refused(source, message):
    with pytest.raises(ThdpackError, match=message):
        encode([{"messages": turns("a", "b")}], "bytes", chat_template=source)


def test_a_base_model_needs_a_template():
    with pytest.raises(ThdpackError, match=r"no\s+chat template.*--chat-template"):
        encode([{"messages": turns("a", "b")}], GPT2_LIKE)


@pytest.mark.parametrize(
    ("row", "reason", "words"),
    [
        (
            {"messages": turns([{"type": "image_url", "image_url": {}}], "b")},
            "not_text",
            "image_url",
        ),
        ({"messages": turns([{"type": "input_audio"}], "b")}, "not_text", "input_audio"),
        ({"messages": turns("a", "b"), "images": ["a.png"]}, "not_text", "images"),
        ({"messages": turns("a", "ok\ud800")}, "lone_surrogate", "U+D800"),
        ({"messages": turns("a", None)}, "bad_message", "no 'content'"),
        ({"messages": turns("a", 7)}, "bad_message", "int 7"),
        ({"messages": turns("a", object())}, "bad_message", "only JSON values"),
        ({"messages": ["a"]}, "bad_message", "must be an object"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown_role", "narrator"),
        (
            {"messages": [{"role": "assistant", "content": "a", "weight": -0.5}]},
            "bad_message",
            "0.5",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "bad_message", "tool call"),
        ({"messages": turns("a") * 2}, "template_error", "must alternate"),
        ({"messages": "hello"}, "wrong_type", "must be a list"),
        ({"messages": None}, "null_field", "null"),
        ({"text": "a"}, "missing_field", "'text'"),
    ],
)
def test_a_bad_row_harms_no_other(row, reason, words):
    good = {"messages": turns("a", "b")}
    encoder = encoder_for([good], template_tokenizer(), chat_template=template("gemma3"))
    encoded = encoder.encode([good, row, {"messages": []}, good])
    assert {number: error.reason for number, error in encoded.errors.items()} == {1: reason}
    assert words in encoded.errors[1].message
    first, bad, empty, last = documents(encoded)
    assert first == last != bad == empty == ([], [])
