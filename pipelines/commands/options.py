"""The options that `build` and `plan` share. Their names are those of the Python API."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from thdpack.packing.layout import BACKENDS

F = TypeVar("F", bound=Callable[..., Any])

BACKEND = click.Choice(BACKENDS)


def _count(_context: click.Context, _parameter: click.Parameter, value: str | None) -> int | None:
    from thdpack.pipelines.build.recipe import parse_count

    return None if value is None else parse_count(value)


_OPTIONS = [
    click.option(
        "--align", type=int, default=1, metavar="N", help="Make slots a multiple of N too."
    ),
    click.option("--max-documents", type=int, metavar="N", help="At most N documents in a pack."),
    click.option(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="A Hub name, a folder, a tokenizer.json, or `bytes`. "
        "Not needed for rows with input_ids or a packed dataset.",
    ),
    click.option(
        "--overlong",
        type=click.Choice(["split", "truncate", "drop", "error"]),
        help="For a document longer than a pack. [default: split; drop for chat and pairs]",
    ),
    click.option("--seed", type=int, help="Of the shuffle and of sampling. [default: 0]"),
    click.option(
        "--format",
        type=click.Choice(["text", "tokens", "chat", "pairs", "alpaca"]),
        help="The kind of rows. [default: recognized from their fields]",
    ),
    click.option("--text-field", metavar="F", help="The field that holds plain text."),
    click.option("--messages-field", metavar="F", help="The field that holds a conversation."),
    click.option("--prompt-field", metavar="F", help="The field that holds a prompt."),
    click.option("--completion-field", metavar="F", help="The field that holds its completion."),
    click.option(
        "--chat-template",
        metavar="FILE",
        type=click.Path(),
        help="A Jinja template to use in place of the tokenizer's.",
    ),
    click.option(
        "--targets",
        type=click.Choice(["assistant", "last", "all"]),
        help="Which tokens of a conversation are trained on. [default: assistant]",
    ),
    click.option(
        "--on-error",
        type=click.Choice(["fail", "skip"]),
        help="For a bad row: stop, or count it and list it in rejects.jsonl. [default: fail]",
    ),
    click.option(
        "--tokens", metavar="N", callback=_count, help="A budget of real tokens, such as 2B."
    ),
    click.option(
        "--validation",
        type=float,
        metavar="FRACTION",
        help="Hold out this share of the documents, in DIR/validation.",
    ),
    click.option("--config", metavar="NAME", help="A Hub dataset's configuration."),
    click.option("--split", metavar="NAME", help="A Hub dataset's split. [default: train]"),
    click.option("--revision", metavar="NAME", help="A Hub dataset's branch, tag or commit."),
    click.option(
        "--streaming", is_flag=True, help="Stream a Hub dataset instead of downloading it."
    ),
    click.option("--workers", type=int, metavar="N", help="Processes to use. [default: all cores]"),
    click.option(
        "--executor", type=click.Choice(["local", "ray"]), help="Where tasks run. [default: local]"
    ),
    click.option(
        "--ray-address",
        metavar="ADDRESS",
        help="A Ray cluster. [default: start Ray on this machine]",
    ),
    click.option(
        "--scratch",
        metavar="DIR",
        type=click.Path(),
        help="A folder or URL for intermediate files.",
    ),
    click.option(
        "--partition-documents",
        type=int,
        metavar="N",
        help="Documents planned together. [default: 2097152]",
    ),
    click.option("--quiet", "-q", is_flag=True, help="Print no progress."),
]


def shared_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
