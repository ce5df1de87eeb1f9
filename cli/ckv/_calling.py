"""Calling a command as a function, so that Python has the same flags, checks and defaults."""

import difflib
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import torch

from ckv_models.errors import InputError
from ckv_offline.files.frames import Frame, Source, is_table

_TAKE_TABLES = ("events", "items", "against")
_ONLY_IN_A_SHELL = ("as_json", "gate")
_LOGGERS = ("ckv", "ckv_models", "ckv_offline")


def source(name: str, given: Any) -> Source:
    if isinstance(given, str | os.PathLike):
        return Path(given).expanduser()
    if not is_table(given):
        raise TypeError(
            f"{name} must be a path, or a pandas, Polars or Arrow table, not a {type(given).__name__}"
        )
    return Frame(given, f"the table of {name}" if name != "against" else "the table of recommendations")


def call(command: click.Command, arguments: Mapping[str, Any], flags: Mapping[str, Any]) -> Any:
    """Returns what the command's function does. A flag that is None has its default."""
    options = {
        p.name: p for p in command.params if isinstance(p, click.Option) and p.name not in _ONLY_IN_A_SHELL
    }
    given = {name: value for name, value in flags.items() if value is not None} | dict(arguments)
    sources = {name: source(name, value) for name, value in given.items() if name in _TAKE_TABLES}
    words = []
    for name, value in flags.items():
        if name not in options:
            close = difflib.get_close_matches(name, map(str, options), 1)
            raise TypeError(
                f"unexpected argument {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
            )
        if value is not None:
            words += _words(options[name], sources.get(name, value))
    words += ["--", *(str(sources.get(name, value)) for name, value in arguments.items())]
    try:
        with command.make_context(command.name, words) as context, as_a_guest():
            context.params |= sources | ({"as_json": None} if "as_json" in context.params else {})
            return command.invoke(context)
    except click.UsageError as error:
        raise InputError(error.format_message()) from None


def _words(option: click.Option, value: Any) -> list[str]:
    if option.is_flag:
        if value not in (True, False):
            raise TypeError(f"{option.name} must be True or False, not {value!r}")
        return option.opts[:1] if value else option.secondary_opts[:1]
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    return [f"{option.opts[0]}={os.path.expanduser(text) if isinstance(option.type, click.Path) else text}"]


@contextmanager
def as_a_guest() -> Iterator[None]:
    """Shows what a command would, unless logging is set up, and leaves torch's settings as they were."""
    handler, threads, flushing = (
        logging.StreamHandler(sys.stderr),
        torch.get_num_threads(),
        not sys.float_info.min / 2,
    )
    loggers = [each for each in map(logging.getLogger, _LOGGERS) if not (each.hasHandlers() or each.level)]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushing)
        for logger in loggers:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
