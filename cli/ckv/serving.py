"""Commands that serve a store and call the server."""

from pathlib import Path

import click

from ckv import options
from ckv.catalogue import catalogue
from ckv.options import PATH, connected, report, table
from ckv.sizing import size
from ckv.stores import store_group
from ckv.swapping import model
from ckv.users import user
from ckv_server.settings import ServerSettings
from collectivekv._channel import Endpoint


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


COMMANDS = (serve, size, recommend, model, user, catalogue, store_group)
