"""Which backends and CP sizes serve a model, in words. No backend's library is needed for that."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from thdpack.packing.layout import BACKENDS
from thdpack.train.backends.limits import Options, extra_needs, obstacle, serving_options
from thdpack.train.delta_rule.kernels import fla_obstacle
from thdpack.train.model.probe import Needs, probe
from thdpack.train.model.support import empty_model, read_config

CP_SIZES = (1, 2, 4, 8, 16, 32, 64)


def examine_model(model: str) -> Needs:
    """The needs of `--model`, of which only config.json is read. Refuses one that cannot train."""
    return probe(empty_model(read_config(model)))


def options_for(needs: Needs, backend: str, cp_size: int) -> Options | None:
    """Options with which the backend serves the model: {} if its defaults do, or else None."""
    if _undivided_heads(needs, cp_size):
        return None
    return serving_options(backend, needs.variants, cp_size)


def describe_model(needs: Needs, cp_sizes: Iterable[int] = CP_SIZES) -> Iterator[str]:
    """Lines that give the model's attention and its limits, and then each backend's verdicts."""
    for variant, count in Counter(map(str, needs.variants)).items():
        yield f"{count} layer(s) with {variant}"
    yield from _describe_delta_layers(needs)
    for limit in needs.limits:
        yield f"Documents of {limit.tokens} tokens at most: {limit.reason}"
    cp_sizes = sorted(set(cp_sizes))
    for backend in BACKENDS:
        sizes: dict[str, list[str]] = {}
        for size in cp_sizes:
            sizes.setdefault(verdict(needs, backend, size), []).append(str(size))
        for said, found in sizes.items():
            yield f"{backend:<7}CP size {', '.join(found)}: {said}"
    if any(variant.window for variant in needs.variants):
        yield "A window that no document exceeds does not count, and needs no option"


def verdict(needs: Needs, backend: str, cp_size: int) -> str:
    """Whether the backend serves the model at this CP size, and on what conditions."""
    options = serving_options(backend, needs.variants, cp_size)
    if options is not None and (heads := _undivided_heads(needs, cp_size)):
        return f"no, since it does not divide the delta rule's {heads} value heads"
    if options is None:
        return f"no, since {_reason(needs, backend)}"
    conditions = [f"--backend-option {key}={value}" for key, value in options.items()]
    conditions += extra_needs(backend, needs.variants)
    return f"yes, with {' and '.join(conditions)}" if conditions else "yes"


def _reason(needs: Needs, backend: str) -> str:
    """Why no options serve. What passes on one rank can fail only by how TE splits the heads."""
    for variant in needs.variants:
        if reason := obstacle(backend, variant, 1):
            return reason
    heads = " and ".join(map(str, sorted({variant.kv_heads for variant in needs.variants})))
    return f"it needs cp_comm=a2a, which cannot split {heads} key head(s) over that many ranks"


def _undivided_heads(needs: Needs, cp_size: int) -> int | None:
    """The value heads of a delta-rule layer that does not allow this CP size, if there is one."""
    layers = (layer for layer in needs.delta_layers if cp_size not in layer.cp_sizes)
    return next((layer.value_heads for layer in layers), None)


def _describe_delta_layers(needs: Needs) -> Iterator[str]:
    for layer, count in Counter(needs.delta_layers).items():
        sizes = ", ".join(map(str, layer.cp_sizes))
        yield f"{count} gated delta-rule layer(s) with {layer}, which allow CP size {sizes}"
    if needs.delta_layers:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if reason := fla_obstacle(device, torch.bfloat16):
            yield f"They run on PyTorch, which is slower, since flash-linear-attention {reason}"
        else:
            yield "They run on flash-linear-attention, if it passes a trial at the start of a run"
        yield "They cannot take the trees of data built with --share-prefixes"
