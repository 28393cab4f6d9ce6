"""One rank's training run: set it up, take the steps, and export the model."""

import copy
import math
import signal
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.run_record import RunRecord, show_command
from thdpack.packing.storage import Location
from thdpack.train import resuming, train_step
from thdpack.train.checkpoint.export import export_model
from thdpack.train.checkpoint.run_folder import RunFolder, RunState
from thdpack.train.checkpoint.sharded import find_checkpoint, load_checkpoint, save_checkpoint
from thdpack.train.context_parallel import ContextParallel
from thdpack.train.data.loader import Loader, Step
from thdpack.train.data_checks import check_against_model, data_warnings
from thdpack.train.distributed.agreement import check_same_settings, check_shared_out
from thdpack.train.distributed.launch import handle_signal
from thdpack.train.distributed.mesh import barrier, device_of, join_ranks, make_mesh
from thdpack.train.evaluation import evaluate
from thdpack.train.metrics import Reporter, Sources, StepMetrics, TrainResult
from thdpack.train.model import initialization, support, weights
from thdpack.train.model.companions import Companions
from thdpack.train.model.packed_model import LocalPack, PackedModel
from thdpack.train.optimizer import AdamW
from thdpack.train.options import AverageBy, Precision, TrainOptions
from thdpack.train.prefetch import Prefetcher
from thdpack.train.preflight import ResolvedOptions, common_settings, count_steps, resolve


def train(options: TrainOptions, resolved: ResolvedOptions | None = None) -> TrainResult:
    """Train as one of the ranks that are already started, or as the only one.

    `resolved` is the result of `resolve(options)`, if the process that launched the ranks has it.
    """
    transformers.logging.disable_progress_bar()
    with join_ranks(options.device) as device, ExitStack() as resources:
        resolved = resolved or resolve(options)
        if dist.get_world_size() > 1:
            check_same_settings(common_settings(options, resolved))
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
        self.loader = resources.enter_context(self._open_loader())
        self.total_steps = count_steps(options, self.loader.schedule)
        self.step = resumed.step if resumed else 0  # the number of steps taken so far
        if resumed:
            self.loader.load_state_dict(resumed.loader)
        for text in data_warnings(resolved, self.loader.schedule, self.step):
            self.reporter.warn(text)
        blend = resolved.blend
        self.sources = Sources(blend.names, blend.datasets, is_dataset=blend.is_dataset)

        self.companions: Companions | None = None  # only the first rank finds them
        self.overrides = resuming.model_overrides(options, resumed, self.reporter)
        self.config = support.read_config(options.model, self.overrides)
        self.model = self._empty_model()
        self.architecture = support.architecture_hash(self.model.causal_lm)
        if resumed:
            resuming.check_resume(options, resumed, self._state(resumed.loader), self.reporter)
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
            if self.options.eval_first and not self.step:
                self.reporter.record({"step": 0} | self._evaluate(), self.total_steps)
            started = time.perf_counter()
            for step, packs in prefetcher:
                if metrics is None:
                    self._record_data()
                self.reporter.announce_stage(self.loader.schedule, step.number)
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

    def _open_loader(self, held_out: Dataset | None = None) -> Loader:
        """The training data, shuffled, or one pass over a held-out dataset in its stored order."""
        options, blend = self.options, self.resolved.blend
        order: dict[str, Any] = {"global_batch": self.global_batch, "seed": options.seed}
        if held_out is None:
            order["balance_window"] = options.balance_window
        else:
            order |= {"global_batch": self.loader.schedule.global_batches[0]}
            order |= {"shuffle": False, "epochs": 1}
        return Loader(
            blend if held_out is None else held_out.location.url,
            dp_rank=self.mesh["dp"].get_local_rank(),
            dp_size=self.mesh["dp"].size(),
            cache_dir=options.cache_dir,
            cache_bytes=options.cache_bytes,
            **order,
        )

    def _empty_model(self) -> PackedModel:
        """The model on the meta device, without weights, and bound to its attention backend."""
        options = self.options
        causal_lm = support.empty_model(copy.deepcopy(self.config))  # which changes its dtype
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
            by_document=options.average_by == AverageBy.DOCUMENT,
        )
        if dist.get_rank() == 0:
            warn = self.reporter.warn
            self.companions = check_against_model(options, self.resolved, model, self.step, warn)
        barrier(self.device)
        context_parallel.start(self.reporter.note)
        return model

    def _describe(self) -> str:
        model, mesh = self.model, self.mesh
        parameters = sum(parameter.numel() for parameter in model.parameters())
        experts = f" with EP {self.options.ep_size}" if model.expert_parallel else ""
        router = model.router and f" Router loss coefficient: {model.router.loss_coefficient}."
        batches = sorted({*self.loader.schedule.global_batches})
        return (
            f"{type(model.causal_lm).__name__}, {parameters:,} parameters, {self.precision} on "
            f"{self.device.type}.{router or ''}\nBackend {self.resolved.backend}, "
            f"{mesh.size()} rank(s) as DP {mesh['dp'].size()} x CP {mesh['cp'].size()}{experts}, "
            f"{self.total_steps} step(s) of {' or '.join(map(str, batches))} pack(s)."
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
            init = initialization.pretrained_init(
                causal_lm, options.model, self.dtype, dequantizer, self.config
            )
        else:
            # A resumed run needs this too, since a checkpoint lacks buffers such as RoPE's.
            self.reporter.note(
                f"Resuming after step {self.step}" if self.step else "Starting from random weights"
            )
            init = initialization.random_init(causal_lm, options.seed, resuming=self.step > 0)
        recompute = options.activation_checkpointing
        weights.init_and_shard(self.model, init, self.mesh, self.dtype, recompute=recompute)

    def _record_data(self) -> None:
        """Write down which packs form the run's steps, for `thdpack show --step`."""
        if self.folder and dist.get_rank() == 0:
            RunRecord.of(self.loader.schedule, self.total_steps).write(Location(self.folder.path))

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
        shares = train_step.accumulate(self.model, step, packs, self.sources.firsts)
        shares["squared_norm"] = self.optimizer.update(lr, self.options.clip_norm)
        totals = train_step.sum_over_ranks(shares)
        times = [time.perf_counter() - started, *prefetcher.take_seconds()]
        seconds, waiting, planning, memory, signalled = train_step.max_over_ranks(
            [*times, train_step.peak_memory_bytes(self.device), self._signalled], self.device
        )
        self._stopping = bool(signalled)
        loss, grad_norm = totals["loss"].item(), totals["squared_norm"].sqrt().item()
        if not math.isfinite(loss + grad_norm):
            show = show_command(self.loader.schedule, self.step, self.options.out)
            raise ThdpackError(
                f"Step {self.step} has loss {loss} and gradient norm {grad_norm}, and was not "
                f"saved. Lower --lr, or add --warmup-steps. To see its documents:\n  {show}"
            )
        counts = {name: getattr(step, name) for name in ("rows", "real_tokens", "target_tokens")}
        return {
            "step": self.step,
            "stage": step.stage + 1,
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
            **self.sources.losses(totals),
            "packs": self.sources.packs(step.packs),
        }

    def _evaluate(self) -> StepMetrics:
        held_out = self.resolved.held_out
        return evaluate(self.model, held_out, self._open_loader, self.options.eval_steps)

    def _state(self, loader: dict[str, Any]) -> RunState:
        return RunState(
            step=self.step,
            steps=self.total_steps,
            global_batch=self.global_batch,
            loader=loader,
            architecture=self.architecture,
            overrides=self.overrides,
            config=self.config.to_json_string(use_diff=False),
        )

    def _save(self, prefetcher: Prefetcher) -> Path | None:
        """Write a checkpoint, if the run has an --out, and return its folder."""
        if self.folder is None:
            return None
        state, keep = self._state(prefetcher.loader_state), self.options.keep_checkpoints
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
