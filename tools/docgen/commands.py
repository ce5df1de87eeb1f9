"""The page of commands, from their parsers."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields

import click

from ckv import options
from ckv.main import _SECTIONS, cli
from ckv_offline.research.markdown import table
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_server.settings import ServerSettings
from docgen.markdown import code, page, prose

_DEFAULT = re.compile(r"\s*\[default: (.*)\]$")
_HEADER = ("Flag", "Default", "Meaning")
_SETTINGS: dict[str, type] = {"serve": ServerSettings, "train": ClickSettings, "compress": ClickSettings}


def _options(*decorators: options.Decorator) -> list[click.Option]:
    command = click.command()(options.stacked(*decorators)(lambda: None))
    return [option for option in command.params if isinstance(option, click.Option)]


_COMMON = _options(options.as_json, options.store, options.device, options.threads)
_FILES, _CLIENT = _options(options.reading), _options(options.endpoint)


def row(option: click.Option) -> tuple[str, str, str]:
    """Its flag, default and meaning."""
    text, default = option.help or "", option.to_info_dict()["default"]
    if stated := _DEFAULT.search(text):
        text, shown = text[: stated.start()], prose(stated[1])
    elif option.required:
        shown = "required"
    elif option.is_flag or default in (None, ""):
        shown = ""
    elif isinstance(option.type, options.ByteSize) and isinstance(default, int):
        shown = f"{default / 2**30:g}GiB"
    else:
        shown = str(default)
    if isinstance(option.type, click.Choice):
        text += f" ({'/'.join(f'`{choice}`' for choice in option.type.choices)})"
    if option.show_envvar:
        text += f" `${option.envvar}`"
    return code(option.opts[:1] + option.secondary_opts), shown, prose(text)


def _among(option: click.Option, shared: list[click.Option]) -> bool:
    return any((option.opts, option.help) == (other.opts, other.help) for other in shared)


def _rows(name: str, command: click.Command) -> Iterator[tuple[str, str, str]]:
    given = [option for option in command.params if isinstance(option, click.Option)]
    arguments = [
        piece
        for argument in command.params
        if isinstance(argument, click.Argument)
        for piece in argument.get_usage_pieces(click.Context(command))
    ]
    settings = {field.name for field in fields(_SETTINGS[name])} - {"refresh"} if name in _SETTINGS else set()
    shared = {
        "[settings](settings.md)": bool(settings),
        "[file](#reading-files)": all(_among(option, given) for option in _FILES),
        "[client](#calling-a-server)": all(_among(option, given) for option in _CLIENT),
    } | {code(option.opts): _among(option, given) for option in _COMMON[1:]}
    yield (
        f'<a id="ckv-{name.replace(" ", "-")}"></a>**`{" ".join([name, *arguments])}`**',
        ", ".join(flags for flags, taken in shared.items() if taken),
        f"**{_summary(command)}**",
    )
    yield from (row(o) for o in given if o.name not in settings and not _among(o, _COMMON + _FILES + _CLIENT))


def _summary(command: click.Command) -> str:
    return prose(command.get_short_help_str(200))


def _leaves(names: Iterable[str]) -> Iterator[tuple[str, click.Command]]:
    for name in names:
        if isinstance(command := cli.commands[name], click.Group):
            yield from ((f"{name} {child}", leaf) for child, leaf in command.commands.items())
        else:
            yield name, command


def render() -> str:
    cli.list_commands(click.Context(cli))
    parts = ["Beside a command are the shared flags that it takes. `ckv COMMAND --help` says more."]
    for title, names in _SECTIONS.items():
        if title == "Research":
            listed = table(("`ckv`", "Meaning"), ((f"`{n}`", _summary(c)) for n, c in _leaves(names)))
        else:
            listed = table(("`ckv`", *_HEADER[1:]), (r for leaf in _leaves(names) for r in _rows(*leaf)))
        parts += [f"## {title}", listed]
    for title, shared in {
        "Common flags": _COMMON,
        "Reading files": _FILES,
        "Calling a server": _CLIENT,
    }.items():
        parts += [f"## {title}", table(_HEADER, map(row, shared))]
    return page("Commands", *parts)
