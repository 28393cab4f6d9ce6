"""Attention back ends: one module each, with a `create(setup)`, imported only when named."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from thdpack.packing.errors import ThdpackError

if TYPE_CHECKING:
    from thdpack.train.backends.protocol import Backend, BackendSetup

BACKENDS = ("te", "magi", "torch")


def load_backend(name: str, setup: BackendSetup) -> Backend[Any]:
    """Create the named back end, or raise. It is never swapped for another."""
    if name not in BACKENDS:
        raise ThdpackError(f"--backend is {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    backend: Backend[Any] = importlib.import_module(f"{__name__}.{name}").create(setup)
    return backend
