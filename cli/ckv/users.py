"""`ckv user`."""

import json
from dataclasses import asdict
from datetime import datetime

import click

from ckv import options
from ckv.options import connected, report
from collectivekv._channel import Endpoint

_DELETE_SECONDS = 120.0  # A bot's history takes seconds.
_DELAYED = " The bytes leave the store's files when its running backup ends, or at Valkey's next rewrite."


@click.group()
def user() -> None:
    """Read, merge or delete a user's events. Once a server has an app token, these need the admin's."""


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


@user.command()
@click.argument("guest")
@click.argument("account")
@options.endpoint
@options.as_json
def merge(guest: str, account: str, endpoint: Endpoint, as_json: bool) -> None:
    """Move GUEST's events into ACCOUNT's history. It is safe to repeat."""
    with connected(endpoint) as client:
        result = client.merge_users(guest, account, timeout=_DELETE_SECONDS)
    left_out = f" The account had {result.duplicates:,} more already, and {result.erased:,} were erased."
    text = f"Merged {result.merged:,} events." + left_out * bool(result.duplicates or result.erased)
    report(asdict(result), text, as_json)
