"""The examples of the public API on two ranks, against one document at a time without thdpack."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
import torch
from gloo_ranks import on_ranks
from plain_training import (
    VOCABULARY,
    branching_rows,
    build_rows,
    document_loss,
    open_model,
    options,
    random_documents,
    save_model,
    steps_of,
)

import thdpack
from thdpack.train.doctor.comparison import batch_of

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = {
    "whole": [
        {"input_ids": ids, "loss_mask": [0] + [1] * (len(ids) - 1)}
        for ids in random_documents([50, 1, 7, 23, 18, 5, 30, 40, 9])
    ],
    "weighted trees": branching_rows(weighted=True),
}


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def run_examples(dataset, model, out):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        own = example("own_model")["train"](dataset)
        example("peft_lora")["train"](dataset, model, out)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed.getvalue())]
    return losses, {name: tensor.numpy() for name, tensor in own.state_dict().items()}


@pytest.fixture(scope="module", params=ROWS)
def rows(request):
    return ROWS[request.param]


@pytest.fixture(scope="module")
def paths(make_dataset, tmp_path_factory, rows):
    model = save_model(tmp_path_factory.mktemp("model"), "mistral", sliding_window=6)
    if rows is ROWS["whole"]:
        dataset = make_dataset([row["input_ids"] for row in rows], pack_size=64, align=4)
    else:
        dataset = build_rows(rows, tmp_path_factory.mktemp("d"), pack_size=64, share_prefixes=True)
    return str(dataset), model, str(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def results(paths):
    return on_ranks(2, run_examples, *paths)[0]


def train_plainly(dataset, rows, summed_loss, optimizer):
    losses = []
    for packs in steps_of(options(dataset, "", steps=3, global_batch=2)):
        documents = [rows[number].values() for pack in packs for number in pack]
        targets = sum(weight > 0 for _, weights in documents for weight in weights)
        loss = sum(summed_loss(ids, weights) for ids, weights in documents) / targets
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class OneDocument:
    """What the example's model reads, for a single document and with torch's own attention."""

    def __init__(self, ids):
        self.input_ids, self.position_ids = torch.tensor(ids), torch.arange(len(ids))

    def attend(self, *tensors, window):
        distance = self.position_ids[:, None] - self.position_ids
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in tensors), (distance >= 0) & (distance < window)
        ).transpose(0, 1)


def test_a_model_of_ones_own(rows, paths, results):
    torch.manual_seed(0)
    model = example("own_model")["Decoder"](VOCABULARY, 64)

    def summed_loss(ids, weights):
        logits, labels = model(OneDocument(ids))[:-1], torch.tensor(ids)[1:]
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return losses @ torch.tensor(weights[1:]).float()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    expected = train_plainly(paths[0], rows, summed_loss, optimizer)
    losses, weights = results
    assert losses[:3] == pytest.approx(expected, abs=1e-4)
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(torch.from_numpy(weights[name]), tensor)


def test_lora_with_gradient_checkpointing(rows, paths, results):
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights

    dataset, source, out = paths
    model = open_model(source)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    expected = train_plainly(dataset, rows, lambda *row: document_loss(model, *row)[0], optimizer)
    assert results[0][3:] == pytest.approx(expected, abs=1e-4)
    saved = load_peft_weights(out, device="cpu")
    torch.testing.assert_close(saved, get_peft_model_state_dict(model), atol=5e-5, rtol=0)


def test_a_loop_without_attention(rows, paths, capsys):
    model = torch.nn.Embedding(VOCABULARY, VOCABULARY)
    with thdpack.load(paths[0], global_batch=2) as loader:
        example("own_loop")["train"](loader, model, torch.optim.SGD(model.parameters(), 0), 3)

    def summed_loss(ids, weights):
        scores = model.weight.log_softmax(-1)[ids[:-1], ids[1:]]
        return -scores @ torch.tensor(weights[1:]).float()

    expected = train_plainly(paths[0], rows, summed_loss, torch.optim.SGD(model.parameters(), 0))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses == pytest.approx(expected, abs=1e-4)


def test_without_a_group_a_process_holds_every_token_and_no_pad_id(make_dataset):
    dataset = make_dataset(random_documents([5, 3]), pack_size=16, align=4, pad_id=9)
    batch = thdpack.Batch.from_pack(thdpack.open(dataset)[0], 0)
    local = thdpack.ContextParallel("torch", device="cpu", static_shapes=True).split(batch)
    assert local.position_ids[local.real_indices].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert local.positions[local.target_indices].tolist() == [0, 1, 2, 3, 8, 9]
    assert len(local.input_ids) == 16 and not local.input_ids[~local.real_mask].any()
    q = torch.zeros(1, 16, 2, 8)
    with pytest.raises(thdpack.ThdpackError, match="no batch dimension"):
        local.attend(q, q, q)


def test_a_wrong_kind_of_argument_gets_the_remedy(make_dataset):
    path, cp = make_dataset([[1, 2]], pack_size=4), thdpack.ContextParallel("torch", device="cpu")
    with pytest.raises(thdpack.ThdpackError, match=r"group is 2\. Give the process group"):
        thdpack.ContextParallel("torch", 2)
    with pytest.raises(thdpack.ThdpackError, match=r"Give it loader\.blend"):
        cp.check(path)
    with (
        thdpack.load(path, global_batch=1) as loader,
        pytest.raises(thdpack.ThdpackError, match=r"not a Step\. Give it each of step\.batches"),
    ):
        cp.split(next(loader))


def test_a_batch_that_has_left_the_cpu_is_refused():
    with pytest.raises(thdpack.ThdpackError, match="Leave it on the CPU"):
        thdpack.ContextParallel("torch").split(batch_of([5], pack_size=8).to("meta"))
