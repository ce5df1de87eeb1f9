"""The suite for a live shop: event types, new items and refreshes."""

from dataclasses import replace
from functools import partial

from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.markdown import table
from ckv_offline.research.quality import new_items, refreshes
from ckv_offline.research.quality.cells import Cell, Result, Results, Suite
from ckv_offline.research.quality.next_item_models import Subject
from ckv_offline.research.quality.repeats_tables import COUNTING, gain, ndcg
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.training.settings import Settings

_TITLES = {"retailrocket": "Retail Rocket", "beauty-titles": "Beauty", "online-retail": "Online Retail"}


def _types(subject: Subject, artifacts: ArtifactCache) -> Result:
    untyped = replace(subject, name="untyped", settings=replace(subject.settings, type_inputs=False))
    ours, plain = (each.compressed(artifacts, "collective") for each in (subject, untyped))
    return evaluate(ours, subject.log(artifacts), artifacts.device, incumbent=plain)


def _named(results: Results, kind: str) -> list[tuple[str, Result]]:
    return [
        (_TITLES.get(d := name.split("/")[1], d), r) for name, r in results.items() if name.endswith(kind)
    ]


def _types_table(results: Results) -> str:
    rows = [
        [
            *(
                title,
                f"{r['cases']:,}",
                *(ndcg(r, name) for name in (*COUNTING, "incumbent")),
                f"**{ndcg(r)}**",
            ),
            gain(r["comparison"], r["incumbent"]["ndcg@10"]),
            gain(r["counting"], r[r["counting"]["best"]]["ndcg@10"]),
        ]
        for title, r in _named(results, "/types")
    ]
    rivals = ["Recent popularity", "Own counts", "Own successors", "Without types", "With types"]
    return table(["Log", "Cases", *rivals, "Over no types", "Over the best counting"], rows)


def _new_items_table(results: Results) -> str:
    rows = [
        [
            *(title, f"{r['new_items']:,} of {r['items']:,}", f"{r['among_new']['cases']:,}"),
            *(ndcg(r["among_new"], "matching"), f"**{ndcg(r['among_new'])}**"),
            gain(r["among_new"], r["among_new"]["matching"]["ndcg@10"]),
            *(f"{r['among_all']['ndcg@10']:.4f}", f"{r['share_of_replies']:.1%}"),
            gain(r["rest"], r["rest"]["without"]["ndcg@10"]),
        ]
        for title, r in _named(results, "/new-items")
    ]
    among_new = ["Cases", "TF-IDF, among new items", "Ours, among new items", "Over TF-IDF"]
    return table(
        [
            "Log",
            "New items",
            *among_new,
            "Ours, among all",
            "Share of the top ten unseen items",
            "Change on the rest",
        ],
        rows,
    )


def _refresh_table(results: Results) -> str:
    rows, names = [], ("stale", "refreshed", "retrained")

    def row(
        title: str, cases: int, skipped: str, stale: float, refreshed: float, retrained: float
    ) -> list[str]:
        kept = f"{(refreshed - stale) / (retrained - stale):.0%}" if retrained > 1.02 * stale else ""
        return [title, f"{cases:,}", skipped, *(f"{x:.4f}" for x in (stale, refreshed, retrained)), kept]

    for _, result in _named(results, "/refresh"):
        weeks = result["weeks"]
        rows += [
            row(w["from"][:10], w["cases"], f"{w['skipped_share']:.1%}", *map(w.get, names)) for w in weeks
        ]
        cases = sum(week["cases"] for week in weeks)
        rows.append(
            row("**All**", cases, "", *(sum(w[n] * w["cases"] for w in weeks) / cases for n in names))
        )
    header = [
        "The week from",
        "Cases",
        "New events that the encoder skips",
        "Stale",
        "Refreshed",
        "Retrained",
    ]
    return table([*header, "Of the gain, kept"], rows)


def suite_of(typed: Subject, described: list[new_items.WithoutATenth], weekly: Subject, weeks: int) -> Suite:
    cells = [
        Cell(f"shop/{typed.data}/types", partial(_types, typed)),
        *(Cell(f"shop/{each.data}/new-items", partial(new_items.measure, each)) for each in described),
        Cell(f"shop/{weekly.data}/refresh", partial(refreshes.measure, weekly, weeks)),
    ]
    tables = {"shop-types": _types_table, "shop-new-items": _new_items_table, "shop-refresh": _refresh_table}
    return Suite("shop", cells, tables, None)


SUITE = suite_of(
    Subject(
        "retailrocket",
        "typed",
        Settings(split="time", until="2015-09-01T19:11:57Z", target_types=["buy", "cart"]),
    ),
    [
        new_items.WithoutATenth("beauty-titles", "without-a-tenth"),
        new_items.WithoutATenth(
            "online-retail", "without-a-tenth", Settings(split="time", until="2011-11-21T09:02:00Z")
        ),
    ],
    Subject("online-retail", "weekly", Settings(split="time", until="2011-10-14T13:00:00Z")),
    8,
)
