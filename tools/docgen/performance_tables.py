"""The benchmarks' JSON as Markdown. Each function takes the results of the files that `TABLES` names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckv_offline.research.markdown import table

Result = dict[str, Any]

TRAINED = ("window-50", "window-200", "window-2048", "default")
"""The Last.fm models of the quality benchmark. Their files are `lastfm-MODEL-BENCHMARK.json`."""

_CACHES = ("collective", "full")
_STEPS = {
    "step": "Reference, batch 32",
    "step-history": "With a history head",
    "step-long": "16,384 events",
    "step-1": "Reference, batch 1",
    "step-default": "Default, batch 1",
}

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


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdict(goal: str, met: bool) -> str:
    return f"{goal}, {'met' if met else '**missed**'}"


def hardware(results: Iterable[Result]) -> str:
    machines = (result["machine"] for result in results)
    return " or ".join(dict.fromkeys(m["gpu"] or f"{m['cpu']} ({m['cpu_capability']})" for m in machines))


def with_hardware(text: str, *results: Result) -> str:
    return f"{text}\n\n*On {hardware(results)}.*"


def _median(result: Result, contender: str) -> float:
    return result["timings"][contender]["median_us"]


def _steps(*steps: Result) -> str:
    rows = [
        [f"`{name}`", *(figure(_median(step, name)) if name in step["timings"] else "" for step in steps)]
        for name in dict.fromkeys(name for step in steps for name in step["timings"])
    ]
    return table(["Median µs for each request", *_STEPS.values()], rows)


def _limits(limits: Result, *timed: Result) -> str:
    keys = "float_multiply_adds", "byte_multiply_adds", "cache_bytes", "memory_bytes"
    rates, rows = [limits[key] for key in keys], []
    for (what, (_, contender, *work)), result in zip(_WORK.items(), timed, strict=True):
        floor = sum(float(amount) / rate for amount, rate in zip(work, rates, strict=True)) / 1000
        measured = _median(result, contender)
        rows.append([what, figure(floor), figure(measured), f"{measured / floor:.1f}×"])
    said = (
        "In a second, this core does {:.0f} billion multiply-adds in float32 or {:.0f} billion in bytes, "
        "and reads {:.0f} GB\nfrom its last cache or {:.0f} GB from memory."
    )
    return f"{said.format(*rates)}\n\n{table(['µs for each request', 'Floor', 'Measured', 'Ratio'], rows)}"


def _rules(rules: Result) -> str:
    cells = [*(figure(_median(rules, name)) for name in ("plain", "ten_rules")), f"{rules['slowdown']:.2f}×"]
    return table(
        ["Items that the rules replace", "Median µs without", "With", "Ratio", "Goal"],
        [[f"{rules['changed_share']:.0%}", *cells, verdict("1.2× at most", rules["slowdown"] <= 1.2)]],
    )


def _serve(serve: Result) -> str:
    calls = [
        [kind.capitalize(), *(figure(serve[f"{who}{kind}_calls_per_cpu_second"]) for who in ("", "empty_"))]
        for kind in ("unary", "streamed")
    ]
    return table(["Calls for each CPU-second", "Ours", "Empty handler"], calls)


def _batch(batch: Result) -> str:
    row = ["The server's CPU for each request, µs", *(figure(batch[f"{cache}_cpu_us"]) for cache in _CACHES)]
    return table([f"Calls of {batch['batch']} requests", "Collective", "Full"], [row])


def _capacity(capacity: Result) -> str:
    keys = "resident_users", "hit_ratio", "rate", "p99_ms", "errors"
    caches = [[cache.capitalize(), *(figure(capacity[f"{cache}_{k}"]) for k in keys)] for cache in _CACHES]
    title = f"{capacity['users']:,} users, {capacity['cache_bytes'] / 1e6:.0f} MB"
    return table([title, "Resident users", "Hit ratio", "Requests a second", "p99 ms", "Errors"], caches)


def _frontends(result: Result) -> str:
    fed = f"With {result['frontends']} front ends"
    cases = {"batch_alone": f"Batch calls of {result['batch']}, one process", "batch_fed": fed}
    cases |= {"unary_alone": "Unary calls, one process", "unary_fed": fed}
    parts = {
        "loop": "The engine's thread that takes requests in and hands results out",
        "engine": "The engine's process, with the model and the store",
        "all": "Every process of the server",
    }
    rows = [[name, *(figure(result[f"{case}_{part}_us"]) for case in cases)] for part, name in parts.items()]
    return table(["CPU for each request, µs", *cases.values()], rows)


def _trained(*results: Result) -> str:
    rows = [
        [
            *(f"{step['shape'][key]:,}" for key in ("window", "history")),
            *(
                " / ".join(figure(_median(step, cache + part)) for cache in _CACHES)
                for part in ("_without_search", "")
            ),
            f"{step['speedup_without_search']:.2f}×, {step['speedup']:.2f}×",
            calls(serve),
        ]
        for step, serve in zip(results[::2], results[1::2], strict=True)
    ]
    steps = ["Step without item search, µs", "Whole step, µs", "Their speed-ups"]
    return table(["Window", "History", *steps, "Unary calls for each CPU-second"], rows)


def calls(serve: Result) -> str:
    """Collective / full."""
    return " / ".join(figure(serve[f"{cache}unary_calls_per_cpu_second"]) for cache in ("", "full_"))


def _cold(cold: Result) -> str:
    rows = [
        [
            name,
            *(f"{cold[f'{case}{key}_share']:.1%}" for key in ("stored", "answered", "partial")),
            *("" if (ms := cold[f"{case}{key}_ms"]) is None else f"{ms:.0f}" for key in ("p50", "p99")),
            "" if case else verdict("99% in time", cold["answered_share"] >= 0.99),
        ]
        for case, name in {"": "With partial replies", "waiting_": "`--partial-events 0`"}.items()
    ]
    title = f"{cold['users']} users of {cold['events']:,} events, {cold['deadline_ms']:g} ms deadline"
    header = [title, "Events stored", "A model's answer in time", "Partial", "Median ms", "p99 ms", "Goal"]
    warm = (
        f"{cold['resident_users']:.0f} were warm {cold['further_seconds_to_warm']:.0f} s after the last came"
    )
    return f"{table(header, rows)}\n\nWith partial replies, {warm}."


def _resume(resume: Result) -> str:
    times = (figure(_median(resume, name) / 1000) for name in ("load", "rebuild"))
    return table(
        ["Events", "Median ms to load codes", "To rebuild them", "Valkey's bytes an event"],
        [[f"{resume['events']:,}", *times, figure(resume["valkey_bytes_per_event"])]],
    )


def _refresh(refresh: Result) -> str:
    keys, ratio = ("rate", "swap_seconds", "rebuilds", "steady_p99_ms", "swapping_p99_ms"), "p99_over_steady"
    goal = verdict("1.2× at most", refresh[ratio] <= 1.2)
    return table(
        ["Requests a second", "A swap, s", "Rebuilds", "p99 ms, steady", "With a swap", "Ratio", "Goal"],
        [[*(figure(refresh[key]) for key in keys), f"{refresh[ratio]:.1f}×", goal]],
    )


def _partial(*results: Result) -> str:
    replies = {
        "whole": "Whole",
        **{f"newest_{n}": f"Newest {n}" for n in (256, 64, 16)},
        "popular": "Popular",
    }
    rows = [
        [
            f"{result['shape']['window']:,}",
            f"{result['cases']:,}, {result['distinct_users']}",
            *(f"{result[f'{name}_ndcg@10']:.4f}, {result[f'{name}_overlap']:.1%}" for name in replies),
        ]
        for result in results
    ]
    return table(["Window", "Cases, users", *replies.values()], rows)


def _memory(memory: Result) -> str:
    users, full = memory["users"], memory["full_kv_bytes_per_user"]
    sizes = {
        "fp16 K and V": full,
        "The whole process, libraries and weights included": memory["process_bytes"] / users,
        "Growth of the process as users are loaded": memory["bytes_per_user"],
        "As `ckv_cache_bytes` counts it": memory["accounted_bytes_per_user"],
    }
    rows = [[name, f"{size:,.0f}", f"{size / full:.2%}"] for name, size in sizes.items()]
    return table([f"{users:,} resident users", "Bytes for each", "Share"], rows)


def _search(search: Result) -> str:
    plan = search["plan"]
    return (
        f"On a million items, calibration chose {plan['probes']} of {plan['lists']:,} lists. Recall on other "
        f"queries was {search['recall']:.3f}.\n{search['wrong_replies']} replies were short or unfiltered. "
        f"Training the index took {search['training_seconds']:.0f} s, once. A server loads it "
        f"in {search['build_seconds']:.1f} s,\nand is ready {search['ready_seconds']:.1f} s after it starts."
    )


def _scaling(scaling: Result) -> str:
    cases = {"base": "Reference shape"} | {case: f"10× the {case}" for case in ("history", "users", "items")}
    rows = [
        [name, *(figure(_median(scaling, f"{cache}_{case}")) for cache in _CACHES)]
        for case, name in cases.items()
    ]
    return table(["Median µs for each request", "Collective", "Full"], rows)


def _host(host: Result) -> str:
    times = (f"{host[f'{part}_ms']:.1f}" for part in ("bookkeeping", "filters", "host"))
    return table(
        ["Requests", "Users' bookkeeping, ms", "Packing filters, and returning rankings", "In all", "Goal"],
        [[str(host["batch"]), *times, verdict("0.7 ms", host["host_ms"] <= 0.7)]],
    )


def _train(train: Result) -> str:
    rows = [
        [
            name,
            str(train[f"{who}best_epoch"]),
            *(f"{train[who + key]:.4f}" for key in ("score", "compressed_score")),
            *(figure(train[who + key]) for key in ("seconds_to_best", "seconds")),
        ]
        for who, name in {"": "This version", "release_": "The first release"}.items()
    ]
    header = ["Best epoch", "Its score", "Once compressed", "Seconds to reach it", "Seconds in all"]
    return table(["", *header], rows)


def _ingest(ingest: Result) -> str:
    rows = [
        [name, figure(ingest[f"{who}cpu_seconds"]), f"{ingest[f'{who}peak_bytes'] / 2**20:,.0f}"]
        for who, name in {"": "This version", "release_": "The first release"}.items()
    ]
    title = f"{ingest['rows']:,} rows, {ingest['file_bytes'] / 1e6:.0f} MB"
    return table([title, "CPU seconds", "Peak memory, MiB"], rows)


def _workers(workers: Result) -> str:
    ratios = "{speedup:.2f}× ({lowest_speedup:.2f} to {highest_speedup:.2f})".format(**workers)
    row = [*(figure(workers[key]) for key in ("one_worker_rate", "two_workers_rate")), ratios]
    return table(["Requests a second, one worker", "Two", "The median ratio, and the range of five"], [row])


TABLES: dict[str, tuple[Callable[..., str], Sequence[str]]] = {
    "step": (_steps, [*_STEPS]),
    "limits": (_limits, ["limits", *(file for file, *_ in _WORK.values())]),
    "trained": (_trained, [f"lastfm-{model}-{name}" for model in TRAINED for name in ("step", "serve")]),
    "partial": (_partial, ["lastfm-default-partial"]),
    "rules": (_rules, ["rules"]),
    "serve": (_serve, ["serve"]),
    "batch": (_batch, ["batch"]),
    "capacity": (_capacity, ["capacity"]),
    "frontends": (_frontends, ["frontends"]),
    "cold": (_cold, ["cold"]),
    "resume": (_resume, ["resume"]),
    "refresh": (_refresh, ["refresh"]),
    "memory": (_memory, ["memory"]),
    "search": (_search, ["search"]),
    "scaling": (_scaling, ["scaling"]),
    "train": (_train, ["train"]),
    "ingest": (_ingest, ["ingest"]),
    "workers": (_workers, ["workers"]),
    "host": (_host, ["host"]),
}
"""By the name of its marker on the page: what draws it, and from which files."""
