"""One rank's training run: set it up, take the steps, and export the model."""

import math
import signal
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.train import train_step
from thdpack.train.checkpoint.export import export_model
from thdpack.train.checkpoint.run_folder import RunFolder, RunState
from thdpack.train.checkpoint.sharded import find_checkpoint, load_checkpoint, save_checkpoint
from thdpack.train.context_parallel import ContextParallel
from thdpack.train.data.loader import Loader, Step
from thdpack.train.distributed.agreement import check_same_settings, check_shared_out
from thdpack.train.distributed.launch import handle_signal
from thdpack.train.distributed.mesh import barrier, device_of, join_ranks, make_mesh
from thdpack.train.metrics import Reporter, StepMetrics, TrainResult
from thdpack.train.model import initialization, support, weights
from thdpack.train.model.companions import Companions, find_companions
from thdpack.train.model.packed_model import LocalPack, PackedModel
from thdpack.train.model.vocabulary import check_tokenizer
from thdpack.train.optimizer import AdamW
from thdpack.train.options import Precision, TrainOptions
from thdpack.train.prefetch import Prefetcher
from thdpack.train.preflight import ResolvedOptions, common_settings, needless_padding, resolve


def train(options: TrainOptions, resolved: ResolvedOptions | None = None) -> TrainResult:
    """Train as one of the ranks that are already started, or as the only one.

    `resolved` is the result of `resolve(options)`, if the process that launched the ranks has it.
    """
    transformers.logging.disable_progress_bar()
    with join_ranks(options.device) as device, ExitStack() as resources:
        resolved = resolved or resolve(options)
        if dist.get_world_size() > 1:
            check_same_settings(common_settings(options))
            if options.out is not None:
                check_shared_out(options.out)
        return Trainer(options, resolved, make_mesh(device, resolved.cp_size), resources).run()


class Trainer:
    """The data, the model and the optimizer of one rank, and the loop that drives them."""

    def __init__(
        self,
        options: TrainOptions,
        resolved: ResolvedOptions,
        mesh: DeviceMesh,
        resources: ExitStack,
    ) -> None:
        """Set the run up. Every cheap check comes before the weights are loaded."""
        self.options, self.resolved, self.mesh = options, resolved, mesh
        self.device = device_of(mesh)
        on_gpu = self.device.type == "cuda"
        self.precision = options.dtype or (Precision.BFLOAT16 if on_gpu else Precision.FLOAT32)
        self.dtype: torch.dtype = getattr(torch, self.precision)
        self.compiled = on_gpu if options.compile is None else options.compile
        self.reporter = resources.enter_context(closing(Reporter(options, dist.get_rank())))
        self.folder = RunFolder(options.out) if options.out else None
        resumed = find_checkpoint(self.folder, self.reporter.warn) if self.folder else None

        default_batch = resumed.global_batch if resumed else mesh["dp"].size()
        self.global_batch = options.global_batch or default_batch
        self.loader = resources.enter_context(self._open_loader(options.dataset, training=True))
        self.total_steps = options.steps or (options.epochs or 1) * self.loader.steps_per_epoch
        self.step = resumed.step if resumed else 0  # the number of steps taken so far
        if resumed:
            self.loader.load_state_dict(resumed.loader)
        if warning := needless_padding(self.loader.dataset, resolved.backend, resolved.cp_size):
            self.reporter.warn(warning)

        self.companions: Companions | None = None  # only the first rank finds them
        self.config = support.read_config(options.model)
        self.model = self._empty_model()
        self.architecture = support.architecture_hash(self.model.causal_lm)
        if resumed:
            self._check_resume(resumed)
        elif options.resume:
            self.reporter.warn(
                f"{options.out} has no checkpoint to resume from. Starting at step 1."
            )
        self.reporter.note(self._describe())
        self.reporter.open(self.step)

        self._load_weights()
        if self.compiled:
            self.reporter.note("The first step compiles the model; --no-compile skips that")
        self.optimizer = AdamW(self.model.train(), options.weight_decay)
        if self.folder and resumed:
            load_checkpoint(self.folder.checkpoint(self.step), self.model.causal_lm, self.optimizer)
        self._signalled = False  # this rank has received SIGTERM
        self._stopping = False  # all ranks know that one of them has

    def run(self) -> TrainResult:
        """Take the steps that remain. On SIGTERM, finish the current step, save it and stop."""
        prefetcher = Prefetcher(self.loader, self.model.prepare, self.total_steps - self.step)
        metrics = checkpoint = None
        with handle_signal(signal.SIGTERM, self._note_signal):
            started = time.perf_counter()
            for step, packs in prefetcher:
                metrics = self._take_step(step, packs, prefetcher, started)
                if self._is_due(self.options.eval_every) and not self._stopping:
                    metrics |= self._evaluate()
                self.reporter.record(metrics, self.total_steps)
                if self._is_due(self.options.save_every) or self._stopping:
                    checkpoint = self._save(prefetcher)
                if self._stopping:
                    break
                started = time.perf_counter()
        return TrainResult(
            rank=dist.get_rank(),
            step=self.step,
            steps=self.total_steps,
            last=metrics,
            checkpoint=checkpoint,
            model=self._export() if self.step == self.total_steps else None,
        )

    def _open_loader(self, path: str, *, training: bool) -> Loader:
        """The training data, shuffled and without end, or one pass over other data in its order."""
        options = self.options
        return Loader(
            path,
            global_batch=self.global_batch,
            dp_rank=self.mesh["dp"].get_local_rank(),
            dp_size=self.mesh["dp"].size(),
            seed=options.seed,
            shuffle=training,
            epochs=None if training else 1,
            balance_window=options.balance_window if training else 1,
            cache_dir=options.cache_dir,
            cache_bytes=options.cache_bytes,
        )

    def _empty_model(self) -> PackedModel:
        """The model on the meta device, without weights, and bound to its attention backend."""
        options = self.options
        causal_lm = support.empty_model(self.config)
        context_parallel = ContextParallel(
            self.resolved.backend,
            self.mesh.get_group("cp"),
            device=self.device,
            dtype=self.dtype,
            options=options.backend_options,
            static_shapes=self.compiled,
        )
        model = PackedModel(
            causal_lm,
            context_parallel,
            router=support.find_router(causal_lm, options.router_loss_coef),
            loss_chunk=options.loss_chunk,
            ep_size=options.ep_size,
            compiled=self.compiled,
        )
        if dist.get_rank() == 0:
            self._check_data(model)
        barrier(self.device)
        context_parallel.start(self.reporter.note)
        return model

    def _check_data(self, model: PackedModel) -> None:
        """Refuse data whose ids or lengths do not suit the model, or the model on this backend."""
        options, warn = self.options, self.reporter.warn
        datasets: list[Dataset] = [self.loader.dataset]
        if self.resolved.eval_dataset:
            datasets.append(Dataset(self.resolved.eval_dataset))
        for dataset in datasets:
            model.context_parallel.check(dataset)
            if warning := support.check_fits(model.causal_lm.config, dataset):
                warn(warning)
        self.companions = find_companions(options.model, warn)
        if self.companions is not None:
            check_tokenizer(self.companions, datasets, warn, allow=options.allow_other_tokenizer)

    def _check_resume(self, resumed: RunState) -> None:
        options = self.options
        if resumed.architecture != self.architecture:
            raise ThdpackError(
                f"--model {options.model} has other parameters than the run in {options.out}. "
                "Resume with the model that the run began with, or choose another --out."
            )
        if resumed.step > self.total_steps:
            raise ThdpackError(
                f"The run in {options.out} is at step {resumed.step}, past the {self.total_steps} "
                "asked for. --steps is the run's total, earlier steps included: "
                f"give {resumed.step} or more."
            )

    def _describe(self) -> str:
        model, mesh = self.model, self.mesh
        parameters = sum(parameter.numel() for parameter in model.parameters())
        experts = f" with EP {self.options.ep_size}" if model.expert_parallel else ""
        router = model.router and f" Router loss coefficient: {model.router.loss_coefficient}."
        return (
            f"{type(model.causal_lm).__name__}, {parameters:,} parameters, {self.precision} on "
            f"{self.device.type}.{router or ''}\nBackend {self.resolved.backend}, "
            f"{mesh.size()} rank(s) as DP {mesh['dp'].size()} x CP {mesh['cp'].size()}{experts}, "
            f"{self.total_steps} step(s) of {self.global_batch} pack(s)."
        )

    def _load_weights(self) -> None:
        """Give the model pretrained or random weights, which only rank 0 makes, and shard it."""
        options, causal_lm = self.options, self.model.causal_lm
        if dist.get_rank() != 0:
            init = None
        elif not self.step and initialization.has_weights(options.model):
            dequantizer = support.dequantizer(self.config)
            expanded = ", to train and save them unquantized" if dequantizer else ""
            self.reporter.note(f"Reading the weights of {options.model}{expanded}")
            init = initialization.pretrained_init(causal_lm, options.model, self.dtype, dequantizer)
        else:
            # A resumed run needs this too, since a checkpoint lacks buffers such as RoPE's.
            self.reporter.note(
                f"Resuming after step {self.step}" if self.step else "Starting from random weights"
            )
            init = initialization.random_init(causal_lm, options.seed, resuming=self.step > 0)
        recompute = options.activation_checkpointing
        weights.init_and_shard(self.model, init, self.mesh, self.dtype, recompute=recompute)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _is_due(self, period: int | None) -> bool:
        """Whether something that happens every `period` steps, and after the last, happens now."""
        return self.step == self.total_steps or (period is not None and self.step % period == 0)

    def _take_step(
        self, step: Step, packs: Iterable[LocalPack], prefetcher: Prefetcher, started: float
    ) -> StepMetrics:
        self.step += 1
        lr = self.options.learning_rate(self.step, self.total_steps)
        # With this seed, dropout differs between ranks and is the same after a resume.
        torch.manual_seed(hash((self.options.seed, self.step, dist.get_rank())))
        shares = train_step.accumulate(self.model, step, packs)
        shares["squared_norm"] = self.optimizer.update(lr, self.options.clip_norm)
        totals = train_step.sum_over_ranks(shares)
        times = [time.perf_counter() - started, *prefetcher.take_seconds()]
        seconds, waiting, planning, memory, signalled = train_step.max_over_ranks(
            [*times, train_step.peak_memory_bytes(self.device), self._signalled], self.device
        )
        self._stopping = bool(signalled)
        loss, grad_norm = totals["loss"].item(), totals["squared_norm"].sqrt().item()
        if not math.isfinite(loss + grad_norm):
            raise ThdpackError(
                f"Step {self.step} has loss {loss} and gradient norm {grad_norm}, and was not "
                "saved. Lower --lr, or add --warmup-steps."
            )
        counts = {name: getattr(step, name) for name in ("rows", "real_tokens", "target_tokens")}
        return {
            "step": self.step,
            "epoch": step.epoch,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": lr,
            **counts,
            **{f"{name}_per_second": count / seconds for name, count in counts.items()},
            "model_flops_per_second": totals["flops"].item() / seconds,
            "step_seconds": seconds,
            "data_wait_seconds": waiting,
            "plan_seconds": planning,
            "peak_memory_bytes": int(memory),
            **train_step.router_metrics(totals),
        }

    def _evaluate(self) -> StepMetrics:
        if self.resolved.eval_dataset is None:
            return {}
        with self._open_loader(self.resolved.eval_dataset, training=False) as loader:
            steps = min(loader.steps_per_epoch, self.options.eval_steps or loader.steps_per_epoch)
            prefetcher = Prefetcher(loader, self.model.prepare, steps)
            return train_step.evaluate(self.model, prefetcher, self.device)

    def _save(self, prefetcher: Prefetcher) -> Path | None:
        """Write a checkpoint, if the run has an --out, and return its folder."""
        if self.folder is None:
            return None
        state = RunState(
            step=self.step,
            global_batch=self.global_batch,
            loader=prefetcher.loader_state,
            architecture=self.architecture,
        )
        keep = self.options.keep_checkpoints
        save_checkpoint(self.folder, self.model.causal_lm, self.optimizer, state, self.device, keep)
        checkpoint = self.folder.checkpoint(self.step)
        self.reporter.note(f"Saved {checkpoint}")
        return checkpoint

    def _export(self) -> Path | None:
        """Write the final model, if the run has an --out, and return its folder."""
        if self.folder is None:
            return None
        export_model(self.folder, self.model.causal_lm, self.companions, self.device, self.dtype)
        return self.folder.path
