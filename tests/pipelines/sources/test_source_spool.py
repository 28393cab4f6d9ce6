import datetime
import math
from decimal import Decimal

import numpy as np
import pytest
from source_samples import CODECS, parts_of, save

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.rows import Opaque
from thdpack.pipelines.sources import as_batches, limits, lines_before, read_part, write_spool


def through_spool(rows, folder):
    parts = write_spool(as_batches(rows), Location(folder), 1 << 20)
    return [row for part in parts for batch in read_part(part) for row in batch.rows]


def test_chunks_keep_rows_errors_and_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 100)
    lines = ["oops" if n % 9 == 8 else "" if n % 5 == 4 else f'{{"n": {n}}}' for n in range(99)]
    (whole,) = parts_of(save(tmp_path / "a.jsonl.gz", CODECS["gz"]("\n".join(lines).encode())))
    parts = write_spool(read_part(whole), Location(tmp_path / "spool"), 200)
    assert len(parts) > 2
    found = {
        lines_before(part) + line: row if isinstance(row, dict) else row.reason
        for part in parts
        for batch in read_part(part)
        for line, row in zip(batch.lines, batch.rows, strict=True)
    }
    expected = {
        n + 1: "invalid_json" if t == "oops" else {"n": n} for n, t in enumerate(lines) if t
    }
    assert found == expected


def test_values_that_json_would_change_come_back(tmp_path):
    odd = {"text": "ok\ud800", "big": -(10**30), "raw": b"\xff", "inf": math.inf, 1: [None]}
    odd["reward"] = Decimal("0.10")
    arrays = {"ids": np.array([1, 70000], "int32"), "mask": np.array([True]), "n": np.int64(3)}
    rows = through_spool([odd, arrays, {"day": datetime.date.min}], tmp_path)
    assert rows[0] == odd
    assert rows[1]["ids"].tolist() == [1, 70000] and rows[1]["ids"].dtype == "int32"
    assert rows[1]["mask"].dtype == bool and rows[1]["n"] == 3
    assert rows[2] == {"day": Opaque("date")}


def test_what_is_no_row_becomes_an_error(tmp_path):
    loop = {}
    loop["self"] = loop
    first, second, last = through_spool([7, loop, {"text": "a"}], tmp_path)
    assert (first.reason, second.reason, last) == ("not_an_object", "too_deep", {"text": "a"})


def test_stamps_follow_the_content(tmp_path):
    def stamp(text, folder):
        (part,) = write_spool(as_batches([{"text": text}]), Location(tmp_path / folder), 100)
        return part.file.stamp

    assert stamp("a", "one") == stamp("a", "two") != stamp("b", "one")
    assert write_spool([], Location(tmp_path), 100) == []


def test_a_damaged_chunk_is_refused(tmp_path):
    (part,) = write_spool(as_batches([{"text": "abc"}]), Location(tmp_path), 100)
    part.file.location.write(part.file.location.read().replace(b"abc", b"abd"))
    with pytest.raises(ThdpackError, match="damaged"):
        list(read_part(part))
