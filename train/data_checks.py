"""What the first rank checks of the data once the model is known, and what it warns of."""

from collections.abc import Callable, Iterator, Sequence

from thdpack.packing.dataset import Dataset
from thdpack.packing.schedule import Schedule
from thdpack.train.model.chat_template import template_warning
from thdpack.train.model.companions import Companions, find_companions
from thdpack.train.model.packed_model import PackedModel
from thdpack.train.model.support import check_fits
from thdpack.train.model.vocabulary import check_tokenizer
from thdpack.train.options import TrainOptions
from thdpack.train.preflight import ResolvedOptions, needless_padding
from thdpack.train.run_data import datasets_after

_MOST_NAMED = 5
_KTO_FIELDS = {"label", "kto_tag"}


def check_against_model(
    options: TrainOptions,
    resolved: ResolvedOptions,
    model: PackedModel,
    step: int,
    warn: Callable[[str], None],
) -> Companions | None:
    """Refuse data after `step` whose ids or lengths do not suit the model on this backend.

    Returns the model's companions, with whose tokenizer the data was compared.
    """
    trained_on = datasets_after(resolved.blend, step)
    datasets = [*trained_on, *resolved.held_out.datasets]
    for dataset in datasets:
        model.context_parallel.check(dataset)
    for text in _first_of({d: check_fits(model.causal_lm.config, d) for d in datasets}):
        warn(text)
    companions = find_companions(options.model, warn)
    if companions is not None:
        check_tokenizer(companions, datasets, warn, allow=options.allow_other_tokenizer)
        if options.out and (other_template := template_warning(companions, trained_on)):
            warn(other_template)
    return companions


def data_warnings(resolved: ResolvedOptions, schedule: Schedule, step: int) -> Iterator[str]:
    """What the run wastes or leaves unused after `step`."""
    datasets, backend = datasets_after(resolved.blend, step), resolved.backend
    yield from _first_of({d: needless_padding(d, backend, resolved.cp_size) for d in datasets})
    yield from _first_of({dataset: _unused_fields(dataset) for dataset in datasets})
    yield from _first_of({dataset: _rated_replies(dataset) for dataset in datasets})
    if names := resolved.held_out.left_out:
        yield (
            f"{backend} at CP size {resolved.cp_size} cannot read the validation split of "
            f"{_listed(names)}, which no step that is left trains on. It is not evaluated on."
        )
    if schedule.order.balance_window > 1 and len(schedule.spans) > 1:
        yield (
            f"--balance-window applies only to the first {schedule.spans[1].start} step(s). "
            "Regrouping a blend's later steps would undo their weights."
        )


def _first_of(warnings: dict[Dataset, str | None]) -> Iterator[str]:
    """Warnings of one kind as one: the first dataset's, and the names of the others."""
    found = [(str(dataset.location), text) for dataset, text in warnings.items() if text]
    if found:
        others = [name for name, _ in found[1:]]
        yield found[0][1] + (f"\nThe like holds for {_listed(others)}." if others else "")


def _unused_fields(dataset: Dataset) -> str | None:
    extras = dataset.manifest.extras
    if not (names := [*extras.document_fields, *extras.token_fields]):
        return None
    return (
        f"{dataset.location} has kept fields, which `thdpack train` does not use: "
        f"{', '.join(names)}. A loop of your own finds them in each batch."
    )


def _rated_replies(dataset: Dataset) -> str | None:
    names = _KTO_FIELDS.intersection(dataset.manifest.extras.document_fields)
    if not names or all(source.kind in ("text", "tokens") for source in dataset.manifest.sources):
        return None
    return (
        f"The replies in {dataset.location} are rated by `{min(names)}`, and this run learns to "
        "imitate the undesirable ones too. To leave those out, build without --keep-fields."
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
