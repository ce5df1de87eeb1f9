"""Commands that serve a store and call the server."""

import json
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import click

from ckv import options
from ckv.catalogue import catalogue
from ckv.options import PATH, connected, report, table
from ckv.sizing import size
from ckv.stores import store_group
from ckv_server.settings import ServerSettings
from collectivekv import ModelStatus
from collectivekv._channel import Endpoint

_DELETE_SECONDS = 120.0  # A bot's history takes seconds.
_DELAYED = " The bytes leave the store's files when its running backup ends, or at Valkey's next rewrite."


@click.command()
@click.argument("bundle", type=PATH, envvar="CKV_BUNDLE")
@options.store
@options.from_settings(ServerSettings, "settings")
def serve(bundle: Path, store: str, settings: ServerSettings) -> None:
    """Serve recommendations over gRPC, and with --http-port as JSON too.

    Every option is also a variable: --cache-bytes is CKV_CACHE_BYTES. Give tokens that way, since other
    users of a machine can read a command line.
    """
    if settings.workers > 1 or settings.frontends:
        from ckv_server.workers.supervisor import supervise

        supervise(bundle, store, settings)
    else:
        from ckv_server import app

        app.serve(bundle, store, settings)


@click.command()
@click.argument("user")
@click.option("--k", type=click.IntRange(1, 2**31 - 1), default=10, show_default=True, help="How many items.")
@options.endpoint
@options.as_json
def recommend(user: str, k: int, endpoint: Endpoint, as_json: bool) -> None:
    """Ask a server for a user's recommendations."""
    with connected(endpoint) as client:
        reply = client.recommend(user, k)
    source = "the model" if reply.source == "model" else "popularity, as the user has no usable history"
    rows = [["item", "score"], *([item.item_id, f"{item.score:.4f}"] for item in reply.items)]
    result = {
        "items": [{"item_id": item.item_id, "score": item.score} for item in reply.items],
        "source": reply.source,
        "model_version": reply.model_version,
    }
    report(result, f"From {source} (version {reply.model_version}):\n{table(rows)}", as_json)


@click.group()
def model() -> None:
    """Swap the model of a store's servers. Those with a --target need its admin token."""


@model.command()
@click.argument("bundle")
@options.endpoint
@options.as_json
def load(bundle: str, endpoint: Endpoint, as_json: bool) -> None:
    """Serve BUNDLE: a path on the server, absolute or relative to its --model-root."""
    with connected(endpoint) as client:
        _report_status(client.load_model(bundle), as_json)


@model.command()
@click.option(
    "--to", "version", metavar="VERSION", help="The version wanted. With it, a repeat changes nothing."
)
@click.option("--immediate", is_flag=True, help="Switch without first encoding recent users.")
@options.endpoint
@options.as_json
def rollback(version: str | None, immediate: bool, endpoint: Endpoint, as_json: bool) -> None:
    """Return to the model that the last swap replaced. Without --to, a second rollback undoes the first."""
    if version == "":
        raise click.BadParameter("it is empty; `ckv model status` shows the versions", param_hint="--to")
    with connected(endpoint) as client:
        _report_status(client.rollback_model(model_version=version or "", immediate=immediate), as_json)


@model.command()
@options.endpoint
@options.as_json
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show which model is serving."""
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
    back = (
        f"; a rollback would serve {status.previous_model_version}" if status.previous_model_version else ""
    )
    report(asdict(status), f"Serving {status.model_version}{back}", as_json)


@click.group()
def user() -> None:
    """Read or delete one user's events. Once a server has an app token, these need the admin's."""


@user.command()
@click.argument("user_id", metavar="USER")
@options.endpoint
def history(user_id: str, endpoint: Endpoint) -> None:
    """Print USER's events as JSON Lines, oldest first."""
    with connected(endpoint) as client:
        token = ""
        while True:
            page = client.get_history(user_id, page_size=1000, page_token=token)
            for event in page.events:
                click.echo(json.dumps(asdict(event), default=datetime.isoformat))
            if not (token := page.next_page_token):
                return


@user.command()
@click.argument("user_id", metavar="USER")
@options.endpoint
@options.as_json
def delete(user_id: str, endpoint: Endpoint, as_json: bool) -> None:
    """Erase USER's events and codes. Backups, exports and trained weights are not changed."""
    with connected(endpoint) as client:
        erased = client.delete_user(user_id, timeout=_DELETE_SECONDS)
    report({"erasure_delayed": not erased}, "Deleted." + ("" if erased else _DELAYED), as_json)


@user.command("delete-events")
@click.argument("user_id", metavar="USER")
@click.argument("event_ids", metavar="EVENT_ID...", nargs=-1, required=True)
@options.endpoint
@options.as_json
def delete_events(user_id: str, event_ids: tuple[str, ...], endpoint: Endpoint, as_json: bool) -> None:
    """Erase some of USER's events. `ckv user history` shows their ids."""
    with connected(endpoint) as client:
        result = client.delete_events(user_id, event_ids, timeout=_DELETE_SECONDS)
    text = f"Deleted {result.deleted:,} of {len(set(event_ids)):,} events."
    report(asdict(result), text + (_DELAYED if result.erasure_delayed else ""), as_json)


COMMANDS = (serve, size, recommend, model, user, catalogue, store_group)
