"""Folders written by `save_to_disk` of `datasets`, read without that library."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.sources.listing import Entry, storage_errors


def saved_entries(entries: Mapping[str, Entry]) -> list[Entry] | None:
    """A saved dataset's data files, or a saved DatasetDict's split. None for any other folder.

    The folder may also hold the caches of later `map` calls, which are not its data.
    """
    if "dataset_dict.json" in entries:
        record = entries["dataset_dict.json"]
        remedy = "Name the folder of the split to use."
        names = [train_split(_listed(record, "splits"), record.location, remedy)]
    elif "state.json" in entries and "dataset_info.json" in entries:
        record = entries["state.json"]
        names = _listed(record, "_data_files")
    else:
        return None
    for name in names:
        if name not in entries:
            raise ThdpackError(
                f"{record.location} lists {name!r}, which is not in its folder. "
                "Copy the whole folder again."
            )
    return [entries[name] for name in names]


def train_split(splits: Collection[str], source: object, remedy: str) -> str:
    """`train`. No other split is taken unasked: it might be the test set."""
    if "train" not in splits:
        listed = ", ".join(map(str, splits)) or "none"
        raise ThdpackError(f"{source} has no split named 'train'. Its splits: {listed}. {remedy}")
    return "train"


def _listed(record: Entry, key: str) -> list[str]:
    with storage_errors(record.location):
        data = record.location.read()
    try:
        items: list[Any] = json.loads(data)[key]
        return [str(item["filename"] if isinstance(item, dict) else item) for item in items]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ThdpackError(
            f"{record.location} is damaged: it has no list {key!r}. Save the dataset again."
        ) from None
