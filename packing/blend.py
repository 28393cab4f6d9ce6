"""An open blend: packed datasets, and the weights with which each stage draws on them."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from thdpack.packing.blend_file import Entry, WrittenStage, is_blend, read_stages
from thdpack.packing.cache import DEFAULT_CACHE_BYTES, CachedDataset
from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError, printable
from thdpack.packing.format.manifest import TokenizerRecord
from thdpack.packing.storage import Location
from thdpack.packing.tokenizer_identity import has_tokenizer

__all__ = ["Blend", "BlendSource", "Stage", "is_blend"]

BlendSource: TypeAlias = "str | os.PathLike[str] | Location | Dataset | Mapping[str, Any] | Blend"

_MANIFESTS_AT_ONCE = 16  # from object stores


@dataclass(frozen=True, kw_only=True)
class Stage:
    steps: int | None  # None only in a last stage
    global_batch: int | None  # None for the run's
    weights: dict[int, Fraction]  # by the dataset's number; above 0, and 1 in sum


class Blend:
    """A blend from its file or its dict, or the blend of one dataset. Only manifests are read.

    A dataset is known by its fingerprint, wherever it lies and however its path is spelled.
    `datasets` and `names` list each once, in the order in which the stages first name them.
    """

    def __init__(
        self,
        source: "str | os.PathLike[str] | Location | Dataset | Mapping[str, Any]",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        if isinstance(source, Dataset):
            source = source.location
        if not isinstance(source, str | os.PathLike | Location | Mapping):
            raise ThdpackError(
                f"The data is given as {type(source).__name__}. Give a dataset, its folder or a "
                'blend, such as {"stages": [{"datasets": {"web": 3, "code": 1}}]}.'
            )
        given = source if isinstance(source, Mapping) else Location(source)
        self.name = "the blend" if isinstance(given, Mapping) else str(given)
        self.is_dataset = not is_blend(given)
        self.datasets: list[CachedDataset] = []
        self.names: list[str] = []
        self._cache = cache_dir, cache_bytes
        if self.is_dataset and isinstance(given, Location):
            self.datasets, self.names = [CachedDataset(given, *self._cache)], [self.name]
            self.stages = [Stage(steps=None, global_batch=None, weights={0: Fraction(1)})]
            return
        written = read_stages(given)
        numbers = self._open([entry for stage in written for entry in stage.entries])
        self.stages = [_stage(stage, numbers) for stage in written]
        self._check_tokenizers()

    def require(
        self, backend: str, cp_size: int = 1, options: Mapping[str, str] | None = None
    ) -> None:
        """As `Dataset.require`, for every dataset. The error names all that must be repacked."""
        faults = []
        for dataset in self.datasets:
            try:
                dataset.require(backend, cp_size, options)
            except ThdpackError as error:
                faults.append(str(error))
        if faults:
            raise ThdpackError("\n".join(dict.fromkeys(faults)))

    def validation(self) -> dict[int, Dataset]:
        """The validation splits of the datasets that have one, by the dataset's number."""
        splits = enumerate(dataset.validation() for dataset in self.datasets)
        return {number: split for number, split in splits if split is not None}

    def _open(self, entries: list[Entry]) -> dict[Location, int]:
        """Open and list the datasets. Returns the number of the one at each location."""

        def open_entry(entry: Entry) -> CachedDataset:
            try:
                if is_blend(entry.location):
                    raise ThdpackError(
                        f"{entry.name} is no packed dataset. Give a dataset's folder."
                    )
                return CachedDataset(entry.location, *self._cache)
            except (ThdpackError, OSError) as error:
                raise ThdpackError(f"{entry.place}: {printable(str(error))}") from None

        first: dict[Location, Entry] = {}
        for entry in entries:
            first.setdefault(entry.location, entry)
        with ThreadPoolExecutor(_MANIFESTS_AT_ONCE) as threads:
            each = map if all(location.is_local for location in first) else threads.map
            opened = list(each(open_entry, first.values()))
        numbers, by_fingerprint = {}, dict[str, int]()
        for entry, dataset in zip(first.values(), opened, strict=True):
            number = by_fingerprint.setdefault(dataset.manifest.fingerprint, len(self.datasets))
            if number == len(self.datasets):
                self.datasets.append(dataset)
                self.names.append(entry.name)
            numbers[entry.location] = number
        return numbers

    def _check_tokenizers(self) -> None:
        """Refuse datasets whose ids mean different things. Each tokenizer is compared once."""
        known: dict[str, tuple[str, CachedDataset, TokenizerRecord]] = {}
        for name, dataset in zip(self.names, self.datasets, strict=True):
            if record := dataset.manifest.tokenizer:
                known.setdefault(record.hash, (name, dataset, record))
        if len(known) < 2:
            return
        (first_name, first, first_record), *others = known.values()
        definition = first.tokenizer_json()
        for name, dataset, record in others:
            if not has_tokenizer(dataset, first_record, definition):
                raise ThdpackError(
                    f"The datasets of {self.name} have different tokenizers: {first_name} was "
                    f"built with {printable(first_record.name)} ({first_record.hash[:8]}), and "
                    f"{name} with {printable(record.name)} ({record.hash[:8]}). Build them with "
                    "one --tokenizer."
                )


def open_blend(
    source: BlendSource, cache_dir: str | os.PathLike[str] | None, cache_bytes: int
) -> Blend:
    """The blend of a source. One that is open already keeps its own cache."""
    return source if isinstance(source, Blend) else Blend(source, cache_dir, cache_bytes)


def _stage(written: WrittenStage, numbers: Mapping[Location, int]) -> Stage:
    entries: dict[int, Entry] = {}
    for entry in written.entries:
        if (other := entries.setdefault(numbers[entry.location], entry)) is not entry:
            raise ThdpackError(
                f"{entry.place}: {other.name} and {entry.name} are the same dataset, since they "
                "have one fingerprint. Keep one of them, with the sum of their weights."
            )
    total = sum(entry.weight for entry in entries.values())
    weights = {number: entry.weight / total for number, entry in entries.items() if entry.weight}
    return Stage(steps=written.steps, global_batch=written.global_batch, weights=weights)
