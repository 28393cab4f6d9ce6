"""Pack documents once, offline, into THD shards for context-parallel training.

`build` makes a dataset, `plan` compares layouts, `open` reads a dataset, and `load` streams it to a
training loop. There `ContextParallel` splits each pack over ranks, `bind` fits a transformers
model to it, and `log_probs` scores its documents. These names and `thdpack.train.adapters` are the
public API; all else is internal. Each is imported on first use, so that only those for training
need torch.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ContextParallel",
    "Dataset",
    "LayoutCost",
    "Loader",
    "LocalBatch",
    "LogProbs",
    "Pack",
    "Step",
    "ThdpackError",
    "bind",
    "build",
    "load",
    "log_probs",
    "open",
    "plan",
    "te_rows",
]

if TYPE_CHECKING:
    from thdpack.calls import build, open, plan
    from thdpack.packing.dataset import Dataset
    from thdpack.packing.errors import ThdpackError
    from thdpack.packing.pack import Pack, te_rows
    from thdpack.pipelines.driver.compare_layouts import LayoutCost
    from thdpack.train.context_parallel import ContextParallel, LocalBatch
    from thdpack.train.data.batch import Batch
    from thdpack.train.data.loader import Loader, Step
    from thdpack.train.model.binding import bind
    from thdpack.train.model.log_probs import LogProbs, log_probs

    load = Loader

_HOMES = {
    "Batch": "train.data.batch",
    "ContextParallel": "train.context_parallel",
    "Dataset": "packing.dataset",
    "LayoutCost": "pipelines.driver.compare_layouts",
    "Loader": "train.data.loader",
    "LocalBatch": "train.context_parallel",
    "LogProbs": "train.model.log_probs",
    "Pack": "packing.pack",
    "Step": "train.data.loader",
    "ThdpackError": "packing.errors",
    "bind": "train.model.binding",
    "build": "calls",
    "load": "train.data.loader",
    "log_probs": "train.model.log_probs",
    "open": "calls",
    "plan": "calls",
    "te_rows": "packing.pack",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'thdpack' has no attribute {name!r}")
    if _HOMES[name].startswith("train."):
        from thdpack.packing.errors import require

        require("torch", "pip install 'thdpack[train]'")
    module = importlib.import_module(f"thdpack.{_HOMES[name]}")
    return getattr(module, "Loader" if name == "load" else name)


def __dir__() -> list[str]:
    """For completion and `help`, which fetch each name: so only those that can be fetched."""
    has_torch = importlib.util.find_spec("torch") is not None
    usable = (name for name, home in _HOMES.items() if has_torch or not home.startswith("train."))
    return [*usable, *(name for name in globals() if name.startswith("__"))]
