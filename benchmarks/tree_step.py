"""Time an epoch on trees against an epoch on whole documents, on one GPU.

    python benchmarks/tree_step.py --work /scratch/trees --data tau_bench_airline.jsonl.gz

With --data it first builds the packs in --work, with TRL's qwen2_5 template. Without, it takes
those that --build-only left there, and needs no network.

Each contender warms up on packs of another seed, and is then timed on exactly one epoch, so all
train on the same targets. They share one process, so the layers compile only once. A slowest step
far above the median means that a kernel was built during the epoch: then run it again.
"""

import gc
import importlib.util
import json
import statistics
from pathlib import Path

import click
from step import JOBS, WARM_UP, read_steps

import thdpack

TARGET = 1.6
LAYOUTS = {"whole": {"backend": "te"}, "trees": {"backend": "magi", "share_prefixes": True}}


def build(data, work, tokenizer, pack_size):
    trl = Path(importlib.util.find_spec("trl").origin).parent
    reading = {"tokenizer": tokenizer, "chat_template": str(trl / "chat_templates/qwen2_5.jinja")}
    for name, layout in LAYOUTS.items():
        settings = {"pack_size": pack_size, "overwrite": True, "workers": 1, "quiet": True} | layout
        dataset = thdpack.build(data, out=work / name, **reading, **settings)
        thdpack.build(dataset, out=work / f"{name}-warm-up", seed=1, **settings)
        print(f"{name}: {len(dataset)} packs", flush=True)


def time_epoch(work, name, backend, **settings):
    """The metrics of each step of one epoch, after the warm-up."""
    import torch

    from thdpack.train.options import TrainOptions
    from thdpack.train.trainer import train

    dataset, blend = thdpack.open(work / name), work / f"{name}.yaml"
    stages = [{"steps": WARM_UP, "datasets": {f"{name}-warm-up": 1}}, {"datasets": {name: 1}}]
    blend.write_text(json.dumps({"stages": stages}))
    metrics = work / f"{name}-{backend}.jsonl"
    run = {"steps": WARM_UP + len(dataset), "global_batch": 1, "metrics": metrics, "quiet": True}
    gc.collect()  # the model of the contender before
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    train(TrainOptions(dataset=str(blend), backend=backend, **run, **settings))
    steps = read_steps(metrics)[WARM_UP:]
    if sum(step["target_tokens"] for step in steps) != dataset.manifest.totals.targets:
        raise click.ClickException(f"The timed steps on {name} were not one epoch.")
    return steps


def compare(work, backends, **settings):
    print(
        f"{'':<14}{'packs':>6}{'targets':>10}{'seconds':>9}{'targets/s':>11}{'median ms':>11}"
        f"{'slowest ms':>12}{'peak GiB':>10}"
    )
    rates, counts = [], set()
    for name, backend in [*(("whole", backend) for backend in backends), ("trees", backends[-1])]:
        steps = time_epoch(work, name, backend, **settings)
        targets = sum(step["target_tokens"] for step in steps)
        seconds = [step["step_seconds"] for step in steps]
        rates.append(targets / sum(seconds))
        counts.add(targets)
        print(
            f"{name:<7}{backend:<7}{len(steps):>6}{targets:>10,}{sum(seconds):>9.2f}"
            f"{rates[-1]:>11,.0f}{1000 * statistics.median(seconds):>11.1f}"
            f"{1000 * max(seconds):>12.1f}{steps[-1]['peak_memory_bytes'] / 2**30:>10.1f}",
            flush=True,
        )
    if len(counts) > 1:
        raise click.ClickException("The datasets hold different targets. Build them with --data.")
    print(
        f"Trees train {rates[-1] / max(rates[:-1]):.3f} times the targets a second of whole "
        f"documents on the faster backend. The target is {TARGET}."
    )


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), required=True, help="For the packs.")
@click.option("--data", type=click.Path(exists=True), help="Conversations to build them from.")
@click.option("--build-only", is_flag=True, help="Stop once they are built.")
@click.option("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--pack-size", default=32768, show_default=True)
@click.option("--model", help="A config.json. [default: Qwen3-0.6B's shape]")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    default=["te", "magi"],
    help="For whole documents. The last one also takes the trees. [default: te, magi]",
)
@click.option("--activation-checkpointing", is_flag=True, help="For a GPU with under 80 GB.")
def main(work, data, build_only, tokenizer, pack_size, model, backends, activation_checkpointing):
    if data:
        build(data, work, tokenizer, pack_size)
    elif not all((work / name).is_dir() for name in LAYOUTS):
        raise click.UsageError(f"{work} holds no packs. Give --data.")
    if build_only:
        return
    from thdpack.train.distributed.mesh import join_ranks

    if model is None:
        (work / "config.json").write_text(json.dumps(JOBS["0.6B"].config))
    with join_ranks():
        model = model or str(work / "config.json")
        compare(work, backends, model=model, activation_checkpointing=activation_checkpointing)


if __name__ == "__main__":
    main()
