"""Direct preference optimization (DPO) on packed preference pairs, under context parallelism.

torchrun --nproc-per-node 2 dpo.py DATASET MODEL REFERENCE OUT [te|magi|torch]
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import thdpack

BETA = 0.1


def pairs_of(batch):
    """[pairs, 2]: the numbers of each pair's chosen and rejected document in the pack."""
    if batch.pack < 0:  # a filler, which comes only with data parallelism
        return torch.empty(0, 2, dtype=torch.int64)
    if batch.groups is None or batch.groups.min() < 0 or (batch.groups.bincount() != 2).any():
        sys.exit(f"Pack {batch.pack} holds more than pairs. Build from chosen and rejected alone.")
    return (2 * batch.groups + batch.members).argsort().view(-1, 2)


def pair_losses(policy, reference, local):
    """One loss for each pair of the pack, the same on every rank."""
    with torch.no_grad():
        before = thdpack.log_probs(reference, local).documents
    ratios = thdpack.log_probs(policy, local).documents - before
    chosen, rejected = ratios[pairs_of(local.batch)].unbind(1)
    return -torch.nn.functional.logsigmoid(BETA * (chosen - rejected))


def train(path, name, reference_name, out, backend="torch", steps=3):
    cp = thdpack.ContextParallel(backend, dist.group.WORLD)  # all ranks share each pack
    model, reference = (AutoModelForCausalLM.from_pretrained(n) for n in (name, reference_name))
    for each in (model, reference):
        thdpack.bind(each.to(cp.device, torch.float32), cp)
    policy = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    with thdpack.load(path, global_batch=2) as loader:
        cp.check(loader.blend)
        for _ in range(steps):
            step, total = next(loader), 0
            pairs = sum(len(pairs_of(batch)) for batch in step.batches)
            for batch in step.batches:
                with torch.autocast("cuda", torch.bfloat16, enabled=cp.device.type == "cuda"):
                    loss = pair_losses(policy, reference, cp.split(batch)).sum() / pairs
                loss.backward()  # every rank has the whole loss, so DDP's average is its gradient
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {step.number}: loss {total:.6f}")
    if dist.get_rank() == 0:
        model.save_pretrained(out)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    train(*sys.argv[1:])
    dist.destroy_process_group()
