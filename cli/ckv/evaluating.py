"""Commands that run a bundle over an event log."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckv import options
from ckv.options import PATH, report, table
from ckv_models.errors import InputError
from ckv_offline.data.moments import parse_moment
from ckv_offline.files.options import ReadOptions

if TYPE_CHECKING:
    from ckv_models.bundle import Bundle
    from ckv_offline.training.task import ItemFile, Summary

_GATE_FAILED = 3  # 1 is an error, and 2 a wrong use of the command.

_items = click.option("--items", type=PATH, help="A catalogue, whose new items are scored too.")


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option("--k", type=click.IntRange(1, 2**31), default=10, show_default=True, help="The list's length.")
@click.option(
    "--after", metavar="TIME", help="Test on the events after this.  [default: the bundle's --until]"
)
@click.option("--incumbent", type=PATH, help="A bundle to compare with, on the same cases.")
@click.option(
    "--against", type=PATH, help="Another system's recommendations (user, item, rank), to score too."
)
@click.option(
    "--max-drop",
    type=options.Positive(1),
    default=0.05,
    show_default=True,
    help="The share of the incumbent's NDCG, or AUC above chance, that may be lost.",
)
@click.option("--gate", is_flag=True, help=f"Exit with status {_GATE_FAILED} unless the bundle passes.")
@click.option("--visits", is_flag=True, help="Test any bundle on whole baskets.")
@_items
@options.device
@options.threads
@options.reading
@options.as_json
def evaluate(
    bundle: Path,
    events: Path,
    k: int,
    after: str | None,
    incumbent: Path | None,
    against: Path | None,
    max_drop: float,
    gate: bool,
    visits: bool,
    items: Path | None,
    device: str,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
) -> dict[str, Any]:
    """Measure quality on events that training left out, beside baselines."""
    if gate and not incumbent:
        raise click.UsageError("--gate needs an --incumbent to compare with")
    cut = None if after is None else parse_moment(after, "--after")

    from ckv_models.bundle import Bundle
    from ckv_models.devices import prepare
    from ckv_offline.tasks.choice import task_of
    from ckv_offline.training.task import Evaluation

    chosen, new = prepare(device, threads), Bundle.load(bundle)
    task, old = task_of(new), Bundle.load(incumbent) if incumbent else None
    if old and task_of(old) is not task:
        raise InputError(f"a {task.name} model cannot be compared with a {task_of(old).name} model")
    if against:
        new.for_next_item("--against")
    how = Evaluation(k, cut, old, max_drop, visits, against)
    result = task.evaluate(new, task.read(events, reading, _catalogue(items, new)), chosen, how)
    report(result, _describe(result, task.summary(result, how)), as_json)
    if gate and not result["passed"]:
        raise SystemExit(_GATE_FAILED)
    return result


def _catalogue(items: Path | None, bundle: "Bundle") -> "ItemFile | None":
    from ckv_offline.training.task import ItemFile

    if items and not bundle.content:
        raise InputError("--items needs a next-item bundle that was trained with --items")
    return ItemFile(items) if items else None


def _describe(result: dict[str, Any], summary: "Summary") -> str:
    names = {name: name.replace("_", " ") for name in summary.rows if name in result}
    rows = [[shown, *(f"{x:.4f}" for x in result[name].values())] for name, shown in names.items()]
    lines = [summary.heading, table([["", *summary.columns], *rows])]
    if slices := {title: found for title, found in summary.slices.items() if found["cases"]}:
        rows = [
            [title, f"{found['cases']:,}", *(f"{[*found[name].values()][-1]:.4f}" for name in names)]
            for title, found in slices.items()
        ]
        lines += ["", table([[summary.columns[-1], "cases", *names.values()], *rows]), ""]
    outside = _against(result["against_comparison"], result["include_seen"]) if "against" in result else []
    return "\n".join([*lines, *summary.remarks, *outside, *_remarks(result, summary.unknown_targets)])


def _difference(found: dict[str, Any]) -> str:
    interval = found["interval_95"]
    spread = f" (95% interval {interval[0]:+.4f} to {interval[1]:+.4f})" if interval else ""
    return f"{found['difference']:+.4f}{spread}"


def _against(found: dict[str, Any], include_seen: bool) -> list[str]:
    lines = [f"{found['metric'].upper()} against the other system: {_difference(found)}; {found['verdict']}"]
    if first := found.get("first_cases"):
        lines.append(
            "  its one list answers all of a user's cases, while the model follows their events; "
            f"on each user's first case alone: {_difference(first)}; {first['verdict']}"
        )
    notes = {
        "without_list": "have no list in it, and count as its misses",
        "with_short_list": "have a list shorter than --k",
        "with_unknown_items": "are given items that the log lacks; are they spelled as there?",
        "with_seen_items": ""
        if include_seen
        else "are given items that they have seen, which the model leaves out",
    }
    counts = {text: found[f"users_{name}"] for name, text in notes.items() if text}
    return lines + [f"  {count:,} users {text}" for text, count in counts.items() if count]


def _remarks(result: dict[str, Any], if_unknown: str) -> list[str]:
    comparison = result.get("comparison", {})
    unknown = {"model": result["unknown_targets"], "incumbent": comparison.get("incumbent_unknown_targets")}
    lines = [
        f"{n:,} items to predict are unknown to the {name}: {if_unknown}" for name, n in unknown.items() if n
    ]
    if comparison:
        lines.append(f"{comparison['metric'].upper()} against the incumbent: {_difference(comparison)}")
        outcome = "passed" if result["passed"] else "not passed"
        if result["trained_on_test"]:
            outcome += ", as the bundle may have trained on these events"
        elif comparison["verdict"] == "too few users":
            outcome += (
                f", as the test has {comparison['users']} and the gate needs {comparison['fewest_users']}; "
                "test on a longer period, by training with an earlier --until"
            )
        elif not result["passed"] and comparison["verdict"] == "no clear difference":
            outcome += f", as it is more than {comparison['max_drop']:.1%} lower"
        lines.append(f"{comparison['verdict']}; {outcome}")
    return lines


@click.command("top-k")
@click.argument("bundle", type=PATH)
@click.argument("events", type=PATH)
@click.option("--out", type=PATH, required=True, help="The Parquet file to write.")
@click.option("--k", type=click.IntRange(1), default=10, show_default=True, help="Items for each user.")
@click.option("--at", metavar="TIME", help="Answer as of this time.  [default: now]")
@click.option("--include-seen/--exclude-seen", default=None, help="[default: the bundle's rule]")
@_items
@options.device
@options.threads
@options.reading
@options.as_json
def top_k(
    bundle: Path,
    events: Path,
    out: Path,
    k: int,
    at: str | None,
    include_seen: bool | None,
    items: Path | None,
    device: str,
    threads: int | None,
    reading: ReadOptions,
    as_json: bool,
) -> None:
    """Write every user's recommendations to a Parquet file."""
    from ckv_models.bundle import Bundle
    from ckv_models.devices import prepare
    from ckv_offline.insights.top_k import check_output, write_top_k
    from ckv_offline.tasks.choice import task_of

    when = time.time_ns() // 1000 if at is None else parse_moment(at, "--at")
    chosen, model = prepare(device, threads), Bundle.load(bundle).for_next_item("ckv top-k")
    check_output(out, events)
    histories = task_of(model).read(events, reading, _catalogue(items, model))
    histories = histories if at is None else histories.until(when)
    result = write_top_k(model, histories, out, chosen, k=k, time=when, include_seen=include_seen)
    text = (
        f"{out}: {result['rows']:,} rows for {result['users']:,} users, "
        f"of whom {result['popular_users']:,} have no usable history and get popular items"
    )
    report({**result, "model_version": model.version}, text, as_json)
