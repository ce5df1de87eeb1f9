"""What each generated page should hold."""

from pathlib import Path

from ckv_offline.research.ablations.run import ABLATIONS
from ckv_offline.research.ablations.table import draw
from ckv_offline.research.markdown import MARKED, filled
from ckv_offline.research.quality.run import QualityBenchmark
from ckv_offline.research.quality.suites import SUITES
from docgen import commands, goals, insights, metrics, performance, readme, rpcs, settings, studies, trials

_REFERENCE = {"commands": commands, "settings": settings, "rpcs": rpcs, "metrics": metrics}


def _tables(docs: Path) -> dict[str, str]:
    """By the name of its marker."""
    measured = performance.load(docs)
    return {
        **performance.tables(measured),
        **trials.tables(measured),
        **studies.tables(measured),
        **insights.tables(measured),
        **QualityBenchmark(SUITES, docs).tables(measured["quality"]),
        **draw(measured["methods"], ABLATIONS),
        "goals": goals.render(measured["quality"]),
        "headline": readme.headline(measured),
        "highlights": readme.highlights(measured),
    }


def pages(root: Path) -> dict[Path, str]:
    """A marker that nothing fills is a `KeyError`."""
    docs = root / "docs"
    tables = _tables(docs)
    marked = {
        path: filled(text, tables.__getitem__)
        for path in (root / "README.md", *docs.rglob("*.md"))
        if MARKED.search(text := path.read_text("utf-8"))
    }
    return marked | {docs / f"reference/{name}.md": module.render() for name, module in _REFERENCE.items()}
