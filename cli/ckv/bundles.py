"""What the commands that make bundles share."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckv import options
from ckv.options import PATH, report
from ckv.overwriting import keeping_inputs
from ckv_offline.files.options import ReadOptions

if TYPE_CHECKING:
    from ckv_models.bundle import Bundle
    from ckv_offline.data.histories import Histories

fitting_options = options.stacked(
    click.option("--out", type=PATH, required=True, help="The bundle directory to write."),
    click.option("--code", type=click.Choice(["default", "paper"]), help="How the 4 bytes are spent."),
    click.option("--budget", type=float, help="A ceiling on code bytes, as a share of fp16 K and V."),
    click.option("--seed", type=int, help="[default: 0]"),
    click.option("--config", type=PATH, help="A TOML file of settings. Flags override it."),
    options.device,
    options.threads,
    options.reading,
    options.as_json,
    keeping_inputs,
)


def read_log(events: Path, reading: ReadOptions) -> "Histories":
    from ckv_offline.files import event_file

    return event_file.read_log(events, reading)


def describe_bundle(bundle: "Bundle", path: Path, as_json: bool) -> None:
    from ckv_server.engine.footprint import footprint

    config, sizes = bundle.config, footprint(bundle.model)
    ratio = config.kv_bytes_per_event / config.full_kv_bytes_per_event
    result = {
        "model_version": bundle.version,
        "encoder_version": bundle.encoder_version,
        "task": config.task,
        "kv": "collective" if config.codes else "full",
        "kv_bytes_per_event": config.kv_bytes_per_event,
        "full_kv_bytes_per_event": config.full_kv_bytes_per_event,
        "kv_ratio": ratio,
        "scores_new_items": bool(bundle.content),
        "history_bytes_per_event": 4 * bool(config.history),
        **asdict(sizes),
        "model": config.to_dict(),
        "rules": asdict(bundle.rules),
        "training": bundle.training,
    }
    hard = bool(config.click and config.click.hard_search)
    kind = config.kind + " with a hard search" * hard + " for clicks" * bool(config.click)
    context = f"; the context is {', '.join(config.context_columns)}" * bool(config.context)
    layers = f"{config.layers} layer{'s' * (config.layers > 1)}"
    extras = "\n  predicts the next visit, as a set" * bool(config.visits)
    if config.hold:
        extras += f"\n  lets a user's level move once in {config.hold.hours:.3g} hours"
    if config.history:
        extras += f"\n  scores a user's own items over their last {config.history:,} events, at 4 bytes each"
    extras += ", even those that it lacks" * bool(config.own_new_items)
    if config.types:
        extras += f"\n  tells {', '.join(config.types)} from other events"
    if targets := bundle.training.get("target_types"):
        extras += f"\n  predicts {' and '.join(targets)}"
    if config.outputs:
        extras += f"\n  is a refresh, with {config.outputs - config.items:,} items that its encoder skips"
    if content := bundle.content:
        extras += f"\n  scores new items, from {len(content.vocabulary.keys) - 2:,} tags and words"
        extras += f" and vectors of {content.vector_length} numbers" * bool(content.vector_length)
    windows = "/".join(map(str, config.windows or [config.window]))
    held = "a full window" + " and history" * bool(config.history)
    text = f"""\
{path}: model {bundle.version}, encoder {bundle.encoder_version}
  {kind}, width {config.width}, {layers}, {config.heads} heads, window {windows}, \
{config.items:,} items; seen items are {"kept" if bundle.rules.include_seen else "filtered"}
  counts {bundle.rules.describe()}{", and non-clicks" * bool(config.non_clicks)}{context}{extras}
  cache: {config.kv_bytes_per_event} bytes an event, {ratio:.2%} of the {config.full_kv_bytes_per_event:,} \
that fp16 K and V take
  all in: {sizes.resident_bytes_per_user:,} bytes for a user with {held}, \
{sizes.resident_bytes_per_user / sizes.full_kv_bytes_per_user:.2%} of their fp16 K and V, \
and {sizes.pool_bytes:,} bytes of pools that all users share"""
    report(result, text, as_json)
