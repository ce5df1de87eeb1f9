"""`ckv size`."""

from pathlib import Path
from typing import Any

import click

from ckv import options
from ckv.options import PATH, ByteSize, Positive, report, table
from ckv_loadtest.sizing.plan import Demand, check_demand, plan

_COUNT = click.IntRange(1, 10**12)
_MOST_HISTORY = 10_000  # As many as a load-test user may have.


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--users", type=_COUNT, required=True, help="How many users have a history.")
@click.option("--history", type=click.IntRange(1, _MOST_HISTORY), required=True, help="Events for each user.")
@click.option("--rate", type=Positive(1e9), required=True, help="Requests a second at the peak.")
@click.option("--active-users", type=_COUNT, help="How many to keep resident.  [default: all]")
@click.option(
    "--cache-bytes", type=ByteSize(), default="32GiB", show_default=True, help="The most for one replica."
)
@click.option(
    "--replica-rate",
    type=Positive(1e9),
    help="One replica's peak requests a second.  [default: measured here]",
)
@click.option("--event-bytes", type=Positive(1e6), help="An event's size in your store.")
@click.option(
    "--cold-share",
    type=click.FloatRange(0, 1),
    default=0.0,
    help="The share of requests that need a rebuild.  [default: 0]",
)
@click.option(
    "--rebuild-percent",
    type=click.IntRange(1, 100),
    default=Demand.rebuild_percent,
    show_default=True,
    help="As for ckv serve.",
)
@click.option("--seconds", type=Positive(600), default=10, show_default=True, help="How long to measure.")
@options.device
@options.as_json
def size(
    bundle: Path,
    users: int,
    history: int,
    rate: float,
    active_users: int | None,
    cache_bytes: int,
    replica_rate: float | None,
    event_bytes: float | None,
    cold_share: float,
    rebuild_percent: int,
    seconds: float,
    device: str,
    as_json: bool,
) -> None:
    """Work out memory and replicas, by serving BUNDLE on this machine to synthetic users."""
    demand = Demand(
        users, active_users or users, history, rate, cache_bytes, event_bytes, cold_share, rebuild_percent
    )
    check_demand(demand)

    from ckv_loadtest.sizing.measuring import measure

    result = plan(measure(bundle, demand, device, seconds, replica_rate), demand)
    report(result, _describe(result, given_rate=replica_rate is not None), as_json)


def _describe(result: dict[str, Any], given_rate: bool) -> str:
    figures, full = result["figures"], result["full_cache"]
    partial = figures["partial_seconds"]
    rows = [
        ["", "this bundle", "a full cache"],
        ["a resident user", _bytes(figures["bytes_per_user"]), _bytes(figures["full_kv_bytes_per_user"])],
    ]
    for key, label in {
        "resident_bytes": f"{result['demand']['active_users']:,} of them",
        "replicas_for_memory": "replicas to hold them",
        "replicas_for_rate": f"replicas for {result['demand']['rate']:,.0f} requests a second",
        "replicas": "replicas",
        "cache_bytes_per_replica": "--cache-bytes of each",
        "memory_bytes_per_replica": "memory of each",
        "memory_bytes": "memory of all",
    }.items():
        rows.append([label, *(_bytes(x[key]) if "bytes" in key else f"{x[key]:,}" for x in (result, full))])
    lines = [
        table(rows),
        "",
        f"One replica peaks at {figures['replica_rate']:,.0f} requests a second"
        f" ({'as given' if given_rate else 'measured'}), and is planned for"
        f" {result['target_rate_per_replica']:,.0f}.",
        f"Encoding a user afresh takes {1000 * figures['rebuild_seconds']:,.1f} ms"
        + (f", and a partial reply's events {1000 * partial:,.1f} ms." if partial else "."),
        "A swap to a refresh rebuilds nobody. After a full retrain the active users cost"
        f" {result['rebuild_replica_hours']:,.1f} replica-hours, and are all warm in"
        f" {result['hours_to_warm_after_retrain']:,.1f} hours at --rebuild-percent"
        f" {result['demand']['rebuild_percent']}.",
    ]
    if result["stored_event_bytes"] is not None:
        lines.append(f"One copy of the events takes {_bytes(result['stored_event_bytes'])} in the store.")
    return "\n".join(lines)


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} PB"
