"""`thdpack plan`."""

import json
from typing import Any

import click

from thdpack.packing.layout import BACKENDS, Layout
from thdpack.packing.options import flags
from thdpack.pipelines.options import DatasetOptions, RunOptions, SourceOptions

_LISTS = {
    "--pack-size": str.isdigit,
    "--cp-size": str.isdigit,
    "--backend": BACKENDS.__contains__,
}


class _ListCommand(click.Command):
    """Takes `--cp-size 4 8` and `--cp-size 4,8` as `--cp-size 4 --cp-size 8`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded: list[str] = []
        flag = None
        for argument in args:
            name, equals, value = argument.partition("=")
            if name in _LISTS:
                flag = name
                expanded.append(flag)
                if not equals:
                    continue
                argument = value
            if flag and all(map(_LISTS[flag], argument.split(","))):
                for item in argument.split(","):
                    expanded += [item] if expanded[-1] == flag else [flag, item]
            else:
                flag = None
                expanded.append(argument)
        return super().parse_args(ctx, expanded)


@click.command("plan", cls=_ListCommand)
@click.argument("sources", metavar="[SOURCE]...", nargs=-1, type=click.Path())
@click.option(
    "--lengths",
    metavar="FILE",
    type=click.Path(),
    help="Bare lengths: a JSON list, one a line, .npy, or a CSV of length,count.",
)
@click.option(
    "--pack-size",
    "pack_sizes",
    required=True,
    multiple=True,
    type=int,
    metavar="N...",
    help="One or more pack sizes.",
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    type=click.Choice(BACKENDS),
    default=["te", "magi"],
    help="One or more backends. [default: te magi]",
)
@click.option(
    "--cp-size",
    "cp_sizes",
    multiple=True,
    type=int,
    default=[1],
    metavar="C...",
    help="One or more CP sizes. [default: 1]",
)
@click.option(
    "--dp-size",
    type=int,
    default=8,
    show_default=True,
    help="Data-parallel ranks, for the modelled waiting.",
)
@click.option(
    "--global-batch",
    type=int,
    default=32,
    show_default=True,
    help="Packs a step, for the modelled waiting.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
@flags(Layout, leave_out=("backend", "pack_size", "cp_size"))
@flags(DatasetOptions, SourceOptions, RunOptions, leave_out=("pad_id", "shard_tokens"))
def command(sources: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Compare what layouts would cost, without writing a dataset.

    It takes the sources and options of `build`, and its counts are those that the build gives.

    \b
    Examples:
      thdpack plan packed --pack-size 32768 65536 --backend te magi --cp-size 8 16
      thdpack plan packed --pack-size 32768 --share-prefixes
      thdpack plan --lengths lengths.json --pack-size 32768 --cp-size 16 --json
    """
    from thdpack.pipelines.driver.compare_layouts import compare_layouts
    from thdpack.pipelines.reports.layout_costs import cost_json, cost_table

    costs = compare_layouts(sources or None, **options)
    if as_json:
        click.echo(json.dumps({"layouts": [cost_json(cost) for cost in costs]}, indent=2))
    else:
        click.echo(cost_table(costs, options["dp_size"], options["global_batch"]))
