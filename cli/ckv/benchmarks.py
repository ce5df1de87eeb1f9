"""`ckv bench`."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.bundles import read_log
from ckv.options import PATH, report, table
from ckv_offline.files.options import ReadOptions

_NAMES = (
    "attention",
    "step",
    "limits",
    "host",
    "rules",
    "rank",
    "serve",
    "batch",
    "capacity",
    "memory",
    "search",
    "scaling",
    "workers",
    "frontends",
    "resume",
    "cold",
    "partial",
    "refresh",
    "ingest",
    "train",
)
_TRAINED = ("step", "serve", "capacity", "partial")
_SECONDS = {
    "serve": 10.0,
    "batch": 6.0,
    "capacity": 15.0,
    "workers": 12.0,
    "frontends": 9.0,
    "cold": 20.0,
    "refresh": 5.0,
}


@click.command()
@click.argument("name", type=click.Choice(_NAMES))
@click.option(
    "--shape", type=click.Choice(["reference", "default"]), help="[default: reference; for serve, default]"
)
@click.option("--model", type=click.Choice(["sasrec", "hstu"]), default="sasrec", show_default=True)
@click.option("--window", type=int, help="Events in each history, in place of the shape's.")
@click.option("--history", type=click.IntRange(1), help="For step: give the model a history head that long.")
@click.option("--items", type=click.IntRange(1000), help="In place of the shape's.  [for search: 1000000]")
@click.option("--batch", type=click.IntRange(1, 4096), help="Requests, candidates or callers at once.")
@click.option("--users", type=click.IntRange(1), help="How many users there are.")
@click.option("--seconds", type=options.Positive(600), help="How long to time each contender.")
@click.option("--rectools-python", type=PATH, help="For step: a Python with rectools[torch], as a baseline.")
@click.option("--vllm-python", type=PATH, help="For step: a Python with collectivekv[vllm], as a baseline.")
@click.option(
    "--rows", type=click.IntRange(1000), default=10_000_000, help="For ingest.  [default: 10000000]"
)
@click.option(
    "--release-python",
    type=PATH,
    help="For step, ingest and train: a Python with an earlier release, as a baseline.",
)
@click.option(
    "--bundle", type=PATH, help=f"For {', '.join(_TRAINED)}: a trained model, with a collective cache."
)
@click.option("--events", type=PATH, help="The log whose histories its users have, or to train on.")
@click.option("--threads", type=click.IntRange(1), default=1, show_default=True)
@options.device
@options.reading
@options.as_json
def bench(
    name: str,
    shape: str | None,
    model: str,
    window: int | None,
    history: int | None,
    items: int | None,
    batch: int | None,
    users: int | None,
    seconds: float | None,
    rectools_python: Path | None,
    vllm_python: Path | None,
    rows: int,
    release_python: Path | None,
    bundle: Path | None,
    events: Path | None,
    reading: ReadOptions,
    threads: int,
    device: str,
    as_json: bool,
) -> None:
    """Time ours beside the baselines, on a synthetic or a trained model."""
    if name == "train":
        if bundle or not events:
            raise click.UsageError("train needs --events, and takes no --bundle")
        return _whole_command(name, events.name, as_json, events, release_python)
    if bundle or events:
        if not (bundle and events and name in _TRAINED):
            raise click.UsageError(f"--bundle and --events go together, and with {', '.join(_TRAINED)}")
        if (
            shape
            or window
            or history
            or items
            or model != "sasrec"
            or rectools_python
            or vllm_python
            or release_python
        ):
            raise click.UsageError(
                "a --bundle has its own shape, and is timed beside its full-cache twin alone"
            )

    if name == "ingest":
        return _whole_command(name, "synthetic", as_json, rows, release_python)

    from ckv_loadtest.bench.harness import SHAPES, Options, machine
    from ckv_models.bundle import Bundle
    from ckv_models.devices import prepare

    chosen, config = (
        prepare(device, threads),
        SHAPES[shape or ("default" if name == "serve" else "reference")],
    )
    config = replace(
        config,
        kind=model,
        time_buckets=64 if model == "hstu" else 1,
        window=config.window if window is None else window,
        items=items or (1_000_000 if name == "search" else config.items),
    )
    config = replace(config, head="history", history=history) if history else config
    seconds = seconds or _SECONDS.get(name, 3.0)
    settings = Options(
        config, chosen, batch, users, seconds, rectools_python, vllm_python, None, release_python
    )
    data = {"data": "synthetic"}
    if bundle and events:
        trained = Bundle.load(bundle).for_next_item("ckv bench")
        if not (config := trained.config).codes:
            raise click.UsageError(f"{bundle} has a full cache; give one that ckv compress has made of it")
        settings = replace(
            settings, config=replace(config, codes=None), trained=(trained, read_log(events, reading))
        )
        data = {"data": events.name, "model_version": trained.version}
    result = import_module(f"ckv_loadtest.bench.{name}").run(settings)
    context = {"benchmark": name, **data, "shape": config.to_dict(), "machine": machine(chosen)}
    report(context | result, _describe(result), as_json)


def _whole_command(name: str, data: str, as_json: bool, *arguments: Any) -> None:
    # Before torch, since a child's peak memory starts at its parent's size.
    result = import_module(f"ckv_loadtest.bench.{name}").run(*arguments)

    from ckv_loadtest.bench.harness import machine
    from ckv_models.devices import resolve_device

    context = {"benchmark": name, "data": data, "machine": machine(resolve_device("cpu"))}
    report(context | result, _describe(result), as_json)


def _describe(result: dict[str, Any]) -> str:
    figures = [[key.replace("_", " "), _number(x)] for key, x in result.items() if isinstance(x, int | float)]
    if "timings" not in result:
        return table(figures)
    rows = [["µs for each request", "median", "p25", "p75"]]
    for name, timing in result["timings"].items():
        rows.append([name, *(_number(timing[f"{column}_us"]) for column in rows[0][1:])])
    return f"{table(rows)}\n\n{table(figures)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


COMMANDS = (bench,)
