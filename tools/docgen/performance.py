"""The tables and the plot of the performance page, from the benchmarks' JSON."""

import json
from pathlib import Path
from typing import NamedTuple

from ckv_offline.research.markdown import table
from docgen.performance_tables import TABLES, Result, figure, hardware, verdict, with_hardware

Results = dict[str, Result]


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
    Row(
        "lastfm-window-2048-step",
        "Step on Last.fm, 2,048 events, without item search",
        "our full cache",
        "speedup_without_search",
        3,
    ),
    Row("lastfm-window-2048-step", "Step on Last.fm, 2,048 events", "our full cache", "speedup"),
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
    Row("train", "Training on MovieLens-100K, to the best epoch", "the first release", "speedup_to_best", 2),
    Row("train", "Training on MovieLens-100K, the whole command", "the first release", "speedup"),
    Row("ingest", "Ingest of ten million rows", "the first release", "speedup", 4),
    Row("workers", "Two workers", "one", "speedup"),
    Row("serve", "Unary calls for each CPU-second", "an empty handler", "unary_share_of_empty", 0.7),
    Row("serve", "Streamed calls for each CPU-second", "an empty handler", "streamed_share_of_empty", 0.55),
    Row("serve", "Streamed calls for each CPU-second", "our unary calls", "streamed_over_unary"),
)


_DATA = {"synthetic": "synthetic data", "events.parquet": "Last.fm", "u.data": "MovieLens-100K"}


def _ratios(results: Results) -> str:
    rows, used = [], []
    for row in _RATIOS:
        if (ratio := results.get(row.file, {}).get(row.key)) is not None:
            goal = "" if row.goal is None else verdict(f"{row.goal:g}×", ratio >= row.goal)
            command = f"[`{results[row.file]['benchmark']}`](../benchmarks/{row.file}.json)"
            rows.append([row.what, row.baseline, f"{figure(ratio)}×", goal, command])
            used.append(results[row.file])
    header = ["Benchmark", "Against", "Ratio", "Goal", "`ckv bench`"]
    return with_hardware(table(header, rows), *used)


def _monitors(results: Results) -> str:
    quality, drift = results["live-quality"], results["drift-cost"]
    rows = [
        [f"Live quality, batch {size}", f"{found['kept']:.1%}"] for size, found in quality["batches"].items()
    ]
    rows += [[f"Drift, {case}", f"{kept:.1%}"] for case, kept in drift["kept"].items()]
    commands = "`python -m ckv_loadtest.bench.live_quality`, `python -m ckv_loadtest.bench.drift`"
    source = f"*{commands}; synthetic data; {hardware([quality, drift])}.*"
    return f"{table(['Monitor', 'Throughput kept'], rows)}\n\n{source}"


def _source(results: list[Result]) -> str:
    commands = ", ".join(dict.fromkeys(f"`ckv bench {result['benchmark']}`" for result in results))
    data = ", ".join(dict.fromkeys(_DATA.get(result["data"]) or str(result["data"]) for result in results))
    return f"*{commands}; {data}; {hardware(results)}.*"


def load(docs: Path) -> Results:
    """By each file's path in the folder, without its suffix."""
    folder = docs / "benchmarks"
    return {
        path.relative_to(folder).with_suffix("").as_posix(): json.loads(path.read_bytes())
        for path in folder.rglob("*.json")
    }


def tables(results: Results) -> dict[str, str]:
    """Markdown, by the name of its marker on the page."""
    drawn = dict.fromkeys(TABLES, "Not measured yet.") | {
        "ratios": _ratios(results),
        "monitors": _monitors(results),
    }
    for name, (draw, files) in TABLES.items():
        if results.keys() >= set(files):
            used = [results[file] for file in files]
            drawn[name] = f"{draw(*used)}\n\n{_source(used)}"
    return drawn


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(_RATIOS) if row.key in results.get(row.file, {}) and row.file != "serve"]
    canvas = Figure(figsize=(9.5, 7), layout="constrained")
    axes = canvas.subplots()
    ratios = [results[row.file][row.key] for row in rows]
    labels = [f"{row.what}: against {row.baseline}" for row in rows]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#9cc3e6")
    for position, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        axes.text(1.1 * max(1, ratio, row.goal or 1), position, f"{figure(ratio)}×", va="center")
    goals = [(row.goal, position) for position, row in enumerate(rows) if row.goal]
    axes.plot(*zip(*goals, strict=True), "|", markersize=13, color="#b00020", label="goal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.7, 4 * max(ratios)), xlabel="times faster than the baseline, on a CPU")
    axes.legend(loc="upper right")
    canvas.savefig(path, dpi=110)
