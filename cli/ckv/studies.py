"""`ckv study`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckv import options
from ckv.bundles import read_log
from ckv.options import PATH, report
from ckv_offline.files.options import ReadOptions
from ckv_offline.research.studies.options import NAMES, QUICK, StudyOptions, chosen_budgets, chosen_names

if TYPE_CHECKING:
    from ckv_models.bundle import Bundle
    from ckv_offline.data.histories import Histories

_BATCH, _TIMED_SECONDS = 32, 0.25
_GATE_FAILED = 3


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option(
    "--out", type=PATH, required=True, help="A directory for report.html, results.json and plan.json."
)
@click.option(
    "--only", metavar="NAME,…", help=f"Run only these: {', '.join(NAMES)}. Or quick, for the cheap checks."
)
@click.option("--gate", is_flag=True, help=f"Exit with status {_GATE_FAILED} if a check fails.")
@click.option(
    "--bytes",
    "budgets",
    metavar="N,…",
    help="Mean bytes per event and layer. The first is planned for, and any others are compared.  "
    "[default: as few as match the default code]",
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
    gate: bool,
    budgets: str | None,
    compressed: Path | None,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find out whether a model's keys and values are shareable, and plan how to spend the bytes."""
    sizes = StudyOptions.budgets if budgets is None else chosen_budgets(budgets)
    chosen = StudyOptions(chosen_names(only), sizes, fewest_bytes=budgets is None, **flags)

    from ckv_models.bundle import Bundle
    from ckv_models.devices import keep_freed_memory, use_threads
    from ckv_offline.research.studies import run

    use_threads(threads)
    keep_freed_memory()
    studied = Bundle.load(bundle).for_next_item("ckv study")
    given = Bundle.load(compressed).for_next_item("ckv study") if compressed else None
    run.check_inputs(studied, given, out)
    log = read_log(events, reading)
    costs = None if chosen.names == QUICK else partial(_serving_costs, log)
    results = run.study(studied, log, chosen, out, given, costs)
    report(results, run.summarise(results, out), as_json)
    if gate and (failed := results["failed_gates"]):
        click.echo(f"Gate failed: {', '.join(failed)}. The report is in {out}.", err=True)
        raise SystemExit(_GATE_FAILED)


def _serving_costs(log: "Histories", bundles: dict[str, "Bundle"]) -> dict[str, dict[str, float]]:
    import torch

    from ckv_loadtest.bench.harness import time_side_by_side
    from ckv_loadtest.bench.real_users import RealUsers
    from ckv_server.engine.footprint import footprint

    cpu = torch.device("cpu")
    steps = {n: partial(RealUsers(b, log, 2 * _BATCH, cpu).request, _BATCH) for n, b in bundles.items()}
    timings = time_side_by_side(steps, _BATCH, _TIMED_SECONDS, cpu)
    return {
        name: {
            "step_us": timings[name]["median_us"],
            "bytes_per_user": (sizes := footprint(bundle.model)).resident_bytes_per_user,
            "pool_bytes": sizes.pool_bytes,
        }
        for name, bundle in bundles.items()
    }


COMMANDS = (study,)
