"""`ckv compress`."""

from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.bundles import describe_bundle, fitting_options
from ckv.options import PATH
from ckv_offline.files.options import ReadOptions

_GATE_FAILED = 3


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option(
    "--epochs", "--distill-epochs", "distill_epochs", type=int, help="The most epochs.  [default: 2]"
)
@click.option("--plan", type=PATH, help="A plan.json from ckv study: each layer's code, and any settings.")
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
    """Give a full-cache bundle a collective cache."""
    if plan and flags["code"]:
        raise click.UsageError("give --plan or --code, not both")

    from ckv_models.bundle import Bundle, check_destination
    from ckv_models.devices import prepare
    from ckv_offline.compression.plan import read_plan
    from ckv_offline.pipeline import check_quality, compress_bundle
    from ckv_offline.tasks.choice import task_of
    from ckv_offline.training.processes import join, leads

    chosen, full = join(prepare(device, threads)), Bundle.load(bundle)
    task = task_of(full)
    settings = task.settings.load(config, **flags)
    if plan:
        settings = read_plan(plan, full.for_next_item("--plan")).applied(settings)
    check_destination(out)
    data = task.read(events, reading)
    compressed = compress_bundle(full, data, settings, chosen, out)
    if not leads():
        return
    describe_bundle(compressed, out, as_json)
    gate = check_quality(full, compressed, data, chosen, min_quality)
    if gate.status == "failed":
        advice = "spend more bytes, distil for longer, or lower --min-quality"
        click.echo(f"Gate failed: {gate.message}. The bundle is saved in {out}; {advice}.", err=True)
        raise SystemExit(_GATE_FAILED)
    click.echo(f"Gate {gate.status}: {gate.message}.", err=True)


COMMANDS = (compress,)
