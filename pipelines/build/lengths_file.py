"""Read bare document lengths: a JSON list, one a line, `.npy`, or a CSV of `length,count`."""

import io
import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.build.small_files import read_text

_MOST_DOCUMENTS = 1 << 27
_LONGEST = 1 << 31
_FORMS = "Give a JSON list, one integer a line, a .npy file, or a CSV of length,count."
_WHOLE = re.compile(r"\d{1,12}(\.0*)?", re.ASCII)


def read_lengths(location: Location) -> NDArray[np.int64]:
    try:
        if location.name.lower().endswith(".npy"):
            return as_lengths(np.load(io.BytesIO(location.read()), allow_pickle=False))
        text = read_text(location, "lengths file")
        return as_lengths(json.loads(text) if text.lstrip().startswith("[") else _table(text))
    except (ValueError, EOFError, RecursionError) as error:
        if str(location) in str(error):
            raise
        raise ThdpackError(f"{location}: {str(error).rstrip('.')}. {_FORMS}") from None


def as_lengths(values: Any) -> NDArray[np.int64]:
    array = np.asarray(values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iuf":
        raise ThdpackError("The lengths must be a flat list of one or more whole numbers.")
    bad = ~((array >= 0) & (array < _LONGEST) & (array == np.floor(array)))
    if bad.any():
        raise ThdpackError(
            f"Entry {bad.argmax() + 1} is {array[bad.argmax()]}, which is no length."
        )
    return array.astype(np.int64)


def _table(text: str) -> NDArray[np.int64]:
    """Lines before the first number are titles, and the last of them may name the columns."""
    if re.fullmatch(r"[0-9\n]*", text) and not re.search(r"\d{13}", text):
        return np.array(text.split(), dtype=np.int64)
    header: list[str] = []
    rows: list[list[int]] = []
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell.strip("\"' ") for cell in re.split(r"\s*[,;\t|]\s*", line.strip())]
        cells = [cell for cell in (cells if len(cells) > 1 else cells[0].split()) if cell]
        if not cells or cells[0].startswith("#"):
            continue
        if not rows and not re.match(r"[-+]?\.?\d[\d.eE+-]*$", cells[0]):
            header = [cell.lower() for cell in cells]
        elif all(map(_WHOLE.fullmatch, cells)) and len(cells) in (
            [len(rows[0])] if rows else [1, 2]
        ):
            rows.append([int(cell.partition(".")[0]) for cell in cells])
        else:
            raise ValueError(f"line {number} is {line.strip()[:40]!r}")
    table = np.array(rows, dtype=np.int64).reshape(len(rows), len(rows[0]) if rows else 1)
    if table.shape[1] == 1:
        return table[:, 0]
    lengths, counts = table.T[::-1] if header[:1] == ["count"] else table.T
    if counts.sum() > _MOST_DOCUMENTS:
        raise ValueError(f"it counts over {_MOST_DOCUMENTS} documents, so scale the counts down")
    return np.repeat(lengths, counts)
