"""The command that compares the optional training methods with their controls."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.bundles import read_log
from ckv.options import PATH, report
from ckv_offline.files.options import ReadOptions


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option("--out", type=PATH, required=True, help="The work folder, which also gets the results.")
@click.option("--only", metavar="NAME,…", default="", help="Run only these comparisons.")
@click.option(
    "--users",
    type=click.IntRange(30),
    default=1000,
    show_default=True,
    help="The most held-out users to score.",
)
@click.option("--test", is_flag=True, help="Show test figures too. Verdicts never use them.")
@click.option("--config", type=PATH, help="A TOML file of distillation settings, for both sides.")
@click.option("--items", type=PATH, help="A catalogue whose tags are category paths, for taxonomy.")
@click.option("--docs", type=PATH, help="Also fill in methods.md in this folder of the source tree.")
@options.threads
@options.reading
@options.as_json
def methods(
    bundle: Path,
    events: Path,
    out: Path,
    only: str,
    users: int,
    test: bool,
    config: Path | None,
    items: Path | None,
    docs: Path | None,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
) -> None:
    """Compare each optional method with its control, on a full-cache bundle. Run it again to resume."""
    from ckv_loadtest.ablations import saving, synthesizing, tagging
    from ckv_models.bundle import Bundle
    from ckv_models.devices import keep_freed_memory, use_threads
    from ckv_offline.files.catalogue import read_catalogue
    from ckv_offline.research.ablations import run
    from ckv_offline.research.ablations.context import AblationContext
    from ckv_offline.research.experiment import file_errors_explained
    from ckv_offline.training.settings import Settings

    use_threads(threads)
    keep_freed_memory()
    settings, full = (
        Settings.load(config),
        Bundle.load(bundle).for_next_item("ckv methods").as_trained("ckv methods"),
    )
    chosen = [name.strip().lower().replace("_", "-") for name in only.split(",") if name.strip()]
    serving = {"synthesize": synthesizing.synthesize, "save-policy": saving.save_policy, "tag": tagging.tag}
    served: dict[str, Any] = {
        name: lambda context, each=each: each(context.compressed, context.histories)
        for name, each in serving.items()
    }
    with file_errors_explained():
        ablations = run.Ablations(full, chosen, out, docs, served)
        log = replace(read_log(events, reading), catalogue=read_catalogue(items) if items else ())
        results = ablations.run(AblationContext(full, events, log, settings, users, out), test)
        table = ablations.report({events.resolve().parent.name: results}, results)
    report(results, table, as_json)


COMMANDS = (methods,)
