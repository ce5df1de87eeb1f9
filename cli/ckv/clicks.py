"""What `ckv train`, `ckv compress` and `ckv evaluate` do for a click model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch

from ckv.bundles import describe_bundle
from ckv.options import table
from ckv_models.bundle import Bundle, check_destination
from ckv_models.errors import InputError
from ckv_offline.data.impressions import Impressions
from ckv_offline.files.categories import read_categories
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.pipeline import check_plan
from ckv_offline.tasks.click import pipeline
from ckv_offline.tasks.click.gate import check_quality
from ckv_offline.tasks.click.settings import ClickSettings

log = logging.getLogger(__name__)

_GATE_FAILED = 3


def read_impressions(events: Path, reading: ReadOptions, category_col: str | None = "none") -> Impressions:
    with read_events(events, replace(reading, needs_label=True)) as file:
        impressions = file.impressions(category_col)
        log.info(file.summary.describe())
    others = len(impressions) - int(impressions.clicked.sum())
    log.info(
        f"  impressions:     {len(impressions):,}: those clicks, and {others:,} rows skipped for their label"
    )
    return impressions


def train(
    events: Path,
    reading: ReadOptions,
    settings: ClickSettings,
    device: torch.device,
    out: Path,
    keep_full: Path | None,
    items: Path | None,
    category_col: str | None,
) -> Bundle:
    check_plan(settings, out, keep_full)
    if settings.model != "hstu" and settings.layers not in (1, ClickSettings.layers):
        log.warning(f"warning: {settings.model} has one layer, so layers is ignored")
    if items:
        categories = read_categories(items, category_col)
        impressions = replace(read_impressions(events, reading), categories=categories)
        if categories.keys().isdisjoint(impressions.clicks.item_ids):
            raise InputError(f"{items} names none of the log's items")
    else:
        impressions = read_impressions(events, reading, category_col)
    return pipeline.train_bundle(impressions, settings, device, out, keep_full)


def compress(
    full: Bundle,
    events: Path,
    reading: ReadOptions,
    config: Path | None,
    flags: dict[str, Any],
    device: torch.device,
    out: Path,
    min_quality: float,
    as_json: bool,
) -> None:
    settings = ClickSettings.load(config, **flags)
    check_destination(out)
    impressions = read_impressions(events, reading)
    compressed = pipeline.compress_bundle(full, impressions, settings, device, out)
    describe_bundle(compressed, out, as_json)
    status, message = check_quality(full, compressed, impressions, device, min_quality)
    click.echo(f"Gate {status}: {message}.", err=True)
    if status == "failed":
        click.echo(f"The bundle is saved in {out}; distil for longer, or lower --min-quality.", err=True)
        raise SystemExit(_GATE_FAILED)


def describe_quality(result: dict[str, Any]) -> list[str]:
    rows = [
        [name.replace("_", " "), *(f"{value:.4f}" for value in result[name].values())]
        for name in ("model", "incumbent", "no_history", "popularity")
        if name in result
    ]
    cases = f"{result['cases']:,} impressions of {result['users']:,} users after {result['after']}"
    return [
        f"{cases}, {result['click_rate']:.1%} of them clicks",
        table([["", "AUC", "GAUC", "Log loss"], *rows]),
    ]
