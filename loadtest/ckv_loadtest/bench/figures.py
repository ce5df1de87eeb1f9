"""Redraws the tables and the plot of the performance page from the benchmarks' JSON.

Run it as `python -m ckv_loadtest.bench.figures docs`. It rewrites what lies between the page's markers.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

Results = dict[str, dict[str, Any]]


class Row(NamedTuple):
    file: str
    what: str
    baseline: str
    key: str
    goal: float | None = None


_RATIOS = (
    Row("attention", "Attention, softmax, batch 32", "SDPA", "speedup", 15),
    Row("attention", "Attention, softmax, batch 32", "our full cache", "speedup_over_full_paged"),
    Row("attention-hstu", "Attention, SiLU, batch 32", "matrix products", "speedup", 15),
    Row("rank", "Attention for 256 candidates", "SDPA", "speedup", 3),
    Row("step", "Step, batch 32", "our full cache", "speedup", 5),
    Row("step", "Step, batch 32, without item search", "our full cache", "speedup_without_search"),
    Row("step", "Step, batch 32", "the first release", "speedup_over_release", 1.7),
    Row("step", "Step, batch 32", "eager torch", "speedup_over_eager_torch"),
    Row("step", "Step, batch 32", "recomputing", "speedup_over_recompute", 200),
    Row("step-history", "Step, batch 32, with a history head", "our full cache", "speedup"),
    Row("step-long", "Step, batch 32, 16,384 events", "our full cache", "speedup", 15),
    Row("step-1", "Step, batch 1", "our full cache", "speedup", 2),
    Row("step-1", "Step, batch 1", "the first release", "speedup_over_release", 2),
    Row("step-1", "Step, batch 1", "eager torch", "speedup_over_eager_torch"),
    Row("step-default", "Step, default shape, batch 1", "our full cache", "speedup", 1),
    Row("step-default", "Step, default shape, batch 1", "the first release", "speedup_over_release", 2),
    Row("step-default", "Step, default shape, batch 1", "eager torch", "speedup_over_eager_torch", 3),
    Row("step-default", "Step, default shape, batch 1", "RecTools", "speedup_over_rectools", 30),
    Row(
        "step-default",
        "Step, default shape, batch 1",
        "vLLM without its kernels",
        "speedup_over_vllm_without_its_kernels",
    ),
    Row("batch", "A server's CPU for each request of a batch", "our full cache", "speedup", 3.5),
    Row("capacity", "Sustained rate at equal memory", "our full cache", "speedup", 25),
    Row("search", "Top 100 of a million, batch 32", "exact FAISS", "speedup", 10),
    Row("search", "Top 100 of a million, batch 1", "exact FAISS", "speedup_at_batch_1", 10),
    Row("serve", "Unary calls for each CPU-second", "an empty handler", "unary_share_of_empty", 0.7),
    Row("serve", "Streamed calls for each CPU-second", "an empty handler", "streamed_share_of_empty", 0.55),
    Row("serve", "Streamed calls for each CPU-second", "our unary calls", "streamed_over_unary"),
)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratios(results: Results) -> str:
    rows = []
    for row in _RATIOS:
        if (ratio := results.get(row.file, {}).get(row.key)) is not None:
            goal = (
                "" if row.goal is None else f"{row.goal:g}×, {'met' if ratio >= row.goal else '**missed**'}"
            )
            rows.append([row.what, row.baseline, f"{_figure(ratio)}×", goal])
    return _table(["Benchmark", "Against", "Ratio", "Goal"], rows)


def _times(results: Results) -> str:
    names = {
        "step": "Reference, batch 32",
        "step-history": "With a history head",
        "step-long": "16,384 events",
        "step-1": "Reference, batch 1",
        "step-default": "Default, batch 1",
    }
    timings = [results[file]["timings"] for file in names]
    rows = [
        [f"`{name}`", *(_figure(found[name]["median_us"]) if name in found else "" for found in timings)]
        for name in dict.fromkeys(name for found in timings for name in found)
    ]
    return _table(["Median µs for each request", *names.values()], rows)


# Multiply-adds for each request. A reference layer has four dense products, and on codes two more with its
# 769 pool rows, where a full cache has two with K and V. The first layer looks its codes up.
_BOOK, _DENSE, _SCREEN = 769 * 256, 256 * 256, 10_000 * 256
_ON_CODES = 16 * _DENSE + 7 * _BOOK
_SMALL_BYTES = 2 * (8 * 128 * 128 + 2 * 200 * 128) + 6 * 769 * 128 + 3706 * 128
# The file and the contender, multiply-adds in float32 and in bytes, and bytes from cache and from memory.
_WORK: dict[str, tuple[Any, ...]] = {
    "Attention, batch 32": ("attention", "collective", _BOOK, 0, 0, 4 * 2048),
    "Attention for 256 candidates": ("rank", "collective", 256 * _BOOK, 0, 0, 0),
    "Step, batch 32": ("step", "collective", _ON_CODES, _SCREEN, 0, 16 * 2048),
    "The same with a full cache": ("step", "full", 24 * _DENSE, _SCREEN, 0, 4096 * 2048),
    "Step, 16,384 events": ("step-long", "collective", _ON_CODES, _SCREEN, 0, 16 * 16_384),
    "Step, batch 1": ("step-1", "collective", 0, 0, 2 * _ON_CODES + 6 * _BOOK + _SCREEN, 16 * 2048),
    "Step, default shape, batch 1": ("step-default", "collective", 0, 0, _SMALL_BYTES, 0),
}


def _limits(results: Results) -> str:
    keys = "float_multiply_adds", "byte_multiply_adds", "cache_bytes", "memory_bytes"
    rates, rows = [results["limits"][key] for key in keys], []
    for what, (file, contender, *work) in _WORK.items():
        floor = sum(float(amount) / rate for amount, rate in zip(work, rates, strict=True)) / 1000
        measured = results[file]["timings"][contender]["median_us"]
        rows.append([what, _figure(floor), _figure(measured), f"{measured / floor:.1f}×"])
    said = (
        "In a second, this core does {:.0f} billion multiply-adds in float32 or {:.0f} billion in bytes, "
        "and reads {:.0f} GB\nfrom its last cache or {:.0f} GB from memory."
    )
    return f"{said.format(*rates)}\n\n{_table(['µs for each request', 'Floor', 'Measured', 'Ratio'], rows)}"


def _serve(results: Results) -> str:
    serve = results["serve"]
    calls = [
        [kind.capitalize(), *(_figure(serve[f"{who}{kind}_calls_per_cpu_second"]) for who in ("", "empty_"))]
        for kind in ("unary", "streamed")
    ]
    return _table(["Calls for each CPU-second", "Ours", "Empty handler"], calls)


def _capacity(results: Results) -> str:
    capacity = results["capacity"]
    keys = "resident_users", "hit_ratio", "rate", "p99_ms", "errors"
    caches = [
        [cache.capitalize(), *(_figure(capacity[f"{cache}_{k}"]) for k in keys)]
        for cache in ("collective", "full")
    ]
    title = f"{capacity['users']} users, {capacity['cache_bytes'] / 1e6:.0f} MB"
    return _table([title, "Resident users", "Hit ratio", "Requests a second", "p99 ms", "Errors"], caches)


def _memory(results: Results) -> str:
    memory = results["memory"]
    users, full = memory["users"], memory["full_kv_bytes_per_user"]
    sizes = {
        "fp16 K and V": full,
        "The whole process, libraries and weights included": memory["process_bytes"] / users,
        "Growth of the process as users are loaded": memory["bytes_per_user"],
        "As `ckv_cache_bytes` counts it": memory["accounted_bytes_per_user"],
    }
    rows = [[name, f"{size:,.0f}", f"{size / full:.2%}"] for name, size in sizes.items()]
    return _table([f"{users:,} resident users", "Bytes for each", "Share"], rows)


def _search(results: Results) -> str:
    search, plan = results["search"], results["search"]["plan"]
    return (
        f"On a million items, calibration chose {plan['probes']} of {plan['lists']:,} lists. Recall on other "
        f"queries was {search['recall']:.3f}.\n{search['wrong_replies']} replies were short or unfiltered. "
        f"Training the index took {search['training_seconds']:.0f} s, once. A server loads it "
        f"in {search['build_seconds']:.1f} s,\nand is ready {search['ready_seconds']:.1f} s after it starts."
    )


def _scaling(results: Results) -> str:
    timings = results["scaling"]["timings"]
    cases = {
        "base": "Reference shape",
        "history": "10× the history",
        "users": "10× the users",
        "items": "10× the items",
    }
    rows = [
        [name, *(_figure(timings[f"{cache}_{case}"]["median_us"]) for cache in ("collective", "full"))]
        for case, name in cases.items()
    ]
    return _table(["Median µs for each request", "Collective", "Full"], rows)


def _plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(_RATIOS) if row.key in results.get(row.file, {}) and row.file != "serve"]
    figure = Figure(figsize=(9.5, 7), layout="constrained")
    axes = figure.subplots()
    ratios = [results[row.file][row.key] for row in rows]
    labels = [f"{row.what}: against {row.baseline}" for row in rows]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#9cc3e6")
    for position, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        axes.text(1.1 * max(1, ratio, row.goal or 1), position, f"{_figure(ratio)}×", va="center")
    goals = [(row.goal, position) for position, row in enumerate(rows) if row.goal]
    axes.plot(*zip(*goals, strict=True), "|", markersize=13, color="#b00020", label="goal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(0.7, 4 * max(ratios)), xlabel="times faster than the baseline, on one CPU core"
    )
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def redraw(docs: Path) -> None:
    results = {path.stem: json.loads(path.read_text()) for path in (docs / "benchmarks").glob("*.json")}
    parts = {"ratios": _ratios, "step": _times, "serve": _serve, "capacity": _capacity}
    parts |= {"memory": _memory, "search": _search, "scaling": _scaling, "limits": _limits}

    def fill(match: re.Match[str]) -> str:
        measured = match[2] == "ratios" or match[2] in results
        return f"{match[1]}{parts[match[2]](results) if measured else 'Not measured yet.'}\n{match[3]}"

    page = docs / "results/performance.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(fill, page.read_text("utf-8")), "utf-8")
    _plot(results, page.with_suffix(".png"))


if __name__ == "__main__":
    redraw(Path(sys.argv[1]))
