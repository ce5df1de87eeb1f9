"""Commands that make and examine bundles."""

from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.bundles import describe_bundle, fitting_options, read_log
from ckv.ingest import ingest
from ckv.options import PATH, report, table
from ckv_offline.files.columns import ReadOptions


@click.command()
@click.argument("events", type=PATH)
@click.option("--model", type=click.Choice(["sasrec", "hstu"]), help="[default: sasrec]")
@click.option("--task", type=click.Choice(["next-item"]), expose_value=False, help="[default: next-item]")
@click.option("--kv", type=click.Choice(["collective", "full"]), help="The cache.  [default: collective]")
@click.option("--width", type=int, help="[default: 128]")
@click.option("--layers", type=int, help="[default: 2]")
@click.option("--heads", type=int, help="[default: 2]")
@click.option("--window", type=int, help="Events that each layer attends to.  [default: 200]")
@click.option("--epochs", type=int, help="The most epochs; it stops early on validation.  [default: 40]")
@click.option("--distill-epochs", type=int, help="The most epochs of distillation.  [default: 4]")
@click.option("--keep-full", type=PATH, help="Also save the full-cache model that is distilled from.")
@fitting_options
def train(
    events: Path,
    out: Path,
    keep_full: Path | None,
    config: Path | None,
    device: str,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Train a model on an event log. Run it again to resume."""
    from ckv_models.devices import prepare
    from ckv_offline.pipeline import check_plan, train_bundle
    from ckv_offline.settings import Settings

    settings, chosen = Settings.load(config, **flags), prepare(device, threads)
    check_plan(settings, out, keep_full)
    describe_bundle(train_bundle(read_log(events, reading), settings, chosen, out, keep_full), out, as_json)


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option("--k", type=click.IntRange(1), default=10, show_default=True, help="The list's length.")
@options.device
@options.threads
@options.reading
@options.as_json
def evaluate(
    bundle: Path, events: Path, k: int, device: str, threads: int | None, reading: ReadOptions, as_json: bool
) -> None:
    """Rank all items for each user's last event, beside baselines."""
    from ckv_models.bundle import Bundle
    from ckv_models.devices import prepare
    from ckv_offline import evaluation

    chosen = prepare(device, threads)
    result = evaluation.evaluate(Bundle.load(bundle), read_log(events, reading), chosen, k)
    rows = [["", f"HR@{k}", f"NDCG@{k}"]]
    for name in ("model", "last_item_only", "popularity"):
        rows.append([name.replace("_", " "), *(f"{value:.4f}" for value in result[name].values())])
    seen = "kept" if result["include_seen"] else "removed"
    report(
        result,
        f"{result['users']:,} users' last events, all items ranked, seen items {seen}\n{table(rows)}",
        as_json,
    )


@click.command()
@click.argument("bundle", type=PATH)
@options.as_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Check a bundle, and show its shape and its cache's size."""
    from ckv_models.bundle import Bundle

    describe_bundle(Bundle.load(bundle), bundle, as_json)


COMMANDS = (ingest, train, evaluate, inspect)
