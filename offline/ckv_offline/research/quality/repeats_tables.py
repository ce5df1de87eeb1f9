"""The results on logs with repeats, as Markdown."""

from ckv_offline.research.markdown import table
from ckv_offline.research.quality.cells import Result, Results

_DATA = {"online-retail": "Online Retail, next visit", "lastfm-100": "Last.fm, next track"}
COUNTING = ("recent_popularity", "own_counts", "own_successors")
_RIVALS = {
    "long-head": "Full cache, the default window",
    "short-full": "Full cache, a short window",
    "2-bits": "K and V in 2 bits",
    "1-bit": "K and V in 1 bit",
}
_TRAIL_BYTES = 4


def ndcg(figures: Result, name: str = "model") -> str:
    return f"{figures[name]['ndcg@10']:.4f}"


def gain(found: Result, base: float) -> str:
    spread = (
        " ({:+.1%} to {:+.1%})".format(*(end / base for end in found["interval_95"]))
        if found["interval_95"]
        else ""
    )
    return f"{found['difference'] / base:+.1%}{spread}"


def _defaults(results: Results) -> list[tuple[str, Result, Result]]:
    """Each data set's title, its default model, and that model's transformer alone."""
    return [
        (title, ours, bare)
        for data, title in _DATA.items()
        if (ours := results.get(f"repeats/{data}/default/collective"))
        and (bare := results.get(f"repeats/{data}/default/no-head"))
    ]


def _counting(results: Results) -> str:
    rows = [
        [
            title,
            f"{ours['cases']:,}",
            *(ndcg(ours, name) for name in COUNTING),
            *(ndcg(bare), ndcg(ours, "incumbent"), f"**{ndcg(ours)}**"),
            gain(ours["counting"], ours[ours["counting"]["best"]]["ndcg@10"]),
        ]
        for title, ours, bare in _defaults(results)
    ]
    rivals = ["Recent popularity", "Own counts", "Own successors", "No history head", "Full cache"]
    return table(["Log", "Cases", *rivals, "Collective", "Over the best counting, 95% interval"], rows)


def _slices(results: Results) -> str:
    rows = [
        [
            title,
            name,
            f"{ours[key]['cases']:,}",
            max(ndcg(ours[key], n) for n in COUNTING),
            ndcg(bare[key]),
            ndcg(ours[key]),
            gain(found, ours[key][found["best"]]["ndcg@10"]) if (found := ours[key].get("counting")) else "",
        ]
        for title, ours, bare in _defaults(results)
        for key, name in (
            ("repeats", "Repeats"),
            ("new_to_user", "New to the user"),
            ("known_to_model", "Known to the model"),
        )
        if ours[key]["cases"]
    ]
    return table(
        [
            "Log",
            "Items",
            "Cases",
            "The best counting",
            "No history head",
            "Collective",
            "Over counting, 95% interval",
        ],
        rows,
    )


def _windows(results: Results) -> str:
    rows = []
    for name, ours in results.items():
        subject = name.removesuffix("/collective")
        full, bare = (results.get(f"{subject}/{variant}") for variant in ("full", "no-head"))
        if "/lastfm" in name and full and bare:
            sizes = (f"{each['resident_bytes_per_user']:,}" for each in (full, ours))
            kept = gain(ours["comparison"], full["model"]["ndcg@10"])
            rows.append(
                [
                    f"{ours['window']:,}",
                    f"{ours['history']:,}",
                    ndcg(bare),
                    ndcg(full),
                    ndcg(ours),
                    kept,
                    *sizes,
                ]
            )
    header = ["Window", "History", "No history head", "Full cache", "Collective", "Over full, 95% interval"]
    return table([*header, "Bytes a user, full", "Bytes a user, collective"], rows)


def _rivals(results: Results) -> str:
    longest = max(
        (r for name, r in results.items() if "/window-" in name and name.endswith("/collective")),
        key=lambda r: r["window"],
        default=None,
    )
    found = [
        ("Collective", longest),
        *((title, results.get(f"repeats/lastfm-100/default/{n}")) for n, title in _RIVALS.items()),
    ]
    rows = [
        [
            title,
            f"{r['window']:,}",
            f"{r['window'] * r['bytes_per_event']:,}",
            f"{r['history'] * _TRAIL_BYTES:,}",
            ndcg(r),
            ndcg(r["new_to_user"]),
        ]
        for title, r in found
        if r
    ]
    return table(["Cache", "Window", "Bytes of K and V", "Bytes of history", "NDCG@10", "On new items"], rows)


TABLES = {
    "repeats": _counting,
    "repeats-slices": _slices,
    "repeats-windows": _windows,
    "repeats-rivals": _rivals,
}
