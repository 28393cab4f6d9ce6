"""`thdpack inspect`: describe a dataset or a blend."""

import json

import click


@click.command("inspect", short_help="Describe a dataset or a blend.")
@click.argument("folder", metavar="DIR_OR_BLEND")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Also write a self-contained page, with charts for a dataset.",
)
@click.option(
    "--global-batch",
    type=click.IntRange(min=1),
    metavar="PACKS",
    help="For a blend: the packs in a step, where a stage has none of its own. [default: 1]",
)
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="N", help="For a blend: the run's steps."
)
def command(
    folder: str, as_json: bool, html: str | None, global_batch: int | None, steps: int | None
) -> None:
    """Describe a dataset: its layout, its sources and how much of it is padding.

    Reads only the manifest and the index; --html also reads the first shard. Of a blend, it gives
    the tokens and epochs that each stage takes from each dataset.

    \b
    Examples:
      thdpack inspect packed
      thdpack inspect packed --json | jq .tokens
      thdpack inspect s3://bucket/packed --html report.html
      thdpack inspect blend.yaml --global-batch 64
    """
    from thdpack.packing.blend_file import is_blend

    if is_blend(folder):
        _inspect_blend(folder, as_json, html, global_batch, steps)
    elif global_batch or steps:
        raise click.UsageError("--global-batch and --steps are for a blend. Leave them out.")
    else:
        _inspect_dataset(folder, as_json, html)


def _inspect_dataset(folder: str, as_json: bool, html: str | None) -> None:
    from thdpack.packing.dataset import Dataset
    from thdpack.pipelines.reports.summary import summarize

    dataset = Dataset(folder)
    summary = summarize(dataset)
    if html is not None:
        from thdpack.pipelines.reports.page import render_page

        _write_page(html, render_page(dataset, summary))
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        from thdpack.pipelines.reports.overview import print_overview

        print_overview(summary)


def _inspect_blend(
    file: str, as_json: bool, html: str | None, global_batch: int | None, steps: int | None
) -> None:
    from thdpack.packing.blend import Blend
    from thdpack.packing.sampler import Order
    from thdpack.packing.schedule import Schedule
    from thdpack.pipelines.progress import Progress
    from thdpack.pipelines.reports import blend_summary
    from thdpack.pipelines.reports.terminal import stdout_console

    blend = Blend(file)
    summary = blend_summary.summarize_blend(
        Schedule(blend, Order(global_batch=global_batch or 1)), steps
    )
    if html is not None:
        _write_page(html, blend_summary.render_blend_page(summary))
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        blend_summary.print_blend(stdout_console(), summary)
    if global_batch is None and any(stage.global_batch is None for stage in blend.stages):
        Progress(quiet=True).warn(
            "Stages without a `global_batch` are counted with 1 pack a step. Give the run's "
            "--global-batch."
        )


def _write_page(path: str, page: str) -> None:
    from thdpack.packing.errors import printable
    from thdpack.packing.storage import Location

    Location(path).write(page.encode())
    click.echo(f"Wrote {printable(str(Location(path)))}", err=True)
