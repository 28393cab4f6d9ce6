"""The document lengths that the GPU benchmarks run on."""

import csv
import json

import numpy as np

WORKLOADS = ("short", "long-tailed")
TABLE_HELP = (
    "MagiAttention's doc_length_distribution.csv, for the long-tailed lengths. "
    "Without it they are log-normal with a median of 560."
)


def draw_lengths(workload, *, tokens, longest, table=None):
    """Seeded lengths that add up to at least `tokens`. A document is cut at `longest`."""
    rng, count = np.random.default_rng(0), tokens // 50 + 1
    if workload == "short":
        lengths = rng.integers(50, 101, count)
    elif table is None:
        lengths = rng.lognormal(np.log(560), 1.4, count).astype(np.int64)
    else:
        with open(table, newline="") as file:
            rows = list(csv.DictReader(file))
        bounds = np.array([json.loads(row["range"]) for row in rows])
        weights = np.array([float(row["number"]) for row in rows])
        low, high = bounds[rng.choice(len(rows), count, p=weights / weights.sum())].T
        lengths = rng.integers(low, high + 1)
    lengths = lengths.clip(2, longest)
    return lengths[: np.searchsorted(lengths.cumsum(), tokens) + 1]
