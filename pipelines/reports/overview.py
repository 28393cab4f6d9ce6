"""What `thdpack inspect` prints in a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from thdpack.pipelines.reports import tables
from thdpack.pipelines.reports.summary import Summary
from thdpack.pipelines.reports.terminal import plain, stdout_console
from thdpack.pipelines.wording import percent

_BAR_WIDTH = 28


def print_overview(summary: Summary) -> None:
    console = stdout_console()
    console.print(plain(summary["path"], "bold"), soft_wrap=True)
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in tables.overview(summary):
        grid.add_row(name, plain(value))
    _print(console, grid)
    _print_uses(console, tables.position_uses(summary))
    _print_lengths(console, summary)
    sources, others = tables.listed_sources(summary)
    print_table(console, tables.mixture_table(sources))
    for source in sources:
        console.print()
        title = plain(source["name"], "bold")
        console.print(
            title + plain(f": {tables.describe_source(source)}", "not bold"), soft_wrap=True
        )
        _print(console, _rich(tables.ledger_table(source["ledger"])))
    if len(summary["sources"]) > 1:
        console.print()
        console.print(plain(f"{others} All sources".lstrip(), "bold"))
        _print(console, _rich(tables.ledger_table(summary["ledger"])))
    if summary["ignored"]:
        print_table(console, tables.ignored_table(summary))
    for label, sentence in tables.remark_lines(summary):
        console.print()
        console.print(plain(f"{label}: ", "bold") + plain(sentence, "not bold"), soft_wrap=True)


def _print_uses(console: Console, uses: list[tuple[str, int]]) -> None:
    counts = [count for _, count in uses]
    bars = _bars(console, counts, max(counts), min(_BAR_WIDTH, console.width - 52))
    table = _rich(
        tables.TextTable(header=("Where the positions went", "Positions", "Share"), rows=[])
    )
    table.add_column(style="cyan", no_wrap=True, overflow="crop")
    for (name, count), bar in zip(uses, bars, strict=True):
        table.add_row(name, f"{count:,}", percent(count, sum(counts)), bar)
    console.print()
    _print(console, table)


def _print_lengths(console: Console, summary: Summary) -> None:
    """The shares of the documents and of their tokens, each with bars on the same scale."""
    text, shares = tables.length_table(summary), tables.length_shares(summary)
    width, most = min(_BAR_WIDTH, console.width - 72) // 2, max(map(max, shares), default=1)
    table = _rich(tables.TextTable(header=text.header[:1], rows=[]))
    for names in (text.header[1:3], text.header[3:]):
        for name in names:
            table.add_column(name, justify="right", overflow="fold")
        table.add_column(style="cyan", no_wrap=True, overflow="crop")
    for row, own in zip(text.rows, shares, strict=True):
        of_documents, of_tokens = _bars(console, own, most, width)
        table.add_row(*row[:3], of_documents, *row[3:], of_tokens)
    console.print()
    _print(console, table)


def _bars(console: Console, values: Sequence[float], most: float, width: int) -> list[str]:
    sizes = (max(value > 0, round(8 * max(4, width) * value / (most or 1))) for value in values)
    bars = ["█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip() for eighths in sizes]
    return ["#" * len(bar) for bar in bars] if console.options.ascii_only else bars


def print_table(console: Console, table: tables.TextTable) -> None:
    console.print()
    _print(console, _rich(table))


def _rich(table: tables.TextTable) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    made.add_column(table.header[0], overflow="fold")
    for name in table.header[1:]:
        made.add_column(name, justify="right", overflow="fold")
    for row in table.rows:
        made.add_row(*map(plain, row))
    return made


def _print(console: Console, table: Table) -> None:
    """Print a table without the spaces that rich leaves at the end of each line."""
    with console.capture() as capture:
        console.print(table)
    console.file.writelines(line.rstrip(" ") + "\n" for line in capture.get().splitlines())
