"""Bound models on trees, where a document's length is its path's and not its slot's."""

import numpy as np
import pytest
import torch
from delta_rule_cases import hybrid_model
from plain_training import build_rows, random_documents
from test_binding import LLAMA_4, bound, model_of

import thdpack
from thdpack.packing.blend import Blend
from thdpack.train.data.length_limit import LengthLimit
from thdpack.train.doctor.comparison import batch_of, batch_of_trees, document_positions
from thdpack.train.model.flops import FlopCounter

# The longest has 12 tokens, and their tree 23 positions.
DOCUMENTS = [
    bytes(ids) for ids in ([1] * 5 + [2] * 7, [1] * 5 + [3] * 6, [1, 1, 1, 4, 5, 6], [7, 8])
]
TREES = batch_of_trees(DOCUMENTS, pack_size=32, alignment=4)
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LIMITED = {
    "gpt2": {"max_position_embeddings": 12, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "llama": {"max_position_embeddings": 12, "rope_parameters": DYNAMIC},
    "llama4_text": LLAMA_4 | {"attn_temperature_tuning": False},
}
WINDOWED = {"mistral": {"sliding_window": 4}, "gemma2": {"sliding_window": 7}}


@pytest.mark.parametrize("kind", LIMITED | WINDOWED)
def test_logits_are_those_of_each_document_alone(kind):
    model = model_of(kind, **(LIMITED | WINDOWED)[kind])
    model.set_attn_implementation("eager")
    expected = [model(torch.tensor([list(ids)])).logits[0] for ids in sorted(DOCUMENTS)]
    cp = bound(model)
    local = cp.split(TREES)
    logits = torch.zeros(32, expected[0].shape[1])
    logits[local.positions] = model(**local.model_inputs).logits[0]
    torch.testing.assert_close([logits[path] for path in document_positions(TREES)], expected)
    if kind in LIMITED:
        with pytest.raises(thdpack.ThdpackError, match=r"12 tokens at most .* one of 13"):
            cp.split(batch_of_trees([*DOCUMENTS, DOCUMENTS[1] + b"\x09\x09"], pack_size=32))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Many short replies to one long prompt, so a token's mean cost is nearly twice the length."""
    prompt, *replies = random_documents([50, *[2] * 9, 4])
    rows = [{"input_ids": prompt + reply} for reply in replies]
    path = build_rows(rows, tmp_path_factory.mktemp("trees") / "out", share_prefixes=True)
    assert np.diff(thdpack.open(path)[0].cu_seqlens).max() > 70
    return thdpack.open(path)


def test_a_dataset_is_limited_by_its_longest_path(shared):
    LengthLimit(tokens=54, reason="").check_dataset(shared)
    for tokens in (53, 20):
        with pytest.raises(thdpack.ThdpackError, match=f"{tokens} tokens at most"):
            LengthLimit(tokens=tokens, reason="").check_dataset(shared)
    with pytest.raises(thdpack.ThdpackError, match="12 tokens at most"):
        bound(model_of("gpt2", **LIMITED["gpt2"])).check(Blend(shared))


def test_te_and_delta_rule_layers_refuse_trees_with_the_repack(shared):
    hybrid = bound(hybrid_model("qwen3_next"))
    te = thdpack.ContextParallel("te", device="cpu")
    for cp, who in ((hybrid, "delta-rule layers"), (te, "te backend")):
        refusal = rf"(?s){who} cannot take the trees.*thdpack build \S+ --pack-size \d+ --backend"
        for data in (shared, Blend(shared)):
            with pytest.raises(thdpack.ThdpackError, match=refusal):
                cp.check(data)
        with pytest.raises(thdpack.ThdpackError, match=refusal):
            cp.split(TREES)


def test_flops_count_a_shared_token_once():
    batch = batch_of_trees([b"aaaab", b"aaaac"], pack_size=8)  # depths 0 1 2 3 4 and 3 4
    counters = [FlopCounter(per_token=100, per_target=0, per_pair={w: 1}) for w in (None, 2)]
    assert [counter.count(batch) for counter in counters] == [700 + 15 + 9, 700 + 13]
    assert counters[0].count(batch_of([5, 2], pack_size=8)) == 700 + 15 + 3


def test_a_layer_compiles_once_whatever_the_trees():
    def layer(x, local):
        return local.attend(x.sin(), x.cos(), x * 2, window=4).tanh()

    cp = thdpack.ContextParallel("torch", device="cpu", static_shapes=True)
    compiled, x = torch.compile(layer, backend="eager", dynamic=False), torch.randn(32, 2, 8)
    compiled(x, cp.split(TREES))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (batch_of_trees([b"aab", b"aac"], pack_size=32), batch_of([9], pack_size=32)):
            local = cp.split(batch)
            torch.testing.assert_close(compiled(x, local), layer(x, local))
