"""A model of your own under context parallelism, without transformers.

torchrun --nproc-per-node 2 own_model.py DATASET [te|magi|torch]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import thdpack


class Decoder(nn.Module):
    """One layer of attention, with four heads of 64 and a sliding window."""

    def __init__(self, vocab_size, positions):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, 256), nn.Embedding(positions, 256)
        self.qkv, self.head = nn.Linear(256, 3 * 256), nn.Linear(256, vocab_size)

    def forward(self, local):
        hidden = self.tokens(local.input_ids) + self.positions(local.position_ids)
        q, k, v = self.qkv(hidden).unflatten(1, (3, 4, 64)).unbind(1)
        return self.head(hidden + local.attend(q, k, v, window=16).flatten(1))


def train(path, backend="torch", steps=3):
    # All ranks share each pack. TE needs this option for a window.
    options = {"cp_comm": "all_gather"} if backend == "te" else {}
    cp = thdpack.ContextParallel(backend, dist.group.WORLD, options=options)
    dataset = thdpack.open(path)
    cp.check(dataset)
    torch.manual_seed(0)
    model = Decoder(dataset.manifest.vocab_size, dataset.layout.pack_size).to(cp.device)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    with thdpack.load(path, global_batch=2) as loader:
        for _ in range(steps):
            step, total = next(loader), torch.zeros((), device=cp.device)
            for batch in step.batches:
                local = cp.split(batch)
                with torch.autocast("cuda", torch.bfloat16, enabled=cp.device.type == "cuda"):
                    logits = parallel(local).float()
                losses = nn.functional.cross_entropy(logits, local.labels, reduction="none")
                loss = losses @ local.weights / max(step.target_tokens, 1)
                (loss * dist.get_world_size()).backward()  # DDP averages, and the shares must add
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step.number}: loss {total:.4f}")
    return model


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    train(*sys.argv[1:])
    dist.destroy_process_group()
