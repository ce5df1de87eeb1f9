"""`ckv model`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, connected, report, table
from collectivekv import LiveQuality, ModelStatus
from collectivekv._channel import Endpoint


@click.group()
def model() -> None:
    """Swap the model of a store's servers. Those with a --target need its admin token."""


@model.command()
@click.argument("bundle")
@click.option(
    "--traffic-share",
    type=click.FloatRange(0, 1),
    help="Serve it as a canary, to this share of users.",
)
@options.endpoint
@options.as_json
def load(bundle: str, traffic_share: float | None, endpoint: Endpoint, as_json: bool) -> None:
    """Serve BUNDLE: a path on the server, absolute or relative to its --model-root."""
    with connected(endpoint) as client:
        _report_status(client.load_model(bundle, traffic_share=traffic_share), as_json)


@model.command()
@click.argument("version", default="")
@options.endpoint
@options.as_json
def promote(version: str, endpoint: Endpoint, as_json: bool) -> None:
    """Serve the canary to everybody. With its VERSION, a repeat changes nothing."""
    with connected(endpoint) as client:
        _report_status(client.promote_canary(model_version=version), as_json)


@model.command()
@options.endpoint
@options.as_json
def drop(endpoint: Endpoint, as_json: bool) -> None:
    """Return the canary's users to the current model."""
    with connected(endpoint) as client:
        _report_status(client.drop_canary(), as_json)


@model.command()
@click.option("--to", "version", metavar="VERSION", help="The version wanted, which makes repeats safe.")
@click.option("--immediate", is_flag=True, help="Switch without first encoding recent users.")
@options.endpoint
@options.as_json
def rollback(version: str | None, immediate: bool, endpoint: Endpoint, as_json: bool) -> None:
    """Return to the model that the last swap replaced. Without --to, a second rollback undoes the first.

    It drops any canary, and without --to it then does no more.
    """
    if version == "":
        raise click.BadParameter("it is empty; `ckv model status` shows the versions", param_hint="--to")
    with connected(endpoint) as client:
        _report_status(client.rollback_model(model_version=version or "", immediate=immediate), as_json)


@model.command()
@options.endpoint
@options.as_json
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show which models are serving, and how often their replies hold a user's next event."""
    with connected(endpoint) as client:
        _report_status(client.get_model(), as_json)


@model.command()
@options.store
@click.option("--out", type=PATH, required=True, help="The bundle to write.")
@options.as_json
def fetch(store: str, out: Path, as_json: bool) -> None:
    """Copy out the model that a store's servers serve, to retrain it or to compare with it."""
    from ckv_server.control.deployment import save_wanted
    from ckv_store.base import open_store

    with closing(open_store(store, create=False)) as opened:
        version = save_wanted(opened, out)
    report({"model_version": version}, f"Wrote model {version} to {out}", as_json)


def _report_status(status: ModelStatus, as_json: bool) -> None:
    for warning in status.warnings:
        click.echo(f"Warning: {warning}", err=True)
    text = f"Serving {status.model_version}"
    if status.canary_version:
        text += f", and the canary {status.canary_version} to {100 * status.canary_share:g}% of users"
    elif status.previous_model_version:
        text += f"; a rollback would serve {status.previous_model_version}"
    if any(quality.next_events for quality in status.live_quality):
        roles = {status.canary_version: "canary", status.model_version: "current"}
        rows = [["model", "role", "next events", "hit rate", "95% interval", "items recommended"]]
        rows += [
            [each.model_version, roles.get(each.model_version, "previous"), *_figures(each)]
            for each in status.live_quality
        ]
        text += f"\n{table(rows)}"
    report(asdict(status), text, as_json)


def _figures(quality: LiveQuality) -> list[str]:
    rates = [f"{quality.hit_rate:.3f}", f"{quality.hit_rate_low:.3f} to {quality.hit_rate_high:.3f}"]
    shown = f"{quality.recommended_items:,} of {quality.catalogue_items:,}" if quality.catalogue_items else ""
    return [f"{quality.next_events:,}", *(rates if quality.next_events else ["", ""]), shown]
