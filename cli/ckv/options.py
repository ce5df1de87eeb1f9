"""Options that several commands share."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import click

from ckv.reading import reading as reading
from collectivekv import Client, ClientError
from collectivekv._channel import Endpoint

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
threads = click.option(
    "--threads", type=click.IntRange(1), help="CPU threads.  [default: all cores, or a container's quota]"
)
target = click.option(
    "--target",
    default="127.0.0.1:50051",
    envvar="CKV_TARGET",
    show_envvar=True,
    show_default=True,
    help="The server's HOST:PORT.",
)
store = click.option(
    "--store", required=True, envvar="CKV_STORE", show_envvar=True, help="A directory, or a valkey:// URL."
)


def stacked(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def report(result: dict[str, Any], text: str, as_json: bool | None) -> None:
    """A call from Python has None for `as_json`, and prints nothing."""
    if as_json is not None:
        click.echo(json.dumps(result) if as_json else text)


def table(rows: list[list[str]]) -> str:
    """The first column aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


class Positive(click.ParamType):
    """Unlike `click.FloatRange`, it refuses NaN."""

    name = "number"

    def __init__(self, most: float) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not 0 < (number := click.FLOAT.convert(value, param, ctx)) <= self._most:
            self.fail(f"{value} must be above 0 and at most {self._most:g}", param, ctx)
        return number


class ByteSize(click.ParamType):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower())
        if not match:
            self.fail(f"{value!r} is not a size such as 1000000, 512MiB or 8GB", param, ctx)
        power = " kmgt".index(match[2] or " ")
        return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def gathered(settings: type, argument: str, *options: Decorator) -> Decorator:
    """Adds options named after a dataclass's fields, and passes the command one instance as `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> Any:
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(settings)}
            return command(**values, **{argument: settings(**fields)})

        return stacked(*options)(call)

    return decorate


def from_settings(settings: type, argument: str) -> Decorator:
    """Makes every field of a dataclass a flag and a `CKV_` variable."""
    hints = get_type_hints(settings)
    options = [
        click.option(
            "--" + field.name.replace("_", "-"),
            type=_click_type(field, hints[field.name]),
            is_flag=hints[field.name] is bool or None,
            default=field.default,
            envvar=f"CKV_{field.name.upper()}",
            show_default=True,
            help=field.metadata["help"],
        )
        for field in dataclasses.fields(settings)
    ]
    return gathered(settings, argument, *options)


def _click_type(field: dataclasses.Field, hint: Any) -> Any:
    if get_origin(hint) is Literal:
        return click.Choice(get_args(hint))
    if field.metadata.get("size"):
        return ByteSize()
    if hint == Path | None:
        return PATH
    if hint in (int, int | None):
        return click.IntRange(field.metadata["least"], field.metadata["most"])
    return hint


def _client_option(flag: str, envvar: str, help: str, **settings: Any) -> Decorator:
    return click.option(flag, envvar=envvar, show_envvar=True, help=help, **settings)


_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)

endpoint = gathered(
    Endpoint,
    "endpoint",
    target,
    _client_option("--token", "CKV_TOKEN", "The server's app or admin token."),
    _client_option("--tls", "CKV_TLS", "Use TLS. Naming any TLS file does too.", is_flag=True),
    _client_option("--tls-ca", "CKV_TLS_CA", "Who signed the server's certificate, in PEM.", type=_PEM),
    # Not CKV_TLS_CERT and CKV_TLS_KEY, which are the server's.
    _client_option("--tls-cert", "CKV_CLIENT_CERT", "This client's certificate, for mutual TLS.", type=_PEM),
    _client_option("--tls-key", "CKV_CLIENT_KEY", "That certificate's private key.", type=_PEM),
)
"""Passes the command an `Endpoint`, for `open_channel(endpoint)` or `Client(**vars(endpoint))`."""


@contextmanager
def connected(endpoint: Endpoint) -> Iterator[Client]:
    """A client whose failures end the command with one line."""
    try:
        client = Client(**vars(endpoint))
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error
    try:
        with client:
            yield client
    except ClientError as error:
        raise click.ClickException(f"the server at {endpoint.target}: {error}") from error
