"""Commands that decide how to compress a model, and do it."""

from pathlib import Path
from typing import Any

import click

from ckv.bundles import describe_bundle, fitting_options, read_log
from ckv.options import PATH
from ckv_offline.files.columns import ReadOptions


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option(
    "--epochs", "--distill-epochs", "distill_epochs", type=int, help="The most epochs.  [default: 4]"
)
@fitting_options
def compress(
    bundle: Path,
    events: Path,
    out: Path,
    config: Path | None,
    device: str,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Give a bundle trained with --kv full a collective cache."""
    from ckv_models.bundle import Bundle, check_destination
    from ckv_models.devices import prepare
    from ckv_offline.pipeline import compress_bundle
    from ckv_offline.settings import Settings

    settings, chosen, full = Settings.load(config, **flags), prepare(device, threads), Bundle.load(bundle)
    check_destination(out)
    describe_bundle(compress_bundle(full, read_log(events, reading), settings, chosen, out), out, as_json)


COMMANDS = (compress,)
