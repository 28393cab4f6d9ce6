"""LoRA on a pretrained transformers model, under context parallelism.

torchrun --nproc-per-node 2 peft_lora.py DATASET MODEL OUT [te|magi|torch]
"""

import os
import sys

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import thdpack


def train(path, name, out, backend="torch", steps=3):
    cp = thdpack.ContextParallel(backend, dist.group.WORLD)  # all ranks share each pack
    dtype = torch.bfloat16 if cp.device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(cp.device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    thdpack.bind(model, cp)
    parallel = torch.nn.parallel.DistributedDataParallel(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    with thdpack.load(path, global_batch=2) as loader:
        cp.check(loader.blend)
        for _ in range(steps):
            step, total = next(loader), torch.zeros((), device=cp.device)
            for batch in step.batches:
                local = cp.split(batch)
                logits = parallel(**local.model_inputs).logits[0].float()
                losses = torch.nn.functional.cross_entropy(logits, local.labels, reduction="none")
                loss = losses @ local.weights / max(step.target_tokens, 1)
                (loss * dist.get_world_size()).backward()  # DDP averages, and the shares must add
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step.number}: loss {total:.4f}")
    if dist.get_rank() == 0:
        model.save_pretrained(out)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    train(*sys.argv[1:])
    dist.destroy_process_group()
