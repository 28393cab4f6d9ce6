"""Workers and exact resume with torchdata: python stateful_dataloader.py DATASET"""

import sys

from torchdata.stateful_dataloader import StatefulDataLoader

from thdpack.train.adapters.pytorch import StepDataset


def make_loader(path):
    steps = StepDataset(path, global_batch=2, dp_rank=0, dp_size=1, epochs=2)
    return StatefulDataLoader(steps, batch_size=None, num_workers=2)


def main(path):
    loader = make_loader(path)
    for step in loader:
        print(f"step {step.number}: packs {[batch.pack for batch in step.batches]}")
        state = loader.state_dict()  # save this with the checkpoint
        break

    loader = make_loader(path)
    loader.load_state_dict(state)
    for step in loader:
        print(f"step {step.number}: packs {[batch.pack for batch in step.batches]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
