"""Commands that draw more than recommendations from a trained model."""

import json
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ckv import options
from ckv.bundles import read_log
from ckv.options import PATH, connected, report, table
from ckv_offline.data.moments import parse_moment
from ckv_offline.files.options import ReadOptions
from collectivekv._channel import Endpoint

_EPOCH = datetime.fromtimestamp(0, UTC)
_ITEMS_SHOWN = 4
_AUDIT_FAILED = 3
_AUDIT_TIMEOUT = 120  # Seconds for one call, which may rebuild a long history.


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH, required=False)
@click.option("--user", required=True, help="Whose history to examine.")
@click.option("--item", required=True, help="The item whose score to explain.")
@click.option(
    "--parts",
    type=click.IntRange(1, 10),
    default=6,
    show_default=True,
    help="Parts of the history. Each doubles the work.",
)
@click.option("--at", metavar="TIME", help="Score as of this time.  [default: now]")
@options.reading
@options.endpoint
@options.as_json
def explain(
    bundle: Path,
    events: Path | None,
    user: str,
    item: str,
    parts: int,
    at: str | None,
    reading: ReadOptions,
    endpoint: Endpoint,
    as_json: bool,
) -> None:
    """Show which parts of a user's history raised an item's score.

    Without EVENTS, the history comes from the server at --target.
    """
    if events and click.get_current_context().get_parameter_source("target") is ParameterSource.COMMANDLINE:
        raise click.UsageError("give EVENTS or --target, not both")
    when = time.time_ns() // 1000 if at is None else parse_moment(at, "--at")

    from ckv_models.bundle import Bundle
    from ckv_offline.insights import explanation

    model = Bundle.load(bundle).for_next_item("ckv explain")
    if events:
        histories = read_log(events, reading)
    else:
        histories = explanation.one_history(model, user, _served_history(endpoint, user, item, model.version))
    result = explanation.explain(
        model, histories.until(None if at is None else when), user, item, parts, when
    )
    report(result, _describe_explanation(result), as_json)


def _served_history(
    endpoint: Endpoint, user_id: str, item_id: str, version: str
) -> list[tuple[int, str, str]]:
    events, token = [], None
    with connected(endpoint) as client:
        while token != "":
            page = client.get_history(user_id, page_size=1000, page_token=token or "")
            token = page.next_page_token
            for event in page.events:
                assert isinstance(event.time, datetime)
                events.append(
                    ((event.time - _EPOCH) // timedelta(microseconds=1), event.item_id, event.event_type)
                )
        if (served := client.rank(user_id, [item_id]).model_version) != version:
            click.echo(
                f"Warning: the server gives this user model {served}, and BUNDLE is {version}", err=True
            )
    return events


def _describe_explanation(result: dict[str, Any]) -> str:
    lines = [
        f"{result['item_id']} scores {result['score']:.3f} for {result['user_id']}, "
        f"and {result['last_item_score']:.3f} from their last item, {result['last_item_id']}, alone",
        f"it ranks {result['rank']:,} of {result['ranked_items']:,}; for a user with no history it ranks "
        f"{result['no_history_rank']:,}, with a popularity of {result['no_history_score']:.3g}",
    ]
    rows = [["items, newest first", "events before the last", "contribution"]]
    for part in result["contributions"]:
        items, (near, far) = part["item_ids"], part["events_back"]
        shown = ", ".join(items[:_ITEMS_SHOWN]) + (", …" if len(items) > _ITEMS_SHOWN else "")
        rows.append([shown, f"{near} to {far}" if far > near else str(near), f"{part['contribution']:+.3f}"])
    if result["contributions"]:
        lines.append(table([*rows, ["sum", "", f"{result['difference']:+.3f}"]]))
    if result["events_too_old"]:
        lines.append(f"{result['events_too_old']:,} older events cannot affect the score")
    if result["filtered_as_seen"]:
        lines.append("the user has seen this item, so by default the server does not recommend it")
    return "\n".join(lines)


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option("--k", type=click.IntRange(1, 100), default=5, show_default=True, help="Items to ask about.")
@click.option("--yes", multiple=True, metavar="ITEM", help="An item that they liked. Repeatable.")
@click.option("--no", multiple=True, metavar="ITEM", help="One that they did not. Repeatable.")
@click.option(
    "--shortlist",
    type=click.IntRange(1, 500),
    default=10,
    show_default=True,
    help="Items that the request allows.",
)
@click.option("--simulate", is_flag=True, help="Also compare K answers with K about the most popular items.")
@click.option("--new-users", type=PATH, help="Simulate on this log's users.  [default: half of EVENTS']")
@options.reading
@options.as_json
def onboarding(
    bundle: Path,
    events: Path,
    k: int,
    yes: tuple[str, ...],
    no: tuple[str, ...],
    shortlist: int,
    simulate: bool,
    new_users: Path | None,
    reading: ReadOptions,
    as_json: bool,
) -> None:
    """Choose the items to ask a new user about, and turn their answers into a request."""
    simulate = simulate or new_users is not None
    if simulate and (yes or no):
        raise click.UsageError("a simulation starts from no answers, so it takes no --yes or --no")

    from ckv_models.bundle import Bundle
    from ckv_offline.insights import onboarding_trial
    from ckv_offline.insights.onboarding import onboard

    model, histories = Bundle.load(bundle).for_next_item("ckv onboarding"), read_log(events, reading)
    result = onboard(model, histories, k, yes, no, shortlist)
    if simulate:
        new = read_log(new_users, reading) if new_users else None
        result["simulation"] = onboarding_trial.simulate(model, histories, k, new)
    report(result, _describe_onboarding(result), as_json)


def _describe_onboarding(result: dict[str, Any]) -> str:
    rows = [["ask about", "chance of yes", "bits gained"]]
    rows += [
        [item["item_id"], f"{item['chance_of_yes']:.0%}", f"{item['information_bits']:.3f}"]
        for item in result["items"]
    ]
    lines = [table(rows), f"Recommend request for the answers so far: {json.dumps(result['request'])}"]
    if simulation := result.get("simulation"):
        rows = [["questions", "list", "users", "NDCG@10", "popular", "difference", "95% interval"]]
        for row in simulation["comparisons"]:
            names = (row[key].replace("_", " ") for key in ("asking", "list"))
            figures = (f"{row[key]:.4f}" for key in ("ndcg@10", "popular_ndcg@10"))
            interval = "{:+.4f} to {:+.4f}".format(*row["interval_95"])
            rows.append([*names, f"{row['users']:,}", *figures, f"{row['difference']:+.4f}", interval])
        lines += [f"\nAgainst {simulation['questions']} answers about the most popular items:", table(rows)]
    return "\n".join(lines)


@click.command("audit-deletion")
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option(
    "--users", type=click.IntRange(1, 10_000), default=200, show_default=True, help="Users to test."
)
@click.option(
    "--share", type=options.Positive(1), default=0.1, show_default=True, help="Of their events, to delete."
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@options.reading
@options.as_json
def audit_deletion(
    bundle: Path, events: Path, users: int, share: float, seed: int, reading: ReadOptions, as_json: bool
) -> None:
    """Check that DeleteEvents leaves no trace, on a temporary server and store."""
    from ckv_loadtest.deletion_audit import audit, draw_cases
    from ckv_loadtest.local_server import LocalServer
    from ckv_models.bundle import Bundle
    from collectivekv import Client, ClientError

    model = Bundle.load(bundle).for_next_item("ckv audit-deletion")
    cases = draw_cases(model, read_log(events, reading), users, share, seed)
    with (
        tempfile.TemporaryDirectory(prefix="ckv-audit-") as store,
        LocalServer(bundle, Path(store), "--log-level", "warning") as server,
        Client(server.target, timeout=_AUDIT_TIMEOUT) as client,
    ):
        try:
            result = {"model_version": model.version, **audit(client, Path(store), cases)}
        except ClientError as error:
            raise click.ClickException(f"the temporary server: {error}") from error
    report(result, _describe_audit(result), as_json)
    if not result["passed"]:
        raise SystemExit(_AUDIT_FAILED)


def _describe_audit(result: dict[str, Any]) -> str:
    sides, quality = (result["after_deletion"], result["control"]), result["quality"]
    rows = [["against users who never had them", "after deletion", "control: before it"]]
    for key in ("same_history", "same_seen_items", "same_scores"):
        rows.append([f"users with the {key.replace('_', ' ')}", *(f"{side[key]:.1%}" for side in sides)])
    rows.append(["largest gap in a score", *(f"{side['largest_score_gap']:.2g}" for side in sides)])
    rows.append(
        ["their ids in the store's files", *("yes" if side["ids_on_disk"] else "no" for side in sides)]
    )
    why = "the control did not differ" if sides[0]["equal"] else "the deletion left a trace"
    kept = "" if quality["kept"] is None else f", {quality['kept']:.1%} kept"
    low, high = quality["difference_interval_95"]
    return f"""\
Deleted {result["deleted_events"]:,} of the {result["events"]:,} events of {result["users"]:,} users
{table(rows)}
NDCG@10 went from {quality["ndcg@10_before"]:.4f} to {quality["ndcg@10_after"]:.4f}{kept} \
(95% interval of the change {low:+.4f} to {high:+.4f}); {quality["top_10_overlap"]:.0%} of each top 10 stayed
{"passed" if result["passed"] else f"failed: {why}"}"""


COMMANDS = (explain, onboarding, audit_deletion)
