"""The options that say how to read an event file, and which of its rows count."""

import functools
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ckv_models.rules import Rules, peek_click_context
from ckv_offline.files.options import ReadOptions


def _types(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...] | None:
    types = tuple(name.strip() for names in given for name in names.split(","))
    if not all(types):
        raise click.BadParameter("a type is empty")
    return types or None


def _finite(context: click.Context, option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise click.BadParameter(f"{number} is not a finite number")
    return number


_OPTIONS = (
    click.option("--user-col", help="The user column's name, or its position from 1."),
    click.option("--item-col", help="The item column."),
    click.option("--time-col", help="The time column. With none, row order is time order."),
    click.option("--time-format", help="s, ms, us, ns, iso, excel, or a pattern such as '%d/%m/%Y %H:%M'."),
    click.option("--zone-col", help="The column with each time's zone or offset. With none, times are UTC."),
    click.option("--order-col", help="A numeric column that orders events with the same time."),
    click.option("--type-col", help="The event type column."),
    click.option(
        "--event-types", multiple=True, callback=_types, metavar="A,B", help="Count only these types."
    ),
    click.option("--label-col", help="Count only rows in which this column is above 0: the clicks."),
    click.option("--min-label", type=float, callback=_finite, help="Count only labels of at least this."),
    click.option("--event-id-col", help="The event id column. Without one, ids derive from the others."),
    click.option("--separator", help="One character, tab, space or ::.  [default: found]"),
    click.option("--list-separator", help="What parts the items in one cell: a character, space or none."),
    click.option("--header/--no-header", default=None, help="Whether there is a header.  [default: found]"),
    click.option("--user-per-line", is_flag=True, help="Each line is a user and then their items, in order."),
)


def reading(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes the command one `ReadOptions` as `reading`.

    A command with a `bundle`, `warm_start` or `refresh` parameter reads the file by that bundle's rule.
    """

    @functools.wraps(command)
    def call(**values: Any) -> Any:
        given = {field.name: values.pop(field.name) for field in fields(ReadOptions) if field.name in values}
        bundle = values.get("bundle") or values.get("warm_start") or values.get("refresh")
        rules = Rules.peek(bundle) if isinstance(bundle, Path) else None
        own, other = (
            peek_click_context(p) if isinstance(p, Path) else None for p in (bundle, values.get("incumbent"))
        )
        given |= {
            "known_context": tuple(dict.fromkeys((own or ()) + (other or ()))),
            "keeps_non_clicks": own is not None,
        }
        return command(**values, reading=ReadOptions(**given, rules=rules))

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), call)
