"""Runs the ablations, and writes what they found."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ckv_models.bundle import MANIFEST, Bundle
from ckv_models.errors import InputError
from ckv_offline.research.ablations import categories, distilling, spending
from ckv_offline.research.ablations.context import AblationContext
from ckv_offline.research.ablations.row import Row
from ckv_offline.research.ablations.table import draw
from ckv_offline.research.artifacts import write_whole

FORMAT_VERSION = 1
ABLATIONS: dict[str, Callable[[AblationContext], Iterator[Row]]] = {
    "noise": distilling.noise,
    "structure": distilling.structure,
    "bottleneck": distilling.bottleneck,
    "popularity": distilling.popularity,
    "users": distilling.users,
    "hard-events": spending.hard_events,
    "sinks": spending.sinks,
    "private-dropout": distilling.private_dropout,
    "category-dropout": categories.category_dropout,
    "private-clip": distilling.private_clip,
}
_START, _END = "<!-- methods -->\n", "<!-- end -->"


def check_inputs(full: Bundle, only: Collection[str], out: Path, docs: Path | None) -> None:
    """Finds what would otherwise fail only after the runs."""
    if unknown := set(only) - ABLATIONS.keys():
        raise InputError(f"there is no ablation called {min(unknown)!r}; choose from {', '.join(ABLATIONS)}")
    if full.config.codes is not None:
        raise InputError("this bundle is already compressed; give one trained with --kv full")
    if (out / MANIFEST).exists():
        raise InputError(f"{out} holds a model bundle; choose another --out")
    if docs:
        _around_table(docs)
    out.mkdir(parents=True, exist_ok=True)


def run_ablations(context: AblationContext, only: Collection[str], test: bool) -> dict[str, Any]:
    """Without `test`, no test figure is in the result."""
    rows = {
        name: [asdict(row) | ({} if test else {"test": None}) for row in hold(context)]
        for name, hold in ABLATIONS.items()
        if not only or name in only
    }
    return {
        "format_version": FORMAT_VERSION,
        "model_version": context.full.version,
        "validation_cases": len(context.cases["validation"]),
        "distill_epochs": context.settings.distill_epochs,
        "contests": rows,
    }


def write_results(results: dict[str, Any], name: str, out: Path) -> str:
    """Writes methods.json and methods.md, and returns the table."""
    table = draw({name: results}, ABLATIONS)
    write_whole(out / "methods.json", json.dumps(results).encode() + b"\n")
    write_whole(out / "methods.md", f"{table}\n".encode())
    return table


def redraw(results: dict[str, Any], name: str, docs: Path) -> None:
    """Rewrites the page's table. Other data sets, and ablations that were not held, keep their figures."""
    kept = docs / "benchmarks" / "methods.json"
    known = json.loads(kept.read_bytes()) if kept.exists() else {}
    earlier = known[name]["contests"] if name in known else {}
    known[name] = results | {"contests": earlier | results["contests"]}
    before, after = _around_table(docs)
    write_whole(kept, json.dumps(known).encode() + b"\n")
    write_whole(docs / "methods.md", f"{before}{draw(known, ABLATIONS)}\n{after}".encode())


def _around_table(docs: Path) -> tuple[str, str]:
    before, start, rest = (docs / "methods.md").read_text("utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise InputError(f"{docs / 'methods.md'} has no marked table to fill in")
    return before + start, end + after
