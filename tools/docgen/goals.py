"""The goals for quality, each beside what the benchmark's JSON says of it."""

from collections.abc import Iterator
from statistics import fmean

from ckv_offline.research.markdown import table
from ckv_offline.research.quality.cells import Result, Results
from ckv_offline.research.quality.repeats_tables import gain

Goal = tuple[str, str, bool]  # What, the figure, and whether it is met.

LOGS = {"online-retail": "Online Retail", "lastfm-100": "Last.fm"}


def kept(figures: Result) -> float:
    return figures["ndcg@10"] / figures["full_ndcg@10"]


def best_counting(result: Result) -> float:
    return result[result["counting"]["best"]]["ndcg@10"]


def _collective(results: Results, task: str) -> dict[str, Result]:
    return {name: r for name, r in results.items() if name.startswith(task) and name.endswith("/collective")}


def _none_worse(what: str, cells: dict[str, Result]) -> Goal:
    worse = sum(cell["interval_95"][1] < 0 for cell in cells.values())
    return f"No {what} worse than its full cache beyond the interval", f"{worse} of {len(cells)}", not worse


def _next_item(results: Results) -> Iterator[Goal]:
    cells = _collective(results, "next-item/")
    mean = fmean(kept(cell) for name, cell in cells.items() if "by-time" not in name)
    yield (
        "[Next item](quality.md#next-item): 99% of the full cache's NDCG@10, on average",
        f"{mean:.1%}",
        mean >= 0.99,
    )
    yield _none_worse("next-item model", cells)
    for data, name, published in (("ml-1m", "MovieLens-1M", 0.182), ("amazon-beauty", "Beauty", 0.053)):
        ours = cells[f"next-item/{data}/sasrec/collective"]["ndcg@10"]
        yield f"SASRec's published {published} on {name}", f"{ours:.4f}", ours >= published
    hard = kept(cells["next-item/amazon-beauty/sasrec/collective"]["hard"])
    yield (
        "97% on Beauty's [hard cases](quality.md#cases-that-need-the-history), with SASRec",
        f"{hard:.1%}",
        hard >= 0.97,
    )


def _repeats(results: Results) -> Iterator[Goal]:
    for data, name in LOGS.items():
        ours = results[f"repeats/{data}/default/collective"]
        lead, base = ours["counting"], best_counting(ours)
        met = lead["difference"] >= 0.05 * base and lead["interval_95"][0] > 0
        yield f"[5% above the best counting](quality-repeats.md) on {name}", gain(lead, base), met
    long, short = (
        results[f"repeats/lastfm-100/window-{n}/collective"]["model"]["ndcg@10"] for n in (2048, 200)
    )
    yield "2,048 events 8% above 200, on Last.fm", f"{long / short - 1:+.1%}", long >= 1.08 * short
    weeks = results["shop/online-retail/refresh"]["weeks"]
    refreshed, retrained = (
        sum((week[name] - week["stale"]) * week["cases"] for week in weeks)
        for name in ("refreshed", "retrained")
    )
    share = refreshed / retrained
    yield (
        "[A refresh](quality-shop.md#refreshes) keeps 90% of retraining's gain",
        f"{share:.0%}",
        share >= 0.9,
    )


def _clicks(results: Results) -> Iterator[Goal]:
    twin = results["click/kuairand-pure-2w/twin/full"]
    for metric, interval in (("auc", "over_regression_95"), ("gauc", "gauc_over_regression_95")):
        yield (
            f"[KuaiRand](quality-clicks.md): {metric.upper()} clearly above logistic regression's",
            f"{twin[metric] - twin['regression'][metric]:+.4f}",
            twin[interval][0] > 0,
        )
    cells = _collective(results, "click/")
    mean = fmean(cell["auc"] - cell["full_auc"] for cell in cells.values())
    yield "AUC within 0.002 of the full cache's, on average", f"{mean:+z.4f}", mean >= -0.002
    yield _none_worse("click model", cells)


def render(results: Results) -> str:
    goals = (*_next_item(results), *_repeats(results), *_clicks(results))
    return table(
        ["Goal", "Measured", "Result"],
        [[what, found, "met" if met else "**missed**"] for what, found, met in goals],
    )
