"""A loop of your own on `thdpack.load`, stopped and resumed: python own_loop.py DATASET_OR_BLEND"""

import sys
from itertools import islice

import torch

import thdpack


def train(loader, model, optimizer, steps):
    for step in islice(loader, steps):
        total = 0.0
        for batch in step.batches:
            targets = batch.targets()  # each document's, also where a tree shares them
            logits, labels = model(batch.input_ids), batch.labels
            losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            loss = losses[targets.positions] @ targets.weights / max(step.target_tokens, 1)
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step.number}: loss {total:.4f}")


def main(path):
    with thdpack.load(path, global_batch=2) as loader:
        vocab_size = max(dataset.manifest.vocab_size for dataset in loader.blend.datasets)
        # A bigram model, which needs no attention and so no boundaries.
        model = torch.nn.Sequential(
            torch.nn.Embedding(vocab_size, 16), torch.nn.Linear(16, vocab_size)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        train(loader, model, optimizer, steps=3)
        state = loader.state_dict()  # save this with the checkpoint

    with thdpack.load(path, global_batch=2) as loader:
        loader.load_state_dict(state)
        train(loader, model, optimizer, steps=3)


if __name__ == "__main__":
    main(*sys.argv[1:])
