"""What `thdpack inspect` reports of a blend: what each stage takes from each dataset.

Only manifests are read. Packs and epochs are exact, and tokens are those of so many average packs.
"""

import html
import io
from typing import Any

from rich.console import Console

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError
from thdpack.packing.schedule import Schedule
from thdpack.pipelines.reports.overview import print_table
from thdpack.pipelines.reports.summary import Summary
from thdpack.pipelines.reports.tables import TextTable
from thdpack.pipelines.reports.terminal import plain
from thdpack.pipelines.wording import percent, plural

_TAKEN = ("Packs", "Tokens", "Token\nshare", "Targets", "Epochs")
_PAGE_WIDTH = 200


def summarize_blend(schedule: Schedule, steps: int | None) -> Summary:
    """The figures of a run of so many steps, or else of the blend's own length."""
    blend = schedule.blend
    if steps and schedule.steps and steps > schedule.steps:
        raise ThdpackError(f"--steps is {steps}, but {blend.name} ends after {schedule.steps}.")
    steps = steps or schedule.steps_per_epoch
    edges = [*(min(start, steps) for start in schedule.starts), steps]
    taken = [schedule.taken(edge).tolist() for edge in edges]
    stages: list[Summary] = []
    for number, stage in enumerate(blend.stages):
        before, after = taken[number : number + 2]
        datasets: list[Summary] = [
            {"name": blend.names[n], "weight": float(weight)}
            | _taken(blend.datasets[n], after[n] - before[n])
            | {"epochs_so_far": after[n] / len(blend.datasets[n])}
            for n, weight in stage.weights.items()
        ]
        stages.append(
            {
                "first_step": schedule.starts[number] + 1,
                "steps": edges[number + 1] - edges[number],
                "global_batch": schedule.global_batches[number],
                "tokens": sum(each["tokens"] for each in datasets),
                "datasets": datasets,
            }
        )
    datasets = [
        {"name": name} | _stored(dataset) | _taken(dataset, packs)
        for name, dataset, packs in zip(blend.names, blend.datasets, taken[-1], strict=True)
    ]
    return {
        "path": blend.name,
        "steps": steps,
        "tokens": sum(each["tokens"] for each in datasets),
        "stages": stages,
        "datasets": datasets,
    }


def print_blend(console: Console, summary: Summary) -> None:
    def heading(text: str) -> None:
        console.print(plain(text, "bold"), soft_wrap=True)

    stages, datasets = summary["stages"], summary["datasets"]
    heading(
        f"{summary['path']}: {plural(len(datasets), 'dataset')}, {plural(len(stages), 'stage')}, "
        f"{plural(summary['steps'], 'step')}"
    )
    rows = [
        (
            *(each["name"], f"{each['backend']}, CP {each['cp_size']}"),
            *(f"{each[key]:,}" for key in ("pack_size", "stored_packs", "stored_tokens")),
        )
        for each in datasets
    ]
    header = ("Dataset", "Built for", "Pack size", "Packs", "Tokens")
    print_table(console, TextTable(header=header, rows=[*rows]))
    for number, stage in enumerate(stages, 1):
        console.print()
        heading(
            f"Stage {number}: {plural(stage['steps'], 'step')} of "
            f"{plural(stage['global_batch'], 'pack')} from step {stage['first_step']:,}, "
            f"{plural(stage['tokens'], 'token')}"
        )
        table = [
            (d["name"], percent(d["weight"]), *_cells(d, stage), f"{d['epochs_so_far']:,.2f}")
            for d in stage["datasets"]
        ]
        columns = ("Dataset", "Weight", *_TAKEN, "Epochs\nso far")
        print_table(console, TextTable(header=columns, rows=table))
    if len(stages) > 1:
        console.print()
        heading(f"All stages: {plural(summary['tokens'], 'token')}")
        totals = [(each["name"], *_cells(each, summary)) for each in datasets]
        print_table(console, TextTable(header=("Dataset", *_TAKEN), rows=totals))


def render_blend_page(summary: Summary) -> str:
    """The same tables as a page."""
    text = io.StringIO()
    print_blend(Console(file=text, width=_PAGE_WIDTH, markup=False, color_system=None), summary)
    return (
        f'<!doctype html>\n<meta charset="utf-8">\n<title>{html.escape(summary["path"])}</title>\n'
        f"<pre>{html.escape(text.getvalue())}</pre>\n"
    )


def _stored(dataset: Dataset) -> dict[str, Any]:
    layout = dataset.layout
    return {
        "path": str(dataset.location),
        "fingerprint": dataset.manifest.fingerprint,
        **{name: getattr(layout, name) for name in ("backend", "cp_size", "pack_size")},
        "stored_packs": len(dataset),
        "stored_tokens": dataset.manifest.totals.real,
    }


def _taken(dataset: Dataset, packs: int) -> dict[str, Any]:
    totals, epochs = dataset.manifest.totals, packs / max(len(dataset), 1)
    return {
        "packs": packs,
        "tokens": round(totals.real * epochs),
        "targets": round(totals.targets * epochs),
        "epochs": epochs,
    }


def _cells(taken: dict[str, Any], whole: dict[str, Any]) -> tuple[str, ...]:
    return (
        f"{taken['packs']:,}",
        f"{taken['tokens']:,}",
        percent(taken["tokens"], whole["tokens"]),
        f"{taken['targets']:,}",
        f"{taken['epochs']:,.2f}",
    )
