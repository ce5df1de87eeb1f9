"""The tables of docs/results/insights.md."""

from ckv_offline.research.markdown import table
from docgen.performance import Results
from docgen.performance_tables import Result, with_hardware

_ITEMS_SHOWN = 4
_LISTS = {
    ("one_at_a_time", "request"): "One at a time; the server's reply",
    ("all_at_once", "request"): "All at once; the server's reply",
    ("one_at_a_time", "shortlist_order"): "One at a time; `allow` in its own order",
    ("one_at_a_time", "events_only"): "One at a time; the reply without `allow`",
    ("none", "events_only"): "No questions; popular items",
}


def _explanation(result: Result) -> str:
    rows = [
        [
            ", ".join(part["item_ids"][:_ITEMS_SHOWN]) + ", …" * (len(part["item_ids"]) > _ITEMS_SHOWN),
            " to ".join(dict.fromkeys(map(str, part["events_back"]))),
            f"{part['contribution']:+.3f}",
        ]
        for part in result["contributions"]
    ]
    header = ["Items, newest first", "Events before the last", "Contribution"]
    return (
        f"Item {result['item_id']} scores {result['score']:.3f} for user {result['user_id']}, and "
        f"{result['last_item_score']:.3f} from their last item, {result['last_item_id']}, alone.\n\n"
        + table(header, [*rows, ["Sum", "", f"{result['difference']:+.3f}"]])
    )


def _onboarding(models: Results) -> str:
    def cell(result: Result, asking: str, shown: str) -> str:
        [row] = [
            r for r in result["simulation"]["comparisons"] if (r["asking"], r["list"]) == (asking, shown)
        ]
        return "{:.3f} against {:.3f}: {:+.3f} ({:+.3f} to {:+.3f})".format(
            row["ndcg@10"], row["popular_ndcg@10"], row["difference"], *row["interval_95"]
        )

    users = [f"{result['simulation']['comparisons'][0]['users']:,}" for result in models.values()]
    rows = [[title, *(cell(result, *key) for result in models.values())] for key, title in _LISTS.items()]
    header = ["Five answers, and the list shown", *(f"`{name}`" for name in models)]
    return table(header, [["Users tested", *users], *rows])


def _audit(audit: Result) -> str:
    sides, quality = (audit["after_deletion"], audit["control"]), audit["quality"]
    rows = [
        *(
            [f"Users with the {key.replace('_', ' ')}", *(f"{side[key]:.1%}" for side in sides)]
            for key in ("same_history", "same_seen_items", "same_scores")
        ),
        ["The largest gap in a score", *(f"{side['largest_score_gap']:.2g}" for side in sides)],
        ["Their ids in the store's files", *("yes" if side["ids_on_disk"] else "no" for side in sides)],
    ]
    low, high = quality["difference_interval_95"]
    return (
        f"It deleted {audit['deleted_events']:,} of the {audit['events']:,} events of {audit['users']} "
        f"users, and {'passed' if audit['passed'] else '**failed**'}. NDCG@10 went from "
        f"{quality['ndcg@10_before']:.4f} to {quality['ndcg@10_after']:.4f} ({low:+.4f} to {high:+.4f}), and "
        f"{quality['top_10_overlap']:.0%} of each top ten stayed.\n\n"
        + table(["Against twins who never had them", "After the deletion", "Control: before it"], rows)
    )


def _drift(models: Results) -> str:
    def cell(found: Result | None) -> str:
        if not found:
            return ""
        return f"{found['distance']:.2f} ({', '.join(f'{share:.0%}' for share in found['alerts'].values())})"

    kinds = max((model["traffic"] for model in models.values()), key=len)
    rows = [
        [
            kind.capitalize().replace("1 events", "event"),
            *(cell(m["traffic"].get(kind)) for m in models.values()),
        ]
        for kind in kinds
    ]
    return with_hardware(table(["Traffic", *(f"`{name}`" for name in models)], rows), *models.values())


def tables(measured: Results) -> dict[str, str]:
    def by_model(command: str, *models: str) -> Results:
        return {model: measured[f"insights/{command}-{model}"] for model in models}

    return {
        "explanation": _explanation(measured["insights/explain"]),
        "onboarding": _onboarding(by_model("onboarding", "half", "ml-1m")),
        "audit": _audit(measured["insights/audit"]),
        "drift": _drift(by_model("drift", "half", "ml-1m", "hstu")),
    }
