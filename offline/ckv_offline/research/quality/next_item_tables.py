"""The next-item results as Markdown and as a plot."""

from collections.abc import Iterator
from statistics import fmean

from matplotlib.axes import Axes

from ckv_offline.research.markdown import table
from ckv_offline.research.quality.cells import Result, Results

_DATA = {"ml-1m": "MovieLens-1M", "ml-100k": "MovieLens-100K", "amazon-beauty": "Beauty"}
_MODELS = {"sasrec": "SASRec", "hstu": "HSTU", "hstu-by-time": "HSTU, time split"}
_VARIANTS = {
    "full": "Full cache",
    "longer": "Full cache, with distillation's extra epochs",
    "int8": "int8 K and V",
    "collective": "Collective, the default",
    "half": "Collective, `--budget 0.004`",
    "pool-only": "Pool only: two indices each for K and V",
    "private-only": "Private values only: two each",
    "paper-code": "The paper's code, distilled",
    "paper-recipe": "The paper's code and recipe",
    "no-history": "No history: trained with a window of 1",
    "popularity": "Popularity",
}
_CONTROLLED = "next-item/ml-100k/sasrec"
_FEWEST_CASES = 30
_PAIRED = ["Over full", "Difference, 95% interval"]


def _of(results: Results, variant: str) -> Iterator[tuple[str, Result]]:
    """That variant's results, each with the name of its subject."""
    for name, result in results.items():
        subject, _, found = name.rpartition("/")
        if found == variant:
            yield subject, result


def _title(subject: str) -> str:
    _, data, model = subject.split("/")
    return f"{_DATA[data]}, {_MODELS[model]}"


def _both(figures: Result) -> str:
    return f"{figures['hr@10']:.4f} / {figures['ndcg@10']:.4f}"


def _kept(figures: Result) -> float | None:
    return figures["ndcg@10"] / figures["full_ndcg@10"] if figures["full_ndcg@10"] else None


def _paired(figures: Result) -> list[str]:
    (low, high), kept = figures["interval_95"], _kept(figures)
    verdict = ", **worse**" if high < 0 else ", better" if low > 0 else ""
    difference = figures["ndcg@10"] - figures["full_ndcg@10"]
    return [
        "" if kept is None else f"{kept:.1%}",
        f"{difference:+z.4f} ({low:+z.4f} to {high:+z.4f}){verdict}",
    ]


def _share(result: Result) -> float:
    return result["bytes_per_event"] and result["bytes_per_event"] / result["fp16_bytes_per_event"]


def _main(results: Results) -> str:
    rows, kept = [], []
    for subject, full in _of(results, "full"):
        ours = results.get(f"{subject}/collective")
        baselines = (f"{full[name]['ndcg@10']:.4f}" for name in ("popularity", "last_item_only"))
        compared = [_both(ours), *_paired(ours)] if ours else ["not measured", "", ""]
        rows.append([_title(subject), f"{full['cases']:,}", *baselines, _both(full), *compared])
        if ours and not subject.endswith("by-time") and (ratio := _kept(ours)) is not None:
            kept.append(ratio)
    if kept:
        rows.append([f"Mean of the {len(kept)} with leave-one-out", *[""] * 5, f"**{fmean(kept):.1%}**", ""])
    return table(["Data and model", "Cases", "Popularity", "Last item", "Full", "Collective", *_PAIRED], rows)


def _half(results: Results) -> str:
    rows = [
        [_title(subject), f"{_share(half):.2%}", _both(half), *_paired(half)]
        for subject, half in _of(results, "half")
    ]
    return table(["Data and model", "Code bytes", "HR@10 / NDCG@10", *_PAIRED], rows)


def _bytes(results: Results) -> str:
    rows = [
        [
            _title(subject) + note,
            f"{result['bytes_per_event']} of {result['fp16_bytes_per_event']:,}: {_share(result):.2%}",
            f"{result['resident_bytes_per_user']:,}: "
            f"{result['resident_bytes_per_user'] / result['full_kv_bytes_per_user']:.1%}",
            f"{result['pool_bytes'] / 1e6:.1f} MB",
        ]
        for variant, note in (("collective", ""), ("half", ", `--budget 0.004`"))
        for subject, result in _of(results, variant)
    ]
    return table(
        ["Data and model", "Code bytes an event", "A user with a full window, all in", "Pools"], rows
    )


def _controls(results: Results) -> str:
    rows = [
        [
            title,
            f"{result['bytes_per_event']:,}",
            f"{result['validation']['ndcg@10']:.4f}" if "validation" in result else "",
            _both(result),
            *(["", ""] if variant == "full" else _paired(result)),
        ]
        for variant, title in _VARIANTS.items()
        if (result := results.get(f"{_CONTROLLED}/{variant}"))
    ]
    return table(["Cache", "Bytes an event", "Validation NDCG@10", "Test HR@10 / NDCG@10", *_PAIRED], rows)


def _paper(results: Results) -> str:
    rows = [
        [
            f"{each['peak_weight']:g}",
            f"{each['balance_weight']:g}",
            f"{each['ndcg@10']:.4f}",
            "yes" * each["chosen"],
        ]
        for each in results.get(f"{_CONTROLLED}/paper-recipe", {}).get("tried", ())
    ]
    return table(["`peak_weight`", "`balance_weight`", "Validation NDCG@10", "Chosen"], rows)


def _subset(figures: Result) -> list[str]:
    return [
        f"{figures['cases']:,}",
        f"{figures['full_ndcg@10']:.4f}",
        f"{figures['ndcg@10']:.4f}",
        *_paired(figures),
    ]


def _lengths(results: Results) -> str:
    rows = [
        [_title(subject), band, *_subset(figures)]
        for subject, result in _of(results, "collective")
        for band, figures in result["by_length"].items()
        if figures["cases"] >= _FEWEST_CASES
    ]
    return table(["Data and model", "Earlier events", "Cases", "Full", "Collective", *_PAIRED], rows)


def _hard(results: Results) -> str:
    rows = [
        [_title(subject), *_subset(result["hard"])]
        for subject, result in _of(results, "collective")
        if result["hard"]["cases"]
    ]
    return table(["Data and model", "Cases", "Full", "Collective", *_PAIRED], rows)


def plot(axes: Axes, results: Results) -> None:
    subjects = [subject for subject, _ in _of(results, "collective")]
    for number, subject in enumerate(subjects):
        found = [results.get(f"{subject}/{variant}") for variant in ("half", "collective", "int8", "full")]
        points = [result for result in found if result and result["full_ndcg@10"]]
        nudge = 1.035 ** (number - len(subjects) // 2)  # So that the intervals do not hide each other.
        x, y = [100 * _share(p) * nudge for p in points], [100 * (_kept(p) or 0) for p in points]
        low, high = (
            [100 + 100 * p["interval_95"][end] / p["full_ndcg@10"] for p in points] for end in (0, 1)
        )
        (line,) = axes.plot(x, y, "o-", markersize=4, linewidth=0.8, label=_title(subject))
        axes.vlines(x, low, high, color=line.get_color(), linewidth=0.8)
    for variant, marker in zip(
        ("pool-only", "private-only", "paper-code", "paper-recipe"), "sv^x", strict=True
    ):
        if (result := results.get(f"{_CONTROLLED}/{variant}")) and (kept := _kept(result)):
            label = f"{_VARIANTS[variant].partition(':')[0]} (100K, SASRec)"
            axes.plot(100 * _share(result), 100 * kept, marker, color="black", fillstyle="none", label=label)
    axes.axhline(99, color="#b00020", linestyle=":", label="Goal")
    axes.set_ylabel("NDCG@10, in percent of the full cache's")
    axes.legend(fontsize=8, loc="lower right", ncols=2)


TABLES = {
    "next-item": _main,
    "next-item-bytes": _bytes,
    "next-item-half": _half,
    "next-item-controls": _controls,
    "next-item-paper": _paper,
    "next-item-lengths": _lengths,
    "next-item-hard": _hard,
}
