"""Commands that fill a store, serve it, and call the server."""

from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report, table
from ckv_offline.files.columns import ReadOptions
from ckv_server.settings import ServerSettings

_INGEST_BATCH = 5000  # Small enough that a running server's writes wait only briefly for each commit.


@click.command()
@click.argument("events", type=PATH)
@options.store
@options.reading
@options.as_json
def ingest(events: Path, store: str, reading: ReadOptions, as_json: bool) -> None:
    """Load users' histories into a store. Loading an event again adds nothing."""
    from tqdm import tqdm

    from ckv_offline.files.event_file import read_events
    from ckv_store.base import open_store
    from ckv_store.events import Status

    counts: Counter[Status] = Counter()
    with (
        read_events(events, reading) as file,
        closing(open_store(store)) as opened,
        tqdm(desc="ingest", unit=" events", leave=False, disable=None) as progress,
    ):
        for batch in file.events(_INGEST_BATCH):
            counts.update(outcome.status for outcome in opened.append(batch).outcomes)
            progress.update(len(batch))
    result = {
        "accepted": counts[Status.ACCEPTED],
        "duplicates": counts[Status.DUPLICATE],
        "conflicts": counts[Status.CONFLICT],
        "erased": counts[Status.ERASED],
    }
    report(result, ", ".join(f"{count:,} {name}" for name, count in result.items()), as_json)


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


COMMANDS = (ingest, serve, recommend)
