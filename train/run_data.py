"""The datasets of a run: which backend reads them, what is refused, and what is evaluated on.

Only manifests and tokenizers are read. This module does not import torch.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from thdpack.packing.blend import Blend
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.train.model.vocabulary import GO_ON, disagreement, tokens_of
from thdpack.train.options import TrainOptions


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """The datasets to evaluate on. A validation split has the name of its dataset."""

    datasets: list[Dataset]
    names: list[str]
    is_dataset: bool  # they do not come from a blend
    left_out: list[str] = field(default_factory=list)  # splits that the backend cannot read


def datasets_after(blend: Blend, steps: int) -> list[Dataset]:
    """The datasets of the stages that have steps left after so many, or else of the last stage.

    The others need not suit a resume, which may well have a larger CP size for longer packs.
    """
    ends = itertools.accumulate(stage.steps or 0 for stage in blend.stages)
    stages = [stage for stage, end in zip(blend.stages, ends, strict=True) if end > steps]
    numbers = {number for stage in (*stages, blend.stages[-1]) for number in stage.weights}
    return [blend.datasets[number] for number in sorted(numbers)]


def choose_layout(options: TrainOptions, datasets: Sequence[Dataset]) -> tuple[str, int]:
    """The backend and CP size: among those that the data was built for, a pair that reads it all.

    Those of the longest packs are tried first, since those packs need the most ranks.
    """
    layouts = sorted((d.layout for d in datasets), key=lambda at: (-at.pack_size, -at.cp_size))
    backends = dict.fromkeys(options.backend or layout.backend for layout in layouts)
    sizes = dict.fromkeys(options.cp_size or layout.cp_size for layout in layouts)
    pairs = [(backend, size) for size in sizes for backend in backends]
    readable = (pair for pair in pairs if not any(_obstacle(d, *pair, options) for d in datasets))
    return next(readable, pairs[0])


def check_trainable(
    datasets: Iterable[Dataset], backend: str, cp_size: int, options: TrainOptions
) -> None:
    """Refuse preference pairs, and packs that the backend cannot read. Each dataset is named."""
    faults = (_pairs(d) or _obstacle(d, backend, cp_size, options) for d in datasets)
    if message := "\n".join(filter(None, faults)):
        raise ThdpackError(message)


def find_held_out(
    options: TrainOptions, blend: Blend, unread: Sequence[Dataset], backend: str, cp_size: int
) -> HeldOut:
    """The datasets of --eval, or else the validation splits."""
    if options.eval_dataset is not None:
        given = Blend(options.eval_dataset, options.cache_dir, options.cache_bytes)
        check_trainable(given.datasets, backend, cp_size, options)
        if not options.allow_other_tokenizer:
            _check_same_tokens(given, blend)
        return HeldOut(datasets=[*given.datasets], names=given.names, is_dataset=given.is_dataset)
    splits = blend.validation()
    left_out = [
        number
        for number, split in splits.items()
        if blend.datasets[number] not in unread and _obstacle(split, backend, cp_size, options)
    ]
    splits = {number: split for number, split in splits.items() if number not in left_out}
    check_trainable(splits.values(), backend, cp_size, options)
    asked = options.eval_every or options.eval_steps or options.eval_first
    if asked and not splits and not left_out:
        raise ThdpackError(
            "--eval-first, --eval-every and --eval-steps need data to evaluate on, and "
            f"{blend.name} has no validation split. Name a dataset with --eval."
        )
    return HeldOut(
        datasets=[*splits.values()],
        names=[blend.names[number] for number in splits],
        is_dataset=blend.is_dataset,
        left_out=[blend.names[number] for number in left_out],
    )


def _pairs(dataset: Dataset) -> str | None:
    if not dataset.manifest.extras.groups:
        return None
    sources = (source for source in dataset.manifest.sources if source.kind == "preference")
    advice = (re.search(r"To train on the chosen side alone.*", s.description) for s in sources)
    alone = next((found[0] for found in advice if found), "Build the chosen side alone to use it")
    return (
        f"{dataset.location} holds preference pairs, and `thdpack train` would learn the rejected "
        f"replies too. For DPO, use examples/dpo.py. {alone.rstrip('.')}, in a new build."
    )


def _obstacle(dataset: Dataset, backend: str, cp_size: int, options: TrainOptions) -> str | None:
    try:
        dataset.require(backend, cp_size, options.backend_options)
    except ThdpackError as error:
        return str(error)
    return None


def _check_same_tokens(held_out: Blend, trained: Blend) -> None:
    """The datasets of one blend have one tokenizer, so one of each is compared."""
    theirs, ours = (
        next(((d, record) for d in blend.datasets if (record := d.manifest.tokenizer)), None)
        for blend in (held_out, trained)
    )
    if not ours or not theirs or ours[1].hash == theirs[1].hash:
        return
    if difference := disagreement(tokens_of(theirs[0]), tokens_of(ours[0])):
        raise ThdpackError(
            f"--eval {theirs[0].location} was made with the tokenizer {theirs[1].name}, and the "
            f"training data with another ({ours[1].name}): {difference}. Build both with the same "
            f"--tokenizer. {GO_ON}"
        )
