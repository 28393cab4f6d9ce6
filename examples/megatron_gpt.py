"""Train a small Megatron-Core GPT on a packed dataset, with data and context parallelism.

    thdpack build text.jsonl --tokenizer gpt2 --pack-size 4096 --backend te --cp-size 2 --out packed
    torchrun --nproc-per-node 4 megatron_gpt.py packed --cp-size 2

It needs NVIDIA GPUs, Transformer Engine and megatron-core.
"""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import thdpack
from thdpack.train.adapters.megatron import forward_step


def build_model(datasets, experts=None, mtp_layers=None):
    """A Llama-like model in bfloat16, inside Megatron's DDP."""
    config = TransformerConfig(
        num_layers=2,
        hidden_size=512,
        ffn_hidden_size=1024,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=experts,
        moe_aux_loss_coeff=0.01,
        moe_grouped_gemm=False,  # True is faster, where TE and cuBLAS offer it
        mtp_num_layers=mtp_layers,
        bf16=True,
        params_dtype=torch.bfloat16,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        # Together these sum the gradients over all ranks, and divide by the step's targets.
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    layers = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    mtp = mtp_layers and get_gpt_mtp_block_spec(config, layers, use_transformer_engine=True)
    model = GPTModel(
        config,
        layers,
        vocab_size=-(-max(d.manifest.vocab_size for d in datasets) // 128) * 128,
        max_sequence_length=max(d.layout.pack_size for d in datasets),
        position_embedding_type="rope",
        mtp_block_spec=mtp,
    )
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, ddp_config, Float16Module(config, model.cuda()))


def forward_backward(model, batches):
    """Leave the step's gradient in the model, and return its loss summed over all ranks."""
    model.zero_grad_buffer()
    results = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=len(batches[0].input_ids),
        micro_batch_size=1,
    )
    loss, _ = sum(result["lm loss"] for result in results)
    dist.all_reduce(loss, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    return loss.item()


def main(path, cp_size, global_batch, steps, experts=None, mtp_layers=None):
    parallel_state.initialize_model_parallel(context_parallel_size=cp_size)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    with thdpack.load(
        path,
        global_batch=global_batch,
        dp_rank=parallel_state.get_data_parallel_rank(),
        dp_size=parallel_state.get_data_parallel_world_size(),
    ) as loader:
        loader.blend.require("te", cp_size)
        model = build_model(loader.blend.datasets, experts, mtp_layers)
        adam = OptimizerConfig(lr=3e-4, bf16=True, params_dtype=torch.bfloat16)
        optimizer = get_megatron_optimizer(adam, [model])
        for step in itertools.islice(loader, steps):
            optimizer.zero_grad()
            loss = forward_backward(model, step.batches) / max(step.target_tokens, 1)
            _, norm, _ = optimizer.step()
            if dist.get_rank() == 0:
                print(f"step {step.number}: loss {loss:.4f}, gradient norm {float(norm):.4f}")
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small Megatron-Core GPT.")
    parser.add_argument("path", help="a dataset built with --backend te, or a blend of such")
    parser.add_argument("--cp-size", type=int, default=1)
    parser.add_argument("--global-batch", type=int, default=8, help="packs in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--experts", type=int, help="make the model a mixture of experts")
    parser.add_argument("--mtp-layers", type=int, help="add multi-token prediction")
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    main(**vars(arguments))
    dist.destroy_process_group()
