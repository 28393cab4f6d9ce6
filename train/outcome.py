"""How a run ended. The launching process reads this without importing torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Outcome:
    rank: int
    step: int
    steps: int
    last: dict[str, Any] | None  # the last step's metrics; None if no step was left to take
    checkpoint: Path | None
    model: Path | None

    @property
    def finished(self) -> bool:
        return self.step == self.steps

    def describe(self) -> str:
        if not self.finished:
            stop = f"Stopped by SIGTERM after step {self.step} of {self.steps}."
            if self.checkpoint is None:
                return f"{stop} Nothing was saved, since there is no --out."
            return f"{stop} Saved {self.checkpoint}; pass --resume to continue."
        if self.last is None:
            text = f"All {self.steps} step(s) were already taken."
        else:
            text = f"Trained {self.steps} step(s). Last loss: {self.last['loss']:.4f}."
            if "eval_loss" in self.last:
                text += f" Evaluation loss: {self.last['eval_loss']:.4f}."
        return f"{text} The model is in {self.model}" if self.model else text
