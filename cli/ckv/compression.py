"""Commands that decide how to compress a model, and do it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.bundles import describe_bundle, fitting_options, read_log
from ckv.options import PATH, report
from ckv_offline.files.options import ReadOptions
from ckv_offline.research.studies.options import NAMES, StudyOptions, chosen_budgets, chosen_names

_GATE_FAILED = 3


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option(
    "--epochs", "--distill-epochs", "distill_epochs", type=int, help="The most epochs.  [default: 2]"
)
@click.option("--plan", type=PATH, help="A plan.json from ckv study: a code for each layer.")
@click.option(
    "--min-quality",
    type=options.Positive(1),
    default=0.95,
    show_default=True,
    help=f"Exit with status {_GATE_FAILED} if validation NDCG@10 is below this share of the full one.",
)
@fitting_options
def compress(
    bundle: Path,
    events: Path,
    out: Path,
    plan: Path | None,
    min_quality: float,
    config: Path | None,
    device: str,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Give a bundle trained with --kv full a collective cache."""
    if plan and flags["code"]:
        raise click.UsageError("give --plan or --code, not both")

    from ckv_models.bundle import Bundle, check_destination
    from ckv_models.devices import prepare
    from ckv_offline.compression.plan import read_plan
    from ckv_offline.pipeline import compress_bundle
    from ckv_offline.tasks.next_item.gate import check_quality
    from ckv_offline.training.processes import join, leads
    from ckv_offline.training.settings import Settings

    chosen, full = prepare(device, threads), Bundle.load(bundle)
    if full.config.click and not plan:
        from ckv import clicks

        return clicks.compress(full, events, reading, config, flags, chosen, out, min_quality, as_json)
    settings = Settings.load(config, **flags)
    if plan:
        settings = replace(settings, codes=read_plan(plan, full.for_next_item("--plan")))
    check_destination(out)
    histories = read_log(events, reading)
    compressed = compress_bundle(full, histories, settings, join(chosen), out)
    if not leads():
        return
    describe_bundle(compressed, out, as_json)
    gate = check_quality(full, compressed, histories, chosen, min_quality)
    if gate.status == "failed":
        advice = "spend more bytes, distil for longer, or lower --min-quality"
        click.echo(f"Gate failed: {gate.message}. The bundle is saved in {out}; {advice}.", err=True)
        raise SystemExit(_GATE_FAILED)
    click.echo(f"Gate {gate.status}: {gate.message}.", err=True)


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option(
    "--out", type=PATH, required=True, help="A directory for report.html, results.json and plan.json."
)
@click.option("--only", metavar="NAME,…", help=f"Run only these: {', '.join(NAMES)}.")
@click.option(
    "--bytes",
    "budgets",
    default=str(StudyOptions.budgets[0]),
    show_default=True,
    metavar="N,…",
    help="Mean bytes per event and layer. The first is planned for, and any others are compared.",
)
@click.option(
    "--max-pool",
    type=click.IntRange(2, 4096),
    default=StudyOptions.max_pool,
    show_default=True,
    help="The most rows in a pool. Over 256 is more accurate, and slower to serve.",
)
@click.option("--compressed", type=PATH, help="A compressed bundle to examine.  [default: the plan's start]")
@click.option(
    "--sample",
    type=click.IntRange(1000, 1_000_000),
    default=StudyOptions.sample,
    show_default=True,
    help="Events to fit pools to. Time and memory grow with it.",
)
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, show_default=True)
@options.threads
@options.reading
@options.as_json
def study(
    bundle: Path,
    events: Path,
    out: Path,
    only: str | None,
    budgets: str,
    compressed: Path | None,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find out whether a model's keys and values are shareable, and plan how to spend the bytes."""
    chosen = StudyOptions(chosen_names(only), chosen_budgets(budgets), **flags)

    from ckv_models.bundle import Bundle
    from ckv_models.devices import keep_freed_memory, use_threads
    from ckv_offline.research.studies import run

    use_threads(threads)
    keep_freed_memory()
    studied = Bundle.load(bundle).for_next_item("ckv study")
    given = Bundle.load(compressed).for_next_item("ckv study") if compressed else None
    run.check_inputs(studied, given, out)
    results = run.study(studied, read_log(events, reading), chosen, out, given)
    report(results, run.summarise(results, out), as_json)


COMMANDS = (compress, study)
