"""The command that reproduces the quality figures."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckv import options
from ckv.options import PATH, report

if TYPE_CHECKING:
    from ckv_models.bundle import Bundle


@click.command()
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="The work folder, which also gets the results.")
@click.option("--only", multiple=True, metavar="PATTERN", help="Cells to measure, such as '*/ml-100k/*'.")
@click.option("--list", "list_only", is_flag=True, help="Name the cells, and measure nothing.")
@click.option("--docs", type=PATH, help="Also fill in the results in this docs folder.")
@options.device
@options.threads
@options.as_json
def quality(
    data: Path,
    out: Path,
    only: tuple[str, ...],
    list_only: bool,
    docs: Path | None,
    device: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare collective and full caches on public data sets. Run it again to resume.

    DATA has a folder for each set. --list names them.
    """
    from ckv_models.devices import keep_freed_memory, prepare
    from ckv_offline.research.artifacts import ArtifactCache
    from ckv_offline.research.experiment import file_errors_explained
    from ckv_offline.research.quality import run
    from ckv_offline.research.quality.suites import SUITES

    cells = run.choose_cells(SUITES, only)
    if list_only:
        names = [cell.name for cell in cells]
        return report({"cells": names}, "\n".join(names), as_json)
    with file_errors_explained():
        benchmark = run.QualityBenchmark(SUITES, out, docs)
        keep_freed_memory()
        results = benchmark.run(cells, ArtifactCache(data, out, prepare(device, threads), _sizes))
        text = benchmark.report(results)
    report(results, text, as_json)


def _sizes(bundle: "Bundle") -> dict[str, int]:
    """What the engine stores for an event that it has encoded, and its account of a whole user."""
    from ckv_models.cache_layout import TIME
    from ckv_server.engine.encoder import HistoryEncoder
    from ckv_server.engine.footprint import footprint

    model = bundle.model.cpu()
    records = HistoryEncoder(model, "torch")(None, [(0, 0)], ()).records
    stored = (x for x in records.tensors if x is not records.columns.get(TIME))
    return {"bytes_per_event": sum(x.nbytes for x in stored), **asdict(footprint(model))}


COMMANDS = (quality,)
