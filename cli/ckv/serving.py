"""Commands that serve a store and call the server."""

from dataclasses import asdict
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report, table
from ckv_server.settings import ServerSettings


@click.command()
@click.argument("bundle", type=PATH, envvar="CKV_BUNDLE")
@options.store
@options.from_settings(ServerSettings, "settings")
def serve(bundle: Path, store: str, settings: ServerSettings) -> None:
    """Serve recommendations over gRPC.

    Every option is also a variable: --cache-bytes is CKV_CACHE_BYTES.
    """
    from ckv_server import app

    app.serve(bundle, store, settings)


@click.command()
@click.argument("user")
@click.option("--k", type=click.IntRange(1, 2**31 - 1), default=10, show_default=True, help="How many items.")
@options.target
@options.as_json
def recommend(user: str, k: int, target: str, as_json: bool) -> None:
    """Ask a server for a user's recommendations."""
    from collectivekv import Client, ClientError

    try:
        with Client(target) as client:
            reply = client.recommend(user, k)
    except ClientError as error:
        raise click.ClickException(f"the server at {target} did not answer: {error}") from error
    source = "the model" if reply.source == "model" else "popularity, as the user has no usable history"
    rows = [["item", "score"], *([item.item_id, f"{item.score:.4f}"] for item in reply.items)]
    result = {
        "items": [asdict(item) for item in reply.items],
        "source": reply.source,
        "model_version": reply.model_version,
    }
    report(result, f"From {source} (version {reply.model_version}):\n{table(rows)}", as_json)


COMMANDS = (serve, recommend)
