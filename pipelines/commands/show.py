"""`thdpack show`: print one pack, or the packs of one training step."""

from typing import Any

import click

from thdpack.packing.config_command import ConfigurableCommand

_ORDER = ("global_batch", "seed", "balance_window")


@click.command(
    "show",
    short_help="Print the documents of one pack, or of a training step.",
    cls=ConfigurableCommand,
    borrowed=("dataset", *_ORDER),
    context_settings={"ignore_unknown_options": True},  # so that -1 is a PACK
)
@click.argument("dataset", metavar="DIR_OR_BLEND")
@click.argument("pack", type=int, required=False)
@click.option("--ids", is_flag=True, help="Print token ids instead of text.")
@click.option("--brief", is_flag=True, help="Leave out the middle of long stretches.")
@click.option("--ranks", is_flag=True, help="Show which rank gets each token under TE.")
@click.option(
    "--cp-size",
    type=click.IntRange(min=1),
    metavar="C",
    help="As --ranks, at this CP size instead of the dataset's.",
)
@click.option(
    "--lines/--no-lines",
    default=None,
    help="Read the source files, to give lines in place of rows. "
    "[default: with --step, up to 512 MiB of local files]",
)
@click.option("--step", type=click.IntRange(min=1), metavar="N", help="A training step, from 1.")
@click.option("--json", "as_json", is_flag=True, help="List the step's documents as JSON.")
@click.option(
    "--global-batch",
    type=click.IntRange(min=1),
    metavar="PACKS",
    help="With --step: the run's packs in a step.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="S",
    help="With --step: the run's seed. [default: 0]",
)
@click.option(
    "--balance-window",
    type=click.IntRange(min=1),
    metavar="STEPS",
    help="With --step: the run's balance window. [default: 1]",
)
def command(
    dataset: str,
    pack: int | None,
    step: int | None,
    as_json: bool,
    lines: bool | None,
    **given: Any,
) -> None:
    """Print one pack, or those of a training step, with boundaries, targets and padding.

    Packs count from 0, and -1 is the last. Steps count from 1, as in the metrics. With --step, give
    the run's --out, or its dataset or blend together with the run's settings.

    \b
    Examples:
      thdpack show packed 0 --brief
      thdpack show packed 17 --ranks
      thdpack show packed 17 --ids | less
      thdpack show run --step 4120 --brief
      thdpack show blend.yaml --step 4120 --global-batch 64 --seed 1 --json
      thdpack show --config train.yaml --step 4120
    """
    from thdpack.packing.blend import is_blend
    from thdpack.packing.dataset import Dataset
    from thdpack.pipelines.progress import Progress
    from thdpack.pipelines.reports.document_text import Captions
    from thdpack.pipelines.reports.pack_view import print_pack
    from thdpack.pipelines.reports.run_steps import find_schedule
    from thdpack.pipelines.reports.source_lines import find_lines
    from thdpack.pipelines.reports.step_view import StepView

    def cp_size(shown: Dataset) -> int | None:
        size: int | None = given["cp_size"]
        return size or (shown.layout.cp_size if given["ranks"] else None)

    warn, style = Progress(quiet=True).warn, {name: given[name] for name in ("ids", "brief")}
    order = {name: given[name] for name in _ORDER if given[name] is not None}
    if step is not None and pack is None:
        view = StepView(find_schedule(dataset, step, order, warn), step, warn, lines=lines)
        if as_json:
            click.echo(view.to_json())
        else:
            view.print(cp_size=cp_size, **style)
        return
    if pack is None or step is not None:
        raise click.UsageError("Give either a PACK's number or --step N.")
    if order or as_json:
        raise click.UsageError("--json, --global-batch, --seed and --balance-window need --step.")
    if is_blend(dataset):
        raise click.UsageError("A blend has no packs of its own. Give --step N, or a dataset.")
    opened = Dataset(dataset)
    found = {}
    if lines and -len(opened) <= pack < len(opened):
        found = find_lines({opened: [pack]}, warn, asked=True)
    captions = Captions(opened.manifest, found.get(opened))
    print_pack(opened, pack, cp_size=cp_size(opened), captions=captions, **style)
