"""What a resume takes over from its checkpoint, what it refuses, and what it says has changed.

The data and its order are the loader's to compare.
"""

from thdpack.packing.errors import ThdpackError
from thdpack.train.checkpoint.run_folder import RunState
from thdpack.train.metrics import Reporter
from thdpack.train.model import overrides
from thdpack.train.options import Schedule, TrainOptions


def model_overrides(
    options: TrainOptions, saved: RunState | None, reporter: Reporter
) -> overrides.Overrides:
    """`--model-config`, on top of what the run has used so far."""
    given = dict(options.model_config)
    kept = overrides.carried_over(saved.overrides, given) if saved else {}
    if kept:
        reporter.note(f"Keeping the run's {overrides.describe(kept)}")
    return kept | given


def check_resume(options: TrainOptions, saved: RunState, now: RunState, reporter: Reporter) -> None:
    """Compare a checkpoint's state with the one that this run would save at the same step."""
    assert now.steps is not None
    assert now.config is not None
    if saved.architecture != now.architecture:
        changed = f" with {overrides.describe(now.overrides)}" if now.overrides else ""
        raise ThdpackError(
            f"--model {options.model}{changed} has other parameters than the run in {options.out}. "
            "Resume with the model that the run began with, or choose another --out."
        )
    if saved.step > now.steps:
        raise ThdpackError(
            f"The run in {options.out} is at step {saved.step}, past the {now.steps} asked for. "
            f"--steps is the run's total, earlier steps included: give {saved.step} or more."
        )
    if saved.config is None:
        changes = [overrides.describe(now.overrides)] if now.overrides else []
    else:
        changes = overrides.differences(saved.config, now.config)
    if changes:
        reporter.warn(
            f"The model's configuration changes after step {saved.step}: {'; '.join(changes)}."
        )
    if options.eval_first:
        reporter.note(
            "--eval-first is for step 1, so this resume does not begin with an evaluation"
        )
    follows_total = options.schedule == Schedule.COSINE and not options.decay_steps
    if follows_total and saved.steps not in (None, now.steps):
        _warn_of_new_cosine(options, saved, now.steps, reporter)


def _warn_of_new_cosine(
    options: TrainOptions, saved: RunState, steps: int, reporter: Reporter
) -> None:
    assert saved.steps is not None
    if options.warmup_steps < saved.step < steps:
        before = options.learning_rate(saved.step, saved.steps)
        after = options.learning_rate(saved.step + 1, steps)
        reporter.warn(
            f"The run now has {steps} steps instead of {saved.steps}, and the cosine follows that: "
            f"the learning rate goes from {before:.2e} to {after:.2e} at step {saved.step + 1}. "
            "To avoid that, give every part of the run the same --decay-steps."
        )
