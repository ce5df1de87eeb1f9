"""Commands that make and examine bundles."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckv import options
from ckv.bundles import describe_bundle, fitting_options
from ckv.evaluating import evaluate, top_k
from ckv.ingest import ingest
from ckv.options import PATH
from ckv_models.errors import InputError
from ckv_offline.files.options import ReadOptions
from ckv_offline.tasks import TASKS

if TYPE_CHECKING:
    from ckv_models.bundle import Bundle

log = logging.getLogger(__name__)


@click.command()
@click.argument("events", type=PATH)
@click.option(
    "--model",
    type=click.Choice(["sasrec", "hstu", "sim", "eta", "sdim", "twin"]),
    help="[default: sasrec, or twin for clicks]",
)
@click.option("--task", type=click.Choice([*TASKS]), help="[default: click for sim, eta, sdim and twin]")
@click.option("--kv", type=click.Choice(["collective", "full"]), help="The cache.  [default: collective]")
@click.option(
    "--recipe",
    type=click.Choice(["distill", "paper"]),
    help="Distil a full model, or train the pools from scratch as the paper does.  [default: distill]",
)
@click.option("--width", type=int, help="[default: 128]")
@click.option("--layers", type=int, help="[default: 2]")
@click.option("--heads", type=int, help="[default: 2]")
@click.option("--window", type=int, help="Events that each layer attends to.  [default: 200]")
@click.option(
    "--history",
    type=int,
    help="Events over which the user's own items are scored, or 0 for none.  [default: from the log]",
)
@click.option(
    "--visits/--no-visits",
    default=None,
    help="Whether events at one time are a basket, to predict as a set.  [default: from the log]",
)
@click.option(
    "--epochs",
    type=int,
    help="The most epochs; it stops early on validation.  [default: 40, or 10 for clicks]",
)
@click.option(
    "--distill-epochs", type=int, help="The most epochs of distillation.  [default: 2, or 1 for clicks]"
)
@click.option("--keep-full", type=PATH, help="Also save the full-cache model here.")
@click.option("--warm-start", type=PATH, help="A bundle to start from, with its shape, code and rule.")
@click.option(
    "--refresh",
    type=PATH,
    help="A bundle to update, keeping its encoder and so users' codes.",
)
@click.option(
    "--retrain-days",
    type=click.FloatRange(0),
    help="Warm-start instead, once that encoder's newest event is this old.",
)
@click.option(
    "--target-types",
    metavar="A,B",
    callback=lambda _, __, names: None if names is None else [name.strip() for name in names.split(",")],
    help="The event types to predict. The others are only read.  [default: all]",
)
@click.option(
    "--retire-days", type=float, help="Leave out the items with no event in this many of the log's last days."
)
@click.option(
    "--keep-outliers",
    is_flag=True,
    default=None,
    help="Learn even from users who could change everyone's results.",
)
@click.option("--until", metavar="TIME", help="Leave out every event after this time.")
@click.option(
    "--split",
    type=click.Choice(["leave-one-out", "time"]),
    help="What to hold out.  [default: time with --warm-start, --refresh or --until, else leave-one-out]",
)
@click.option("--search", type=click.Choice(["soft", "hard"]), help="How sim picks events.  [default: soft]")
@click.option(
    "--items",
    type=PATH,
    help="A catalogue, for scoring new items. For clicks, their categories.",
)
@click.option("--category-col", help="For clicks: the category column of --items, or else of EVENTS.")
@click.option(
    "--context-cols",
    metavar="A,B",
    callback=lambda _, __, names: tuple(name.strip() for name in names.split(",")) if names else None,
    help="For clicks: columns that requests can send as context.",
)
@click.option("--plan", type=PATH, help="A plan.json from ckv study, for a new next-item model.")
@fitting_options
def train(
    events: Path,
    out: Path,
    items: Path | None,
    category_col: str | None,
    keep_full: Path | None,
    warm_start: Path | None,
    refresh: Path | None,
    retrain_days: float | None,
    plan: Path | None,
    config: Path | None,
    device: str,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
    **flags: Any,
) -> "Bundle":
    """Train a model on an event log. Run it again to resume."""
    from ckv_models.bundle import Bundle
    from ckv_models.devices import prepare
    from ckv_offline.compression.plan import read_plan
    from ckv_offline.pipeline import check_plan, train_bundle
    from ckv_offline.tasks.choice import choose_task
    from ckv_offline.training.processes import join
    from ckv_offline.training.task import ItemFile
    from ckv_offline.training.warm_start import is_retrain_due

    if refresh and warm_start:
        raise click.UsageError("give --refresh or --warm-start, not both")
    if retrain_days is not None and not refresh:
        raise click.UsageError("--retrain-days needs --refresh")
    parent = Bundle.load(start) if (start := refresh or warm_start) else None
    if parent and retrain_days is not None and is_retrain_due(parent, retrain_days):
        refresh = None
    task, settings = choose_task(config, parent, refresh=bool(refresh) or None, **flags)
    if reading.context_cols and task.name != "click":
        raise InputError("--context-cols needs --task click")
    if plan and (parent or flags["code"] or task.name != "next-item"):
        raise click.UsageError(
            "--plan is for a new next-item model, with no --code; --config can set the same"
        )
    if plan:
        settings = read_plan(plan, settings.model_config(items=1)).applied(settings)
    chosen = join(prepare(device, threads))
    check_plan(settings, out, keep_full)
    data = task.read(events, reading, ItemFile(items, category_col))
    bundle = train_bundle(data, settings, chosen, out, keep_full, parent)
    describe_bundle(bundle, out, as_json)
    if bundle.rules.label:
        log.info(
            f"The rule needs labels: ingest with --bundle {out}, and have apps send "
            f"event types such as {bundle.rules.label}=1"
        )
    return bundle


@click.command()
@click.argument("bundle", type=PATH)
@options.as_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Check a bundle, and show its shape and its cache's size."""
    from ckv_models.bundle import Bundle

    describe_bundle(Bundle.load(bundle), bundle, as_json)


COMMANDS = (ingest, train, evaluate, top_k, inspect)
