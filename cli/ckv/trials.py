"""Commands that try the product out and measure it."""

from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.options import PATH, report, table
from ckv_offline.files.columns import ReadOptions


@click.command()
@options.as_json
def demo(as_json: bool) -> None:
    """Train, serve and load-test on a synthetic log, then exit."""
    from ckv.demo import describe, run_demo

    result = run_demo()
    report(result, describe(result), as_json)


@click.command()
@options.target
@click.option("--events", type=PATH, required=True, help="A log to copy the test users' histories from.")
@click.option("--rate", type=options.Positive(1e6), required=True, help="Requests a second.")
@click.option("--duration", type=options.Positive(86_400), required=True, help="Seconds.")
@click.option("--users", type=click.IntRange(1, 10**7), default=500, show_default=True, help="Test users.")
@click.option(
    "--k", type=click.IntRange(1, 10**6), default=10, show_default=True, help="Items in each reply."
)
@click.option(
    "--timeout",
    type=options.Positive(3600),
    default=5.0,
    show_default=True,
    help="Each deadline, in seconds.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@options.reading
@options.as_json
def loadtest(
    target: str,
    events: Path,
    rate: float,
    duration: float,
    users: int,
    k: int,
    timeout: float,
    seed: int,
    reading: ReadOptions,
    as_json: bool,
) -> None:
    """Send open-loop Poisson traffic in which every request carries a new event.

    Its users have reserved ids, and are deleted at the end.
    """
    from ckv_loadtest.generator import run_load
    from ckv_loadtest.traffic import Traffic
    from ckv_offline.files.event_file import read_histories

    result = run_load(
        target, Traffic(read_histories(events, reading), users, k, seed), rate, duration, timeout
    )
    for warning in result["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
    report(result, _describe_load(result), as_json)


def _describe_load(result: dict[str, Any]) -> str:
    codes = "".join(f", {count} {code}" for code, count in result["errors_by_code"].items())
    text = (
        f"{result['requests']:,} requests: {result['offered_rate']:.1f} a second offered, "
        f"{result['achieved_rate']:.1f} achieved, {result['errors']} errors{codes}"
    )
    if result["p50_ms"] is not None:
        figures = ", ".join(
            f"{name} {result[name + '_ms']:.2f}" for name in ("p50", "p90", "p99", "p999", "max")
        )
        text += f"\nlatency from the scheduled send, in ms: {figures}"
    return text


@click.command()
@click.argument("name", type=click.Choice(["attention", "step"]))
@click.option("--shape", type=click.Choice(["reference", "default"]), default="reference", show_default=True)
@click.option("--model", type=click.Choice(["sasrec", "hstu"]), default="sasrec", show_default=True)
@click.option("--batch", type=click.IntRange(1, 4096), default=32, show_default=True)
@click.option(
    "--seconds", type=options.Positive(600), default=3.0, show_default=True, help="For each contender."
)
@click.option("--threads", type=click.IntRange(1), default=1, show_default=True)
@options.device
@options.as_json
def bench(
    name: str, shape: str, model: str, batch: int, seconds: float, threads: int, device: str, as_json: bool
) -> None:
    """Time ours beside the baselines, in one run, on synthetic weights and codes."""
    from ckv_loadtest.bench.harness import SHAPES, machine
    from ckv_models.devices import prepare

    chosen = prepare(device, threads)
    config = replace(SHAPES[shape], kind=model, time_buckets=64 if model == "hstu" else 1)
    result = import_module(f"ckv_loadtest.bench.{name}").run(config, batch, seconds, chosen)
    result |= {"benchmark": name, "shape": asdict(config), "batch": batch, "machine": machine(chosen)}
    rows = [["µs for each request", "median", "p25", "p75"]]
    rows += [
        [who, *(f"{t[key]:.1f}" for key in ("median_us", "p25_us", "p75_us"))]
        for who, t in result["timings"].items()
    ]
    ratios = [
        f"{key.replace('_', ' ')}: {value:.1f}×" for key, value in result.items() if key.startswith("speedup")
    ]
    report(result, "\n".join([table(rows), *ratios]), as_json)


COMMANDS = (demo, loadtest, bench)
