"""One step's inputs for each of Megatron-Core's CP ranks: python megatron_batches.py DATASET

In training, take the ranks and sizes from `megatron.core.parallel_state` and pass device="cuda".
"""

import sys

import thdpack
from thdpack.train.adapters.megatron import megatron_batch


def main(path):
    with thdpack.load(path, global_batch=2) as loader:
        cp_size = loader.blend.datasets[0].layout.cp_size
        loader.blend.require("te", cp_size)
        step = next(loader)
    for batch in step.batches:
        for cp_rank in range(cp_size):
            inputs = megatron_batch(batch, cp_size=cp_size, cp_rank=cp_rank)
            size, targets = inputs["tokens"].shape[1], int(inputs["loss_mask"].sum())
            print(f"pack {batch.pack}, CP rank {cp_rank}: {size} positions, {targets} targets")


if __name__ == "__main__":
    main(*sys.argv[1:])
