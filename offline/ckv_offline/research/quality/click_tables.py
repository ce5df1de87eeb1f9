"""The click results as Markdown and as a plot."""

from statistics import fmean

from matplotlib.axes import Axes

from ckv_offline.research.markdown import table
from ckv_offline.research.quality.cells import Result, Results
from ckv_offline.research.quality.click_scores import BANDS

CONTROLLED = "click/ml-100k/twin"

_DATA = {"ml-100k": "MovieLens-100K", "kuairand-pure-2w": "KuaiRand", "ml-1m": "MovieLens-1M"}
_MODELS = {
    "twin": "TWIN",
    "sim-hard": "SIM, hard",
    "sim-soft": "SIM, soft",
    "eta": "ETA",
    "sdim": "SDIM",
    "hstu": "HSTU",
}
_CONTROLS = {
    "full": "Full cache",
    "longer": "Full cache, with distillation's extra epoch",
    "int8": "int8 K and V",
    "collective": "Ids, the default",
    "learned": "A learned code: three indices and a private value",
    "k-means": "That code, not distilled",
    "pool-only": "Pool only: four indices",
    "private-only": "Private values only: four",
    "clicks-only": "Full cache, `non_clicks = false`",
    "no-history": "No history: trained without any",
    "popularity": "Popularity",
}
_DIFFERENCE = "AUC less the full cache's, 95% interval"


def _pairs(results: Results) -> list[tuple[str, str, Result, Result]]:
    """The data set, the model, and the full and collective results, where both have been measured."""
    return [
        (data_name, model_name, full, ours)
        for data, data_name in _DATA.items()
        for model, model_name in _MODELS.items()
        if (full := results.get(f"click/{data}/{model}/full"))
        and (ours := results.get(f"click/{data}/{model}/collective"))
    ]


def _gain(figures: Result) -> float:
    return figures["auc"] - figures["full_auc"]


def _difference(difference: float, interval: list[float], good: int = 1) -> str:
    worst, best = sorted(good * end for end in interval)
    verdict = ", **worse**" if best < 0 else ", better" if worst > 0 else ""
    return f"{difference:+.4f} ({interval[0]:+.4f} to {interval[1]:+.4f}){verdict}"


def _paired(figures: Result) -> str:
    return _difference(_gain(figures), figures["interval_95"])


def _three(figures: Result) -> str:
    return " / ".join(f"{figures[name]:.4f}" for name in ("auc", "gauc", "log_loss"))


def _share(result: Result) -> float:
    return result["bytes_per_event"] / result["fp16_bytes_per_event"]


def _main(results: Results) -> str:
    pairs = _pairs(results)
    rows = [
        [
            data,
            model,
            *(f"{full[name]['auc']:.4f}" for name in ("regression", "history_hidden")),
            *(_three(full), _three(ours), _paired(ours)),
        ]
        for data, model, full, ours in pairs
    ]
    if pairs:
        mean = fmean(_gain(ours) for *_, ours in pairs)
        rows.append([f"Mean of these {len(pairs)}", *[""] * 5, f"**{mean:+.4f}**"])
    header = ["Data", "Model", "Regression", "History hidden", "Full: AUC / GAUC / log loss", "Collective"]
    return table([*header, _DIFFERENCE], rows)


def _rivals(results: Results) -> str:
    rows = []
    for data, name in _DATA.items():
        if not (full := results.get(f"click/{data}/twin/full")):
            continue
        leads = [
            _difference(full[metric] - full["regression"][metric], full[key])
            for metric, key in (("auc", "over_regression_95"), ("gauc", "gauc_over_regression_95"))
        ]
        for title, result in (
            ("TWIN, the default", full),
            ("TWIN, `hold_level = false`", full["not_held"] and full | full["not_held"]),
            ("TWIN, `non_clicks = false`", results.get(f"click/{data}/twin/clicks-only")),
            ("Logistic regression", full["regression"]),
            ("Popularity", full["popularity"]),
        ):
            if result:
                cells = (f"{result[key]:.4f}" for key in ("auc", "gauc", "list_auc", "log_loss"))
                rows.append([name, title, *cells, *(leads if result is full else ["", ""])])
    header = ["Data", "Model", "AUC", "GAUC", "List AUC", "Log loss"]
    return table([*header, "AUC less the regression's, 95% interval", "GAUC less the regression's"], rows)


def _bytes(results: Results) -> str:
    """One data set stands for all, which differ only in the seen items that a user holds."""
    latest = {model: ours for _, model, _, ours in _pairs(results)}
    rows = [
        [
            model,
            f"{ours['bytes_per_event']} of {ours['fp16_bytes_per_event']:,}: {_share(ours):.2%}",
            f"{ours['resident_bytes_per_user']:,}: "
            f"{ours['resident_bytes_per_user'] / ours['full_kv_bytes_per_user']:.1%}",
            f"{ours['pool_bytes'] / 1e6:.2f} MB",
        ]
        for model, ours in latest.items()
    ]
    return table(["Model", "Bytes an event", "A user with a full window, all in", "Pools"], rows)


def _controls(results: Results) -> str:
    rows = [
        [
            title,
            f"{result['bytes_per_event']:,}",
            f"{result['validation']['auc']:.4f}" if "validation" in result else "",
            _three(result),
            "" if variant == "full" else _paired(result),
        ]
        for variant, title in _CONTROLS.items()
        if (result := results.get(f"{CONTROLLED}/{variant}"))
    ]
    return table(
        ["Cache", "Bytes an event", "Validation AUC", "Test AUC / GAUC / log loss", _DIFFERENCE], rows
    )


def _lengths(results: Results) -> str:
    def cell(figures: Result | None) -> str:
        return f"{figures['full_auc']:.4f}, {_paired(figures)}" if figures else ""

    rows = [
        [data, model, *(cell(ours["by_length"].get(band)) for band in BANDS)]
        for data, model, _, ours in _pairs(results)
        if ours["pool_bytes"]
    ]
    return table(["Data", "Model", *(f"{band} earlier events" for band in BANDS)], rows)


def _hard(results: Results) -> str:
    rows = [
        [
            data,
            model,
            f"{hard['cases']:,}",
            *(f"{hard[name]:.4f}" for name in ("popularity_log_loss", "full_log_loss", "log_loss")),
            _difference(hard["log_loss"] - hard["full_log_loss"], hard["interval_95"], good=-1),
        ]
        for data, model, _, ours in _pairs(results)
        if ours["pool_bytes"] and (hard := ours["hard"])["cases"]
    ]
    header = ["Data", "Model", "Cases", "Popularity", "Full", "Collective"]
    return table([*header, "Log loss less the full cache's, 95% interval"], rows)


def plot(axes: Axes, results: Results) -> None:
    pairs = _pairs(results)
    for number, data in enumerate(_DATA.values()):
        # Many caches take the same share of the bytes, so they are spread a little to be told apart.
        points = [
            (100 * _share(ours) * 1.03 ** (place - len(pairs) / 2), ours)
            for place, (name, _, _, ours) in enumerate(pairs)
            if name == data
        ]
        if points:
            x = [share for share, _ in points]
            axes.plot(
                x, [_gain(ours) for _, ours in points], "o", markersize=4, color=f"C{number}", label=data
            )
            axes.vlines(
                x,
                *zip(*(ours["interval_95"] for _, ours in points), strict=True),
                color=f"C{number}",
                linewidth=0.8,
            )
    for variant, marker in zip(("full", "int8", "pool-only", "private-only"), "*Dsv", strict=True):
        if result := results.get(f"{CONTROLLED}/{variant}"):
            label = f"{_CONTROLS[variant].partition(':')[0]} (100K, TWIN)"
            axes.plot(
                100 * _share(result), _gain(result), marker, color="black", fillstyle="none", label=label
            )
    axes.axhline(-0.002, color="#b00020", linestyle=":", label="Goal")
    axes.set_ylabel("AUC less the full cache's")
    axes.legend(fontsize=8, loc="lower right", ncols=2)


TABLES = {
    "click-rivals": _rivals,
    "click-main": _main,
    "click-bytes": _bytes,
    "click-controls": _controls,
    "click-lengths": _lengths,
    "click-hard": _hard,
}
