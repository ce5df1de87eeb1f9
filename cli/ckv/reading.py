"""The options that say how to read an event file."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from ckv_offline.files.columns import ReadOptions

_OPTIONS = (
    click.option("--user-col", help="The user column's name, or its position from 1."),
    click.option("--item-col", help="The item column."),
    click.option("--time-col", help="The time column. Without one, row order is time order."),
    click.option("--type-col", help="The event type column."),
    click.option(
        "--event-id-col", help="The event id column. Without one, ids derive from the other columns."
    ),
)


def reading(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes the command one `ReadOptions` as `reading`."""

    @functools.wraps(command)
    def call(**values: Any) -> Any:
        fields = {field.name: values.pop(field.name) for field in dataclasses.fields(ReadOptions)}
        return command(**values, reading=ReadOptions(**fields))

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), call)
