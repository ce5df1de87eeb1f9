"""Commands that serve a store and call the server."""

from pathlib import Path

import click

from ckv import options
from ckv.catalogue import catalogue
from ckv.options import PATH
from ckv.recommending import recommend
from ckv.sizing import size
from ckv.stores import store_group
from ckv.swapping import model
from ckv.users import user
from ckv_server.settings import ServerSettings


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


COMMANDS = (serve, size, recommend, model, user, catalogue, store_group)
