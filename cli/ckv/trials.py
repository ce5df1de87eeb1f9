"""Commands that try the product out."""

from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, Positive, report, table
from ckv.reading import reading
from ckv_offline.files.options import ReadOptions
from collectivekv._channel import Endpoint


@click.command()
@options.as_json
def demo(as_json: bool) -> None:
    """Train, serve and load-test on a synthetic log, then exit."""
    from ckv.demo import describe, run_demo

    result = run_demo()
    report(result, describe(result), as_json)


@click.command(context_settings={"show_default": True})
@options.endpoint
@click.option("--events", type=PATH, required=True, help="A log to copy the test users' histories from.")
@click.option("--rate", type=Positive(1e6), required=True, help="Requests a second.")
@click.option("--duration", type=Positive(86_400), required=True, help="Seconds, for each rate tried.")
@click.option(
    "--max-p99-ms", type=Positive(3.6e6), help="Search from --rate for the highest rate within this."
)
@click.option("--stream", is_flag=True, help="Use StreamRecommend.")
@click.option(
    "--connections", type=click.IntRange(1, 512), default=1, help="Give at least one for each server worker."
)
@click.option("--users", type=click.IntRange(1, 10**7), default=500, help="How many test users.")
@click.option(
    "--skew", type=Positive(10), help="Ask for the n-th user in proportion to n^-SKEW.  [default: evenly]"
)
@click.option(
    "--synthesize",
    is_flag=True,
    help="Make up users with the log's lengths and rates. It is not anonymisation.",
)
@click.option("--k", type=click.IntRange(1, 10**6), default=10, help="Items in each reply.")
@click.option("--timeout", type=Positive(3600), default=5.0, help="Each request's deadline, in seconds.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--report", "page", type=PATH, help="An HTML report to write.")
@reading
@options.as_json
def loadtest(
    endpoint: Endpoint,
    events: Path,
    rate: float,
    duration: float,
    max_p99_ms: float | None,
    stream: bool,
    connections: int,
    users: int,
    skew: float | None,
    synthesize: bool,
    k: int,
    timeout: float,
    seed: int,
    page: Path | None,
    reading: ReadOptions,
    as_json: bool,
) -> None:
    """Send open-loop Poisson traffic in which every request carries a new event.

    Its users have reserved ids, and are deleted at the end.
    """
    from ckv_loadtest.generator import Load, run_load
    from ckv_loadtest.report import Report
    from ckv_loadtest.traffic import Traffic
    from ckv_offline.files.event_file import read_histories

    if page and (page.is_dir() or not page.resolve().parent.is_dir()):
        raise click.ClickException(f"--report must name a file in an existing directory, and {page} does not")
    if synthesize and skew:
        raise click.UsageError("--synthesize takes each user's rate from the log, so it cannot have --skew")
    log = read_histories(events, reading)
    if synthesize:
        from ckv_loadtest.synthesis import SyntheticTraffic, popular_items

        traffic: Traffic = SyntheticTraffic(log, popular_items(endpoint, k), users, k, seed)
    else:
        traffic = Traffic(log, users, k, seed, skew or 0.0)
    load = Load(rate, duration, timeout, stream, max_p99_ms, connections)
    found = Report(run_load(endpoint, traffic, load), max_p99_ms)
    for warning in found.result["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
    report(found.result, found.text(), as_json)
    if page:
        try:
            page.write_text(found.html(endpoint.target), "utf-8")
        except OSError as error:
            raise click.ClickException(f"cannot write {page}: {error.strerror}") from error


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option("--k", type=click.IntRange(1, 10**6), default=10, show_default=True, help="The list's length.")
@options.endpoint
@reading
@options.as_json
def replay(
    bundle: Path, events: Path, k: int, endpoint: Endpoint, reading: ReadOptions, as_json: bool
) -> None:
    """Check that a server of BUNDLE ranks held-out events as evaluation does.

    Its users have reserved ids, and are deleted at the end.
    """
    from ckv_loadtest import replay
    from ckv_models.bundle import Bundle
    from ckv_offline.files.event_file import read_histories
    from ckv_offline.metrics.ranks import metrics
    from ckv_offline.tasks.next_item.evaluation import held_out_cases
    from ckv_offline.tasks.next_item.ranking import model_ranks

    loaded = Bundle.load(bundle).for_next_item("ckv replay")
    cases = held_out_cases(loaded, read_histories(events, reading))
    found = {
        "served": replay.replay(endpoint, cases, loaded.version, k),
        "offline": metrics(model_ranks(loaded.model, cases, loaded.rules.include_seen), k, cases.groups),
    }
    rows = [[name, *(f"{value:.4f}" for value in figures.values())] for name, figures in found.items()]
    report(
        {"cases": len(cases.firsts), **found},
        table([[f"{len(cases.firsts):,} cases", f"HR@{k}", f"NDCG@{k}"], *rows]),
        as_json,
    )


COMMANDS = (demo, loadtest, replay)
