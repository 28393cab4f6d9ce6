"""`--config FILE`: a command that takes its options from a YAML file too.

The file's keys become flags, which are put before those that were typed. So a file has every
option that the command has, and its values are parsed and checked in the same way.
"""

import re
from collections.abc import Sequence
from typing import Any

import click

from thdpack.packing.config_file import Setting, read_settings
from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location

_FLAG = "--config"
_HELP = "A YAML file of options, which flags override."
_SETTINGS = "thdpack.config_file"  # where a click context keeps the settings that were used


class ConfigurableCommand(click.Command):
    """A command that takes `--config FILE`, and `--no-NAME` to undo a file's `NAME: true`.

    `alternatives` are groups of options, of which only one group may be used. Giving an option
    of one group overrides those of the others in a file. With `borrowed`, the file is another
    command's, and only these keys of it are read.
    """

    def __init__(
        self,
        *args: Any,
        alternatives: Sequence[Sequence[str]] = (),
        borrowed: Sequence[str] = (),
        **kwargs: Any,
    ):
        super().__init__(*args, **kwargs)
        self._alternatives, self._is_borrowed = alternatives, bool(borrowed)
        keyed = [p for p in self.params if not borrowed or p.name in borrowed]
        self._by_key = {key: p for p in keyed for key in _keys(p)}
        for switch in (p for p in keyed if isinstance(p, click.Option)):
            if switch.is_bool_flag and not switch.secondary_opts:
                switch.secondary_opts = [f"--no-{switch.opts[0][2:]}"]
        # In a build, --config NAME is a Hub dataset's configuration.
        self._shares_flag = "config" in self._by_key
        if isinstance(own := self._by_key.get("config"), click.Option):
            own.metavar, own.help = "FILE.yaml|NAME", f"{_HELP} Or: {own.help}"
        else:
            text = f"A run's YAML file, for its {', '.join(borrowed)}." if borrowed else _HELP
            self.params.insert(
                0, click.Option([_FLAG], metavar="FILE", help=text, expose_value=False)
            )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        files, typed = self._take_files(args)
        if not files or ctx.resilient_parsing:
            return super().parse_args(ctx, typed)
        settings: list[Setting] = []
        for file in files:
            read = read_settings(Location(file), self._by_key, ctx, skip_others=self._is_borrowed)
            settings = self._without(settings, [each.parameter for each in read]) + read
        values, _, seen = self.make_parser(ctx).parse_args(list(typed))
        given = [p for p in seen if isinstance(p, click.Option) or _is_given(values, p)]
        ctx.meta[_SETTINGS] = settings = self._without(settings, given)
        before: list[str] = []
        after: list[str] = []
        for each in settings:
            (before if isinstance(each.parameter, click.Option) else after).extend(each.words)
        separator = ["--"] if after and "--" not in typed else []
        return super().parse_args(ctx, [*before, *typed, *separator, *after])

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. An error that names a flag also says where a file set it."""
        try:
            return super().invoke(ctx)
        except ThdpackError as error:
            named = set(re.findall(r"--[a-z][a-z-]*", str(error)))
            places = [
                f"{each.file}, line {each.line} sets `{each.key}`."
                for each in ctx.meta.get(_SETTINGS, ())
                if named & {*each.parameter.opts}
            ]
            if not places:
                raise
            raise ThdpackError("\n".join([str(error), *places])) from error

    def _take_files(self, args: list[str]) -> tuple[list[str], list[str]]:
        """The files that --config names, and the other arguments."""
        files: list[str] = []
        others: list[str] = []
        rest = list(args)
        while rest and rest[0] != "--":
            flag, equals, value = rest[0].partition("=")
            value = value if equals else "".join(rest[1:2])
            is_path = "/" in value or value.lower().endswith((".yaml", ".yml"))
            if flag == _FLAG and value and (is_path or not self._shares_flag):
                files.append(value)
                del rest[: 1 if equals else 2]
            else:
                others.append(rest.pop(0))
        return files, others + rest

    def _without(self, settings: list[Setting], later: list[click.Parameter]) -> list[Setting]:
        """The settings that these options do not override. KEY=VALUE options add to each other."""
        names = {p.name for p in later if not p.multiple}
        if chosen := [group for group in self._alternatives if names & {*group}]:
            names |= {name for group in self._alternatives if group not in chosen for name in group}
        return [each for each in settings if each.parameter.name not in names]


def is_recipe_config(ctx: click.Context) -> bool:
    """Whether the command's source is a --config file, because that lists a mixture."""
    return any(each.is_recipe for each in ctx.meta.get(_SETTINGS, ()))


def _keys(parameter: click.Parameter) -> list[str]:
    """An option goes by its flag and by its name in Python, which are nearly always the same."""
    flags = [flag[2:].replace("-", "_") for flag in parameter.opts if flag.startswith("--")]
    return [*flags, str(parameter.name)]


def _is_given(values: dict[str, Any], argument: click.Parameter) -> bool:
    value = values.get(str(argument.name))
    return isinstance(value, str | tuple | list) and len(value) > 0
