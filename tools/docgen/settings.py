"""The page of the server's and training's settings, from their dataclasses."""

import json
from dataclasses import MISSING, fields
from typing import Any

import click

from ckv.serving import serve
from ckv_offline.research.markdown import table
from ckv_offline.tasks.click.settings import _APPLYING, ClickSettings
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings
from ckv_server.settings import ServerSettings
from docgen.commands import row
from docgen.markdown import attribute_docstrings, page


def _defaults(settings: Any) -> dict[str, str]:
    """As TOML writes them."""
    return {
        field.name: "" if field.default is None else f"`{json.dumps(field.default)}`"
        for field in fields(settings)
        if field.default is not MISSING
    }


def _training() -> str:
    meanings = attribute_docstrings(Settings) | attribute_docstrings(ClickSettings)
    next_item, rows = _defaults(Settings), []
    for name, for_clicks in _defaults(ClickSettings).items():
        differing = "" if for_clicks == next_item.get(name) else for_clicks
        applying = differing if name in _APPLYING else "n/a"
        rows.append((f"`{name}`", next_item.get(name, "n/a"), applying, meanings.get(name, "")))
    return table(("Setting", "Default", "Clicks", "Meaning"), rows)


def render() -> str:
    names, methods = {field.name for field in fields(ServerSettings)}, attribute_docstrings(Methods)
    flags = [option for option in serve.params if isinstance(option, click.Option) and option.name in names]
    return page(
        "Settings",
        "## Server",
        "Each flag of `ckv serve` is also a variable: `--cache-bytes` is `CKV_CACHE_BYTES`. "
        "So are `CKV_BUNDLE` and `CKV_STORE`.",
        table(("Flag", "Default", "Meaning"), map(row, flags)),
        "## Training",
        "Keys of the TOML file of `ckv train --config`. Many are flags too, and flags win. "
        "*Clicks* shows where a click model differs.",
        _training(),
        "## Methods",
        "Keys of that file's `[methods]` table, for the [optional methods](../methods.md). Zero is off.",
        table(
            ("Setting", "Default", "Meaning"),
            ((f"`{name}`", default, methods.get(name, "")) for name, default in _defaults(Methods).items()),
        ),
    )
